import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import idag_jax
from idag_jax import Classification, State, SwadConfig, fit
from idag_jax.backbones import MLP
from idag_jax.training import swad
from tests.support import (
    CLASSES,
    Awkward,
    assert_trees_close,
    assert_trees_equal,
    make_batch,
    stream,
)

ERM = idag_jax.erm(MLP((4,)), task=Classification(CLASSES), optimizer=optax.adam(0.05))
LOSSES = [9, 5, 2, 2.5, 2.1, 9, 2.2, 9, 9, 1, 1]


def by_the_paper(losses, opening, patience, tolerance):
    """The first and last validation of the valley, looking at all the losses at once."""
    first = next(i for i in range(len(losses)) if losses[i] <= min(losses[i : i + opening]))
    threshold = (1 + tolerance) * np.mean(losses[first : first + opening])
    last = min(first + opening, len(losses)) - 1
    for index in range(last + 1, len(losses)):
        if index - last <= patience and losses[index] <= threshold:
            last = index
    return first, last


@given(st.lists(st.integers(1, 9), min_size=1, max_size=14), st.integers(1, 3), st.integers(1, 3))
def test_the_valley_is_the_papers(losses, opening, patience):
    config = SwadConfig(start_patience=opening, end_patience=patience, tolerance=0.301)
    averages = swad.init_averages(jnp.zeros(()))
    for step in range(1, 2 * len(losses) + 1):
        averages = swad.accumulate(averages, jnp.float32(step**2))
        if step % 2 == 0:
            averages = swad.observe(averages, losses[step // 2 - 1], step, config)
    mean, steps = swad.chosen(averages, State(None, None, None, {}, step, None, None))
    first, last = by_the_paper(losses, opening, patience, 0.301)
    assert steps == range(2 * first + 1, 2 * last + 3)
    assert mean == pytest.approx(np.mean(np.square(steps)), rel=1e-5)


def earlier_by_the_authors(losses, first, threshold):
    """How many earlier stretches their code adds, from its queue of the last six."""
    queue = losses[max(first - 3, 0) : first]
    too_high = [index for index, loss in enumerate(queue) if loss > threshold]
    return len(queue[max(too_high, default=-1) + 2 :])


@given(st.lists(st.integers(4, 7), min_size=3, max_size=10))
@example([7, 6, 6, 5, 5, 4, 5, 5])
def test_the_valley_starts_where_its_authors_code_does(losses):
    config, averages = SwadConfig(tolerance=0.301), swad.init_averages(jnp.zeros(()), 2)
    for step, loss in enumerate(losses, 1):
        averages = swad.observe(swad.accumulate(averages, jnp.float32(step**2)), loss, step, config)
    mean, steps = swad.chosen(averages, State(None, None, None, {}, step, None, None))
    first, last = by_the_paper(losses, 3, 6, 0.301)
    if first + 3 <= len(losses):
        first -= earlier_by_the_authors(losses, first, 1.301 * np.mean(losses[first : first + 3]))
    assert steps == range(first + 1, last + 2)
    assert mean == pytest.approx(np.mean(np.square(steps)), rel=1e-5)


def fit_with_swad(algorithm, steps, **options):
    return fit(
        algorithm,
        stream(size=32),
        steps=steps,
        validate=lambda state: -LOSSES[(int(state.step) - 1) // 3],
        validate_every=3,
        swad=SwadConfig(end_patience=2),
        **options,
    )


def test_the_average_is_a_plain_mean_and_survives_resuming(tmp_path):
    result = fit_with_swad(ERM, 33)
    assert result.averaged_steps == range(7, 22)
    step, state, seen = jax.jit(ERM.step), ERM.init(jax.random.key(0), make_batch(0)), []
    for index in range(21):
        state, _ = step(state, make_batch(index, size=32))
        seen.append(state.params)
    mean = jax.tree.map(lambda *each: np.mean(each, axis=0, dtype=np.float64), *seen[6:])
    assert_trees_close(result.selected.params, mean, 1e-5)

    for stop in (11, 17, 33):
        resumed = fit_with_swad(ERM, stop, checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.selected, result.selected)


def test_batch_statistics_are_those_of_the_averaged_weights():
    algorithm = idag_jax.erm(Awkward(), task=Classification(CLASSES), optimizer=optax.adam(0.05))
    average = fit_with_swad(algorithm, 33).selected
    x = np.stack([make_batch(step, size=32)["x"].reshape(-1, 5) for step in range(200)])
    hidden = x @ average.params["network"]["backbone"]["Dense_0"]["kernel"]
    statistics = average.model_state["batch_stats"]["backbone"]["BatchNorm_0"]
    np.testing.assert_allclose(statistics["mean"], hidden.mean((0, 1)), atol=5e-3)
    np.testing.assert_allclose(statistics["var"], hidden.var(1).mean(0), rtol=5e-3)


@pytest.mark.parametrize("validate", [None, lambda state: 0.9])
def test_it_asks_for_a_loss(validate):
    with pytest.raises(ValueError, match="minus"):
        fit(ERM, stream(), steps=1, validate=validate, validate_every=1, swad=SwadConfig())
