import functools
import re
import shutil
import time

import numpy as np
import pytest

import idag_bench
import idag_jax
from idag_jax.backbones import MLP
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.gcs import BucketError
from tests import buckets
from tests.support import CLASSES, assert_trees_equal, stream, write_hospitals

ERM = idag_jax.erm(MLP((4,)), task=idag_jax.Classification(CLASSES))
fit = functools.partial(idag_jax.fit, ERM, stream(), checkpoint_every=3)
URL = "gs://bucket/run"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The folder that stands for `URL`."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path)
    with buckets.serving(tmp_path / "buckets", monkeypatch):
        yield tmp_path / "buckets/bucket/run"


def test_each_checkpoint_is_uploaded_during_training_and_old_ones_are_deleted(stored):
    def validate(state):
        deadline = time.monotonic() + 60
        while not (stored / f"{state.step - 1}/_CHECKPOINT_METADATA").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return 0.0

    fit(steps=4, checkpoint_dir=URL, validate=validate)
    fit(steps=12, checkpoint_dir=URL)
    assert Checkpoints(stored).steps() == [4, 9, 12]  # The first is the selected one.
    assert not list((stored.parents[2] / "scratch").iterdir())


def test_an_upload_that_was_cut_short_resumes_from_the_checkpoint_before(stored):
    fit(steps=6, checkpoint_dir=URL)
    (stored / "6/_CHECKPOINT_METADATA").unlink()
    (stored / "6/default/manifest.ocdbt").unlink()
    resumed = fit(steps=7, checkpoint_dir=URL, log_every=1)
    assert resumed.history[0]["step"] == 4
    assert_trees_equal(resumed.state, fit(steps=7).state)
    assert_trees_equal(Checkpoints(stored).restore(6, resumed.state), fit(steps=6).state)


def test_a_bucket_that_cannot_be_written_is_refused_and_the_local_copy_is_kept(stored):
    with pytest.raises(BucketError, match=r"Could not write to gs://absent/run: 404"):
        fit(steps=3, checkpoint_dir="gs://absent/run", log=pytest.fail)
    with pytest.raises(BucketError, match="The work is kept in") as raised:
        fit(steps=3, checkpoint_dir=URL, log=lambda _: shutil.rmtree(stored.parent, True))
    assert Checkpoints(re.search(r"kept in (.*)\.", str(raised.value))[1]).steps() == [3]


@pytest.mark.slow
def test_a_run_in_a_bucket_trains_resumes_predicts_and_reports(stored, idag, tmp_path):
    table = write_hospitals(tmp_path / "patients.csv")
    stored.mkdir()
    (stored / "notes.txt").write_text("mine")
    options = {"label": "num", "domain": "dataset", "algorithm": "erm", "backbone": "linear"}
    train = ("train", "--data", table, *(f"--{key}={value}" for key, value in options.items()))
    assert idag(*train, "--steps=10", "--out", URL).code == 0
    assert "Resuming at step 10" in idag(*train, "--steps=20", "--out", URL).err
    assert f"{URL} holds a run with other settings" in idag(*train, "--seed=1", "--out", URL).err
    assert (stored / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "gs:").exists()
    for command in (("predict", table), ("report",), ("evaluate", "--data", table)):
        there, here = (idag(command[0], run, *command[1:]) for run in (URL, stored))
        assert (there.code, there.out) == (0, here.out)
    result = idag_bench.train(table, steps=20, out=URL, **options)
    row = {"id": 1, "age": 50, "cp": "none", "chol": 200, "oldpeak": 0}
    np.testing.assert_array_equal(result.model(row), idag_bench.load_run(stored)(row))
    assert f"{URL}-2" in idag("predict", f"{URL}-2", table).err
