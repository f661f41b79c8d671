import errno
import functools
import os
import shutil
import signal
import threading

import numpy as np
import orbax.checkpoint
import pytest

import idag_jax
from idag_bench import load_run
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
def test_a_damaged_last_checkpoint_is_skipped(tmp_path, damage):
    options = {"validate": lambda state: -abs(int(state.step) - 5), "validate_every": 1}
    fit(stream(), steps=9, checkpoint_dir=tmp_path, **options)
    DAMAGE[damage](tmp_path / "9")
    with pytest.warns(UserWarning, match=r"(?s)9 is damaged.*Using step 6"):
        resumed = fit(stream(), steps=10, checkpoint_dir=tmp_path, **options)
    straight = fit(stream(), steps=10, **options)
    assert_trees_equal((resumed.state, resumed.selected), (straight.state, straight.selected))
    assert (tmp_path / "9.damaged").is_dir()


def fail_reads(monkeypatch, error, times):
    """Makes the next reads of a checkpoint raise. Returns a list that records the steps read."""
    restore, read = orbax.checkpoint.PyTreeCheckpointHandler.restore, []

    def flaky(self, path, **options):
        read.append(int(path.parent.name))
        if len(read) <= times:
            raise error
        return restore(self, path, **options)

    monkeypatch.setattr(orbax.checkpoint.PyTreeCheckpointHandler, "restore", flaky)
    return read


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOENT])
def test_a_transient_read_error_loses_nothing(tmp_path, monkeypatch, code):
    fit(stream(), steps=6, checkpoint_dir=tmp_path)
    fail_reads(monkeypatch, OSError(code, os.strerror(code)), times=1)
    assert fit(stream(), steps=6, checkpoint_dir=tmp_path).history == []
    assert names(tmp_path) == ["3", "6"]


def test_a_persistent_read_error_stops_the_run_and_renames_nothing(tmp_path):
    fit(stream(), steps=6, checkpoint_dir=tmp_path)
    for path in (largest_file(tmp_path / "6"), tmp_path / "6/default/manifest.ocdbt"):
        path.rename(tmp_path / "away")
        path.symlink_to(path)  # A link to itself cannot be opened, even by root.
        with pytest.raises(CheckpointError, match="6 could not be read"):
            fit(stream(), steps=9, checkpoint_dir=tmp_path)
        (tmp_path / "away").replace(path)
        assert names(tmp_path) == ["3", "6"]


@pytest.mark.parametrize(
    ("others", "message"), [((6, []), "read different"), (CheckpointError("no disk"), "no disk")]
)
def test_no_host_sets_a_checkpoint_aside_alone(tmp_path, monkeypatch, others, message):
    fit(stream(), steps=6, checkpoint_dir=tmp_path)
    flip_a_bit(tmp_path / "6")
    monkeypatch.setattr("idag_jax.training.hosts.all_gather", lambda own: [own, others])
    with pytest.raises(CheckpointError, match=message):
        fit(stream(), steps=9, checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["3", "6"]


def test_resuming_and_opening_read_each_checkpoint_once(idag, tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0] > 0)
    train = ("train", "--data", tmp_path / "a.npz", "--algorithm=erm", "--out", tmp_path / "run")
    assert idag(*train, "--steps=2").code == 0
    read = fail_reads(monkeypatch, None, times=0)
    load_run(tmp_path / "run")
    assert read == [2]
    assert "Resuming at step 2" in idag(*train, "--steps=4").err
    assert read == [2, 2]


def test_training_goes_on_during_a_save(tmp_path, monkeypatch):
    finalize, went_on = orbax.checkpoint.PyTreeCheckpointHandler.finalize, threading.Event()

    def held(self, path):
        assert went_on.wait(60)
        finalize(self, path)

    def validate(state):
        if state.step == 5:
            went_on.set()
        return float(state.step)

    monkeypatch.setattr(orbax.checkpoint.PyTreeCheckpointHandler, "finalize", held)
    fit(stream(), steps=6, checkpoint_dir=tmp_path, validate=validate, validate_every=5)
    assert names(tmp_path) == ["3", "6"]
    like = fit(stream(), steps=3).state
    assert_trees_equal(Checkpoints(tmp_path).restore(3, like), like)


def test_checkpoints_in_the_released_layout_resume_and_are_deleted_in_turn(tmp_path):
    fit(stream(), steps=6, checkpoint_dir=tmp_path)
    for path in list(tmp_path.glob("*/default/*")):
        path.replace(path.parents[1] / path.name)
    for path in list(tmp_path.glob("*/default")):
        path.rmdir()
    resumed = fit(stream(), steps=9, checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["6", "9"]
    assert_trees_equal(resumed.state, fit(stream(), steps=9).state)


def test_an_unknown_url_is_refused():
    with pytest.raises(CheckpointError, match="made-up:// starts a URL"):
        fit(stream(), steps=1, checkpoint_dir="made-up://bucket/run")


def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, monkeypatch):
    fit(stream(), steps=3, checkpoint_dir=tmp_path)

    def full(self, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(orbax.checkpoint.PyTreeCheckpointHandler, "finalize", full)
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


@pytest.mark.slow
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
