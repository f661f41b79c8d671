import dataclasses

import jax
import numpy as np
import optax
import pytest

import idag_jax
from idag_jax import Classification, ErmConfig, SwadConfig, fit
from idag_jax.backbones import MLP
from idag_jax.training.checkpoint import CheckpointError
from tests.support import (
    CLASSES,
    Awkward,
    assert_trees_close,
    assert_trees_equal,
    make_batch,
    stream,
)

TASK = Classification(CLASSES)
ERM = idag_jax.erm(MLP((4,)), task=TASK, optimizer=optax.adam(0.05))


def mean_of(trees):
    return jax.tree.map(lambda *each: np.mean(each, axis=0, dtype=np.float64), *trees)


def test_the_moving_average_is_validated_selected_and_resumed(tmp_path):
    step, state, by_step = jax.jit(ERM.step), ERM.init(jax.random.key(0), make_batch(0)), [None]
    for index in range(15):
        state, _ = step(state, make_batch(index))
        by_step.append(state.params)
    validated = {}

    def validate(state):
        validated[int(state.step)] = jax.device_get(state.params)
        return -abs(int(state.step) - 9)

    def run(steps, average_from=5, **options):
        options |= {"validate": validate, "validate_every": 3, "average_from": average_from}
        return fit(ERM, stream(), steps=steps, **options)

    result = run(15)
    assert_trees_close(validated[3], by_step[3], 1e-5)
    for at in (6, 9, 12, 15):
        assert_trees_close(validated[at], mean_of(by_step[5 : at + 1]), 1e-5)
    assert result.averaged_steps == range(5, 10)
    assert_trees_equal(result.selected.params, validated[9])
    assert_trees_equal(result.last_average.params, validated[15])
    assert_trees_close(result.state.params, by_step[15], 1e-5)

    for stop in (7, 11, 15):
        resumed = run(stop, checkpoint_dir=tmp_path)
    assert_trees_equal(
        (resumed.state, resumed.selected, resumed.last_average),
        (result.state, result.selected, result.last_average),
    )
    assert_trees_equal(run(15, state=run(7).state).last_average, result.last_average)
    with pytest.raises(CheckpointError, match="starts at step 5"):
        run(18, average_from=6, checkpoint_dir=tmp_path)


def test_the_average_waits_for_the_warm_up_and_has_its_own_batch_statistics():
    algorithm = idag_jax.erm(Awkward(), task=TASK, optimizer=optax.adam(0.05))
    algorithm = dataclasses.replace(algorithm, hints=algorithm.hints._replace(warmup_steps=4))
    batches, validated = [make_batch(step, size=32) for step in range(12)], []
    result = fit(algorithm, batches, average_from=1, validate=lambda s: validated.append(s) or 0)
    assert result.averaged_steps == range(5, 13)
    assert_trees_equal(validated, [result.selected])
    x = np.stack([batch["x"].reshape(-1, 5) for batch in batches])
    hidden = x @ result.selected.params["network"]["backbone"]["Dense_0"]["kernel"]
    statistics = result.selected.model_state["batch_stats"]["backbone"]["BatchNorm_0"]
    np.testing.assert_allclose(statistics["mean"], hidden.mean((0, 1)), atol=5e-3)
    np.testing.assert_allclose(statistics["var"], hidden.var(1).mean(0), rtol=5e-3)


def test_head_first_leaves_the_backbone_as_it_was_in_spite_of_weight_decay():
    optimizer = optax.adamw(0.05, weight_decay=0.5)
    algorithm = idag_jax.erm(
        MLP((4,)), task=TASK, config=ErmConfig(bottleneck=3), optimizer=optimizer
    )
    first = algorithm.init(jax.random.key(0), make_batch(0))

    def moved(steps):
        state = fit(algorithm, stream(), steps=steps, head_first=3).state
        assert jax.tree.structure(state) == jax.tree.structure(first)
        differs = jax.tree.map(
            lambda old, new: np.array(old).tobytes() != np.array(new).tobytes(),
            *(
                each.params["network"] | {"head": each.params["classifier"]}
                for each in (first, state)
            ),
        )
        return {name for name, own in differs.items() if any(jax.tree.leaves(own))}

    head = {"head", "bottleneck_in", "bottleneck_norm", "bottleneck_out"}
    assert (moved(3), moved(4)) == (head, head | {"backbone"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average_from": 1, "swad": SwadConfig()}, "Choose one"),
        ({"average_from": -1}, "negative"),
        ({"head_first": -1}, "negative"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(ERM, stream(), steps=1, **options)
