import functools
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import idag_jax
from idag_jax import Classification, NonFiniteError, evaluate, fit
from idag_jax.backbones import MLP
from idag_jax.core.optimizer import coupled_adam
from idag_jax.training.checkpoint import CheckpointError, Checkpoints
from tests.support import CLASSES, ROOT, assert_trees_equal, make_batch, stream

erm = functools.partial(idag_jax.erm, MLP((4,)), task=Classification(CLASSES))
ERM = erm()


def test_any_iterable_trains_until_it_ends_and_resumes_in_place(tmp_path):
    batches = [make_batch(step) for step in range(7)]
    fit(ERM, iter(batches), steps=3, checkpoint_dir=tmp_path)
    resumed = fit(ERM, iter(batches), checkpoint_dir=tmp_path)
    assert resumed.state.step == 7
    assert_trees_equal(resumed.state, fit(ERM, stream(), steps=7).state)


def test_a_given_state_is_continued_and_not_consumed():
    halfway = fit(ERM, stream(), steps=3).state
    continued = fit(ERM, stream(), steps=6, state=halfway).state
    assert halfway.step == 3
    assert_trees_equal(continued, fit(ERM, stream(), steps=6).state)


def test_records_are_means_since_the_last_one():
    each = [record["loss"] for record in fit(ERM, stream(), steps=5, log_every=1).history]
    history = fit(ERM, stream(), steps=5, log_every=3).history
    assert [record["step"] for record in history] == [3, 5]
    assert [r["loss"] for r in history] == pytest.approx([np.mean(each[:3]), np.mean(each[3:])])


def test_the_selected_state_survives_resuming_and_the_rest_are_cleared(tmp_path):
    options = {
        "validate": lambda state: -abs(int(state.step) - 4),
        "validate_every": 2,
        "checkpoint_dir": tmp_path,
        "checkpoint_every": 3,
    }
    fit(ERM, stream(), steps=9, **options)
    result = fit(ERM, stream(), steps=15, **options)
    assert_trees_equal(result.selected, fit(ERM, stream(), steps=4).state)
    assert Checkpoints(tmp_path).steps() == [4, 12, 15]
    again = fit(ERM, stream(), steps=15, **options)
    assert_trees_equal((again.state, again.selected), (result.state, result.selected))


def test_a_checkpoint_opens_on_another_number_of_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cpus = jax.devices("cpu")
    saved = fit(ERM, stream(), steps=2, checkpoint_dir="relative", devices=cpus).state
    opened = fit(ERM, stream(), steps=2, checkpoint_dir="relative", devices=cpus[:1]).state
    assert len(opened.step.devices()) == 1
    assert_trees_equal(opened, saved)


def test_a_non_finite_term_is_named_and_the_last_good_checkpoint_stays(tmp_path):
    def brittle(forward, batch, key, hyper):
        value = jnp.log(batch["gauge"].mean())
        return value, {"brittle": value}

    def batches(start):
        for step in range(start, 20):
            yield make_batch(step) | {"gauge": np.full((8, 2), 6.5 - step)}

    algorithm = erm(extra_losses=[brittle])
    with pytest.raises(NonFiniteError, match=r"step 8: brittle = nan\.$"):
        fit(algorithm, batches, checkpoint_dir=tmp_path, checkpoint_every=3)
    assert Checkpoints(tmp_path).steps() == [3, 6]
    restored = fit(algorithm, batches, steps=6, checkpoint_dir=tmp_path).state
    assert_trees_equal(restored, fit(algorithm, batches, steps=6).state)


def test_a_non_finite_gradient_is_never_saved(tmp_path):
    def kinked(forward, batch, key, hyper):
        return jnp.sqrt(0 * forward(batch["x"]).sum()), {}

    with pytest.raises(NonFiniteError, match="step 1: classifier"):
        fit(erm(extra_losses=[kinked]), stream(), checkpoint_dir=tmp_path, checkpoint_every=1)
    assert Checkpoints(tmp_path).steps() == []


def test_unusable_checkpoints_are_explained(tmp_path):
    fit(ERM, stream(), steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(CheckpointError, match="already reached step 2"):
        fit(ERM, stream(), steps=1, checkpoint_dir=tmp_path)
    wider = idag_jax.erm(MLP((9,)), task=Classification(CLASSES))
    with pytest.raises(CheckpointError, match="another model"):
        fit(wider, stream(), steps=3, checkpoint_dir=tmp_path)
    shutil.rmtree(tmp_path / "2/default/d")
    with pytest.raises(CheckpointError, match="damaged"):
        fit(ERM, stream(), steps=3, checkpoint_dir=tmp_path)


def test_a_batch_that_does_not_divide_is_explained():
    with pytest.raises(ValueError, match="multiple of 2"):
        fit(ERM, stream(size=7), steps=1, devices=jax.devices("cpu"))


@pytest.mark.parametrize("sizes", [[23], [1, 7, 15], [8, 8, 7]])
def test_evaluation_counts_every_example_once(sizes):
    state = fit(ERM, stream(), steps=1).state
    x, y = (make_batch(0, size=23)[name][:, 0] for name in "xy")
    logits = np.asarray(ERM.predict(state, x), np.float64)
    expected = {
        "examples": 23,
        "loss": np.mean(logsumexp(logits, 1) - logits[np.arange(23), y]),
        "accuracy": np.mean(logits.argmax(1) == y),
    }
    batches = [
        {"x": x[rows], "y": y[rows]} for rows in np.split(np.arange(23), np.cumsum(sizes)[:-1])
    ]
    batches.append({"x": x[:2], "y": y[:2], "mask": [False, False]})
    scores = evaluate(ERM, state, batches, devices=jax.devices("cpu"))
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_weight_decay_is_coupled_as_in_pytorch():
    optimizer, weight = coupled_adam(0.1, weight_decay=0.5), jnp.array([4.0])
    update, _ = optimizer.update(jnp.array([-1.0]), optimizer.init(weight), weight)
    assert update[0] == pytest.approx(-0.1, rel=1e-4)  # Decoupled, it would be 0.1 − 0.2.


def test_a_scheduled_rate_stays_the_schedules():
    schedule = optax.piecewise_constant_schedule(0.1, {2: 0.0})
    algorithm = erm(optimizer=optax.inject_hyperparams(optax.sgd)(schedule))
    early, late = (fit(algorithm, stream(), steps=steps).state for steps in (2, 5))
    assert "learning_rate" not in late.hyper
    assert_trees_equal(early.params, late.params)


def test_training_from_arrays_and_help_need_no_tensorflow():
    program = """
import sys
sys.modules["tensorflow"] = None
import idag_bench.cli, idag_data
assert "jax" not in sys.modules
import idag_bench.speed.dag, idag_jax, rice_jax
from tests.support import stream
algorithm = idag_jax.idag(idag_jax.backbones.MLP((4,)), task=idag_jax.Classification(3))
print(idag_jax.fit(algorithm, stream(), steps=2).state.step)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).strip() == b"2"
