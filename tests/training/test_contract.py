"""One suite that holds every algorithm to the contract."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import idag_jax
import rice_jax
from idag_jax import Classification, IdagConfig, Regression
from idag_jax.backbones import MLP
from tests.support import (
    CLASSES,
    DOMAINS,
    Awkward,
    assert_trees_close,
    assert_trees_equal,
    make_batch,
    stream,
)

IDAG = IdagConfig(warmup_steps=1, outer_every=2)
OPTIONS = dataclasses.replace(
    IDAG, reconstruction="cosine", prototype_mask="ancestors", label_code="index", detach_mask=False
)
ANNEALED = {"anneal_steps": 3.0, "penalty_weight": 2.0}
ADVERSARY = {"discriminator_width": 8, "gradient_penalty": 0.1}
STEPS = 5


def jitter(key, x):
    return x + jax.random.normal(key, x.shape, x.dtype)


def idag_with_rice(backbone, *, task, **options):
    """With the options that the plain entries leave at their defaults."""
    config = rice_jax.RiceConfig(maximum="batch")
    extra = rice_jax.rice_loss(task=task, views=jitter, config=config)
    return idag_jax.idag(backbone, task=task, config=OPTIONS, extra_losses=[extra], **options)


FACTORIES = {
    "erm": idag_jax.erm,
    "idag": functools.partial(idag_jax.idag, config=IDAG),
    "idag-drift": idag_jax.idag_drift,
    "idag-features": functools.partial(idag_jax.idag_features, config=IDAG),
    "rice": functools.partial(rice_jax.rice, views=jitter),
    "idag+rice": idag_with_rice,
    "irm": functools.partial(idag_jax.irm, config=idag_jax.IrmConfig(**ANNEALED)),
    "vrex": functools.partial(idag_jax.vrex, config=idag_jax.VrexConfig(**ANNEALED)),
    "groupdro": idag_jax.groupdro,
    "dann": functools.partial(idag_jax.dann, config=idag_jax.DannConfig(**ADVERSARY)),
    "mtl": idag_jax.mtl,
    "coral": idag_jax.coral,
}

pytestmark = pytest.mark.parametrize("name", FACTORIES)


@functools.cache
def build(name, axis_name=None):
    # Adam turns a gradient of rounding noise into a full step, which no comparison would survive.
    optimizer = optax.inject_hyperparams(optax.sgd)(0.02, momentum=0.5)
    return FACTORIES[name](
        Awkward(),
        task=Classification(CLASSES),
        num_domains=DOMAINS,
        optimizer=optimizer,
        axis_name=axis_name,
    )


def batch_at(step):
    return make_batch(step, views=True)


def start(algorithm, seed=0):
    return algorithm.init(jax.random.key(seed), batch_at(0))


def run(algorithm, step, outer, state=None, batch_at=batch_at, steps=STEPS):
    state = start(algorithm) if state is None else state
    for index in range(steps):
        state, metrics = step(state, batch_at(index))
        if (index + 1) % algorithm.outer_every == 0:
            state = outer(state)
    return state, metrics


@functools.cache
def reference(name):
    algorithm = build(name)
    return run(algorithm, jax.jit(algorithm.step), jax.jit(algorithm.outer))


def a_pass():
    return map(batch_at, range(4))


def two_devices():
    return jax.devices("cpu")[:2]


def test_one_trace_with_donated_state_and_changed_hyper(name):
    algorithm, traces = build(name), []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        traces.append(1)
        return algorithm.step(state, batch)

    state, metrics = run(algorithm, step, jax.jit(algorithm.outer, donate_argnums=0))
    step(state.replace(hyper=jax.tree.map(lambda value: value / 2, state.hyper)), batch_at(0))
    assert len(traces) == 1
    assert all(value.shape == () and np.isfinite(value) for value in metrics.values())


def test_jit_equals_eager(name):
    algorithm = build(name)
    assert_trees_close(run(algorithm, algorithm.step, algorithm.outer), reference(name))


def test_two_devices_equal_one_under_jit(name):
    stepping = dataclasses.replace(build(name), summarize=None)  # As `run` does, it never refits.
    result = idag_jax.fit(stepping, stream(views=True), steps=STEPS, devices=two_devices())
    assert len(result.state.step.devices()) == 2
    assert_trees_close(result.state, reference(name)[0])


def test_two_devices_equal_one_under_pmap(name):
    if name in ("irm", "vrex", "groupdro", "dann", "mtl", "coral"):
        pytest.skip("`shard_map` checks the same collectives, and ERM checks them under `pmap`")
    algorithm = build(name, "devices")
    results = run(
        algorithm,
        jax.pmap(algorithm.step, "devices", devices=two_devices()),
        jax.pmap(algorithm.outer, devices=two_devices()),
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), start(algorithm)),
        lambda step: jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), batch_at(step)),
    )
    for device in range(2):
        copy = jax.tree.map(lambda leaf: np.asarray(leaf)[device], results)  # noqa: B023
        assert_trees_close(copy, reference(name))


def test_two_devices_equal_one_under_shard_map(name):
    algorithm = build(name, "devices")
    step = jax.shard_map(
        algorithm.step,
        mesh=Mesh(np.array(two_devices()), ("devices",)),
        in_specs=(PartitionSpec(), PartitionSpec("devices")),
        out_specs=PartitionSpec(),
    )
    assert_trees_close(run(algorithm, jax.jit(step), jax.jit(algorithm.outer)), reference(name))


def test_resumed_equals_uninterrupted(name, tmp_path):
    fit = functools.partial(
        idag_jax.fit, build(name), stream(views=True), devices=two_devices(), full_pass=a_pass
    )
    fit(steps=3, checkpoint_dir=tmp_path)
    resumed = fit(steps=7, checkpoint_dir=tmp_path, log_every=1)
    assert resumed.history[0]["step"] == 4
    assert_trees_equal(resumed.state, fit(steps=7).state)


def test_summaries_add_up_across_batches_and_skip_masked_rows(name):
    algorithm, batch = build(name), batch_at(0)
    if not algorithm.summarize:
        pytest.skip("needs no pass over the data")
    summarize = functools.partial(algorithm.summarize, reference(name)[0])
    first = np.arange(8)[:, None] < [3, 5]
    parts = (summarize(batch | {"mask": mask}) for mask in (first, ~first))
    assert_trees_close(jax.tree.map(np.add, *parts), summarize(batch))


def test_every_parameter_moves_after_an_outer_update(name):
    algorithm = build(name)
    before = algorithm.outer(reference(name)[0])
    after, _ = jax.jit(algorithm.step)(before, batch_at(STEPS))
    moved = jax.tree.map(lambda old, new: bool(np.any(old != new)), before.params, after.params)
    assert all(jax.tree.leaves(moved)), moved


def test_a_prediction_depends_on_its_row_alone(name):
    predict, x = functools.partial(build(name).predict, reference(name)[0]), batch_at(9)["x"][:, 0]
    assert predict(x).shape == (len(x), CLASSES)
    assert_trees_close(np.concatenate([predict(row[None]) for row in x]), np.asarray(predict(x)))


def test_vmap_trains_seeds_and_rates_apart(name):
    algorithm = build(name)
    states = jax.vmap(lambda seed: start(algorithm, seed))(jnp.arange(3))
    rates = jnp.array([0.02, 0.0, 1e30])
    trained, _ = run(
        algorithm,
        jax.jit(jax.vmap(algorithm.step, (0, None))),
        jax.jit(jax.vmap(algorithm.outer)),
        states.replace(hyper=states.hyper | {"learning_rate": rates}),
    )
    assert_trees_close(jax.tree.map(lambda leaf: leaf[0], trained), reference(name)[0])
    still = jax.tree.map(lambda leaf: leaf[1], trained.params)
    assert_trees_close(still, start(algorithm, 1).params)


def test_masked_rows_count_for_nothing(name):
    algorithm = FACTORIES[name](MLP((6,)), task=Classification(CLASSES), optimizer=optax.sgd(0.02))

    def padded(step):
        batch = batch_at(step) | {"mask": np.arange(8)[:, None] < [6, 6]}
        batch["x"][6:], batch["views"][6:], batch["y"][6:] = np.nan, np.nan, -1
        return batch

    def trimmed(step):
        return jax.tree.map(lambda array: array[:6], batch_at(step))

    step = jax.jit(algorithm.step)
    results = [run(algorithm, step, algorithm.outer, batch_at=each) for each in (padded, trimmed)]
    assert_trees_close(*results)


def test_it_learns_a_regression_in_float64(name, x64):
    def batches(start):
        for batch in stream(size=32)(start):
            x = batch["x"].astype(np.float64)
            yield {"x": x, "y": x[..., 3] - x[..., 4]}

    algorithm = FACTORIES[name](MLP((16,)), task=Regression(), optimizer=optax.adam(1e-2))
    algorithm = dataclasses.replace(algorithm, refit_every=algorithm.refit_every and 50)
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
def test_a_misshapen_batch_is_explained(name, change, message):
    with pytest.raises(ValueError, match=message):
        build(name).step(reference(name)[0], change(batch_at(0)))
