import errno
import functools
import os
import shutil
import signal

import orbax.checkpoint
import pytest

import idag_jax
from idag_jax import Classification, NonFiniteError
from idag_jax.backbones import MLP
from idag_jax.training.checkpoint import CheckpointError, Checkpoints
from idag_jax.training.loop import Plan, fit_together
from idag_jax.training.monitor import Trial
from tests.support import CLASSES, assert_trees_close, assert_trees_equal, make_batch, stream

ERM = idag_jax.erm(MLP((300,)), task=Classification(CLASSES))
fit = functools.partial(idag_jax.fit, ERM, checkpoint_every=3)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)


def flip_a_bit(folder):
    path = largest_file(folder)
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


DAMAGE = {
    "flipped": flip_a_bit,
    "truncated": lambda folder: largest_file(folder).write_bytes(b""),
    "emptied": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_last_checkpoint_leaves_the_one_before(tmp_path, damage):
    options = {"validate": lambda state: -abs(int(state.step) - 5), "validate_every": 1}
    fit(stream(), steps=9, checkpoint_dir=tmp_path, **options)
    DAMAGE[damage](tmp_path / "9")
    with pytest.warns(UserWarning, match=r"(?s)9 is damaged.*Using step 6"):
        resumed = fit(stream(), steps=10, checkpoint_dir=tmp_path, **options)
    straight = fit(stream(), steps=10, **options)
    assert_trees_equal((resumed.state, resumed.selected), (straight.state, straight.selected))
    assert (tmp_path / "9.damaged").is_dir()


def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, monkeypatch):
    fit(stream(), steps=3, checkpoint_dir=tmp_path)

    def full(self, path, contents):
        path.with_name(f"{path.name}.orbax-checkpoint-tmp").mkdir()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(orbax.checkpoint.PyTreeCheckpointer, "save", full)
        with pytest.raises(CheckpointError, match=r"are intact.*No space left"):
            fit(stream(), steps=9, checkpoint_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["3"]
    assert_trees_equal(
        fit(stream(), steps=9, checkpoint_dir=tmp_path).state, fit(stream(), steps=9).state
    )


def test_ctrl_c_saves_first(tmp_path):
    def interrupted(start):
        for step in range(start, 100):
            if step == 14:
                signal.raise_signal(signal.SIGINT)
            yield make_batch(step)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fit(interrupted, checkpoint_dir=tmp_path, checkpoint_every=500)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert 14 <= Checkpoints(tmp_path).steps()[-1] <= 20
    resumed = fit(stream(), steps=25, checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.state, fit(stream(), steps=25).state)


def test_a_trial_that_diverges_spoils_no_other():
    algorithm = idag_jax.idag(
        MLP((4,)), task=Classification(CLASSES), config=idag_jax.IdagConfig(warmup_steps=0)
    )
    trials = [
        Trial(hyper={"learning_rate": rate}, validate=lambda state: -abs(int(state.step) - 10))
        for rate in (1e-2, 1e30, 1e-3)
    ]
    plan = Plan(steps=20, validate_every=5)
    together = fit_together(algorithm, stream(), trials, plan)
    assert isinstance(together[1], NonFiniteError)
    for index in (0, 2):
        (alone,) = fit_together(algorithm, stream(), [trials[index]], plan)
        assert_trees_close(together[index].state.params, alone.state.params)
        assert_trees_close(together[index].selected.params, alone.selected.params)
        assert_trees_close(together[index].history, alone.history)
