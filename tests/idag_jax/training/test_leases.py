"""One writer to a bucket, and to a folder whose `flock` is absent or holds on one node only."""

import contextlib
import errno
import functools
import os
import threading

import pytest

import idag_jax
from idag_bench.output.files import write_text
from idag_bench.output.locking import BusyError, sole_writer
from idag_bench.runs.folder import RunFolder
from idag_jax.backbones import MLP
from idag_jax.training import buckets as copies
from idag_jax.training import leases
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.gcs import BucketFolder
from tests import buckets
from tests.support import CLASSES, stream

fcntl = pytest.importorskip("fcntl")
ERM = idag_jax.erm(MLP((4,)), task=idag_jax.Classification(CLASSES))
fit = functools.partial(idag_jax.fit, ERM, stream(), checkpoint_every=3)
URL = "gs://bucket/run"
pytestmark = pytest.mark.filterwarnings("ignore:The last writer")


def without_flock(monkeypatch, number=errno.ENOSYS):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "SECONDS_BETWEEN_RENEWALS", 0.1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture(params=["bucket", "no flock"])
def place(request, tmp_path, monkeypatch):
    """Where to write, and the folder in which that ends up."""
    if request.param == "bucket":
        with buckets.serving(tmp_path / "buckets", monkeypatch):
            yield URL, tmp_path / "buckets/bucket/run"
    else:
        without_flock(monkeypatch)
        yield tmp_path / "run", tmp_path / "run"


def storage(out):
    return BucketFolder(out) if out == URL else leases.FolderStorage(out)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_writer_is_refused_until_the_first_has_ended(place):
    out, stored = place
    fit(steps=3, checkpoint_dir=out)
    (first := leases.Lease(storage(out))).acquire()
    with pytest.raises(leases.LeaseHeldError, match="Another process is writing"):
        fit(steps=9, checkpoint_dir=out)
    first.confirm(), first.release()
    assert Checkpoints(stored).steps() == [3]
    assert fit(steps=6, checkpoint_dir=out).history[0]["step"] == 6
    assert not list(stored.glob(".*"))


@pytest.mark.parametrize("renewed", ["long ago", "just now"])
def test_a_killed_job_resumes_once_its_lease_has_expired(place, monkeypatch, renewed):
    out, stored = place
    fit(steps=3, checkpoint_dir=out)
    (stored / ".lease-4").write_text("a job on another node")
    if renewed == "long ago":
        os.utime(stored / ".lease-4", (0, 0))
    else:
        monkeypatch.setattr(leases, "SECONDS_TO_EXPIRE", 0.2)
    assert fit(steps=6, checkpoint_dir=out, log_every=1).history[0]["step"] == 4
    assert not list(stored.glob(".*"))


def test_a_writer_that_has_lost_its_lease_writes_no_more(place):
    (out, stored), left = place, {}
    fit(steps=3, checkpoint_dir=out)

    def take_over(_):
        if not left:
            (stored / ".lease-1").write_text("the next writer")
            left.update(contents(stored))
            del left[stored / ".lease-0"]

    with pytest.raises(leases.LeaseLostError, match="lost its lease"):
        fit(steps=12, checkpoint_dir=out, log=take_over)
    assert contents(stored) == left


def test_of_several_that_find_an_expired_lease_one_takes_it(place):
    out, stored = place
    stored.mkdir()
    (stored / ".lease-0").touch()
    os.utime(stored / ".lease-0", (0, 0))
    holders = []

    def contend():
        with contextlib.suppress(leases.LeaseHeldError):
            (lease := leases.Lease(storage(out))).acquire()
            holders.append(lease)

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (holder,) = holders
    holder.confirm(), holder.release()


def test_an_upload_that_stalls_does_not_replace_the_next_writers_file(tmp_path, monkeypatch):
    stored, upload = tmp_path / "buckets/bucket/run", BucketFolder.upload

    def late(self, source, name, generation):
        if name == "result.json":
            (stored / ".lease-1").write_text("the next writer")
            (stored / "result.json").write_text("theirs")
        upload(self, source, name, generation)

    monkeypatch.setattr(BucketFolder, "upload", late)
    with (
        buckets.serving(tmp_path / "buckets", monkeypatch),
        pytest.raises(leases.LeaseLostError, match="The work is kept in"),
        copies.local_copy(URL, writing=True) as local,
    ):
        (local / "result.json").write_text("ours")
    assert (stored / "result.json").read_text() == "theirs"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, None])
def test_the_commands_have_one_writer_whatever_flock_does(tmp_path, monkeypatch, number):
    (tmp_path / ".lock").write_text("123\nanother-node\n")  # As filelock's marker file was left.
    if number:
        without_flock(monkeypatch, number)
    else:  # Every node is granted it.
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(leases, "_machine_id", iter("abc").__next__)
    with sole_writer(tmp_path), pytest.raises(BusyError), sole_writer(tmp_path):
        pass
    with sole_writer(tmp_path):
        (tmp_path / ".lease-1").write_text("the next writer")
        RunFolder(tmp_path).append({"step": 1})
        with pytest.raises(leases.LeaseLostError):
            write_text(tmp_path / "result.json", "{}")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lease-1", ".lock"]


def test_with_flock_a_job_killed_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    with sole_writer(tmp_path):
        left = (tmp_path / ".lease-0").read_bytes()
    (tmp_path / ".lease-0").write_bytes(left)
    monkeypatch.setattr(leases.time, "sleep", pytest.fail)
    with sole_writer(tmp_path):
        assert [path.name for path in tmp_path.glob(".lease*")] == [".lease-1"]
