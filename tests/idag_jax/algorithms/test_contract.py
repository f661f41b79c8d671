"""One suite that holds every algorithm to the contract."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import idag_jax
from idag_jax import Classification, Regression, testing
from idag_jax.backbones import MLP
from tests.algorithms import FACTORIES
from tests.support import CLASSES, DOMAINS, Awkward, assert_trees_close, stream

pytestmark = pytest.mark.parametrize(
    "name",
    [n if n in ("idag", "rice") else pytest.param(n, marks=pytest.mark.slow) for n in FACTORIES],
)


@functools.cache
def battery_of(name):
    """From step 0, so that its runs cross the end of the warm-up and of the annealing."""
    task = Classification(CLASSES)
    build = functools.partial(FACTORIES[name], Awkward(), task=task, num_domains=DOMAINS)
    return testing.Battery(name, build, first_step=0, devices=jax.devices("cpu")[:2])


@pytest.fixture
def battery(name):
    return battery_of(name)


@pytest.mark.parametrize("rule", testing.RULES, ids=lambda rule: rule.__name__)
def test_it_keeps_the_rule(battery, rule):
    if rule is testing.one_trace and battery.traces:  # JAX's caches may have been cleared since.
        battery = battery_of.__wrapped__(battery.name)
    assert len(battery.devices) == 2
    rule(battery)


def test_summaries_skip_masked_rows(battery):
    if not battery.algorithm.summarize:
        pytest.skip("needs no pass over the data")
    summarize = functools.partial(battery.algorithm.summarize, battery.reference[0])
    batch, first = battery.batch(0), np.arange(8)[:, None] < [3, 5]
    parts = (summarize(batch | {"mask": mask}) for mask in (first, ~first))
    assert_trees_close(jax.tree.map(np.add, *parts), summarize(batch))


def test_every_parameter_moves_in_the_step_after_an_outer_update(battery, name):
    moved = battery.moved(steps=2 if name == "dann" else 1)  # Its two sides take turns.
    assert all(moved.values()), moved


def test_masked_rows_count_for_nothing(name):
    build = functools.partial(FACTORIES[name], MLP((6,)), task=Classification(CLASSES))
    battery = testing.Battery(name, build, first_step=0)

    def padded(step):
        batch = battery.batch(step) | {"mask": np.arange(8)[:, None] < [6, 6]}
        batch["x"][6:], batch["views"][6:], batch["y"][6:] = np.nan, np.nan, -1
        return batch

    def trimmed(step):
        return jax.tree.map(lambda array: array[:6], battery.batch(step))

    results = [battery.run(battery.step, battery.outer, batch=each) for each in (padded, trimmed)]
    assert_trees_close(*results)


def test_it_learns_a_regression_in_float64(name, x64):
    def batches(start):
        for batch in stream(size=32)(start):
            x = batch["x"].astype(np.float64)
            yield {"x": x, "y": x[..., 3] - x[..., 4]}

    algorithm = FACTORIES[name](MLP((16,)), task=Regression(), optimizer=optax.adam(1e-2))
    if algorithm.refit_every:
        often = dataclasses.replace(algorithm.refitting, every=50)
        algorithm = dataclasses.replace(algorithm, refitting=often)
    result = idag_jax.fit(algorithm, batches, steps=150)
    assert algorithm.predict(result.state, np.zeros((4, 5))).dtype == np.float64
    assert result.history[-1]["supervised"] < result.history[0]["supervised"] / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"x": b["x"][:, 0], "y": b["y"][:, 0]}, "add the axis"),
        (lambda b: {"x": b["x"][:, :1], "y": b["y"][:, :1]}, "num_domains is 2"),
        (lambda b: b | {"y": b["y"] * 1.0}, "must be integers"),
        (lambda b: {"x": b["x"]}, "needs 'x' and 'y'"),
    ],
)
def test_a_misshapen_batch_is_explained(battery, change, message):
    with pytest.raises(ValueError, match=message):
        battery.algorithm.step(battery.reference[0], change(battery.batch(0)))
