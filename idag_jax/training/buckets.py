"""A folder on object storage, worked on as a local copy that is uploaded after each checkpoint.

A bucket cannot append to a file or rename a folder at once, and the local code relies on both.
"""

import contextlib
import functools
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from idag_jax.training import hosts, leases
from idag_jax.training.gcs import ABSENT, BucketError, BucketFolder

_COMMIT = "_CHECKPOINT_METADATA"
"""A checkpoint's file that goes up last and is deleted first, so that it marks a whole one."""

_open: dict[Path, "_Copy"] = {}


def url_of(path: object) -> str | None:
    """Returns a `gs://` URL, also from a `Path` that has lost one of its two slashes."""
    found = re.fullmatch(r"gs:[/\\]+(.+)", str(path), re.IGNORECASE)
    return found and "gs://" + found[1].replace("\\", "/").rstrip("/")


def _files(folder: Path) -> Iterator[PurePosixPath]:
    for entry in folder.iterdir():
        own = PurePosixPath(entry.name)
        if entry.is_dir():
            yield from (own / inner for inner in _files(entry))
        else:
            yield own


def _is_finished(name: PurePath) -> bool:
    """Tests whether a local file is for keeping, and not a lock or work in progress."""
    unfinished = r"^\.|\.(partial|discarded)$|\.orbax-checkpoint-tmp"
    return not any(re.search(unfinished, part) for part in name.parts)


class _Copy:
    def __init__(self, url: str, local: Path) -> None:
        self.remote, self.local = BucketFolder(url), local
        self.lease = leases.Lease(self.remote)
        self._uploaded: dict[PurePosixPath, object] = {}
        self._uploading = threading.Lock()

    def _stamp(self, name: PurePath) -> object:
        stat = (self.local / name).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ino

    def download(self, sign: str) -> None:
        """Copies nothing unless the folder has the file `sign`, so it leaves others' data alone."""
        if sign and sign not in self.remote.generations(sign):
            return
        # An object's name may be no path at all, such as a folder's placeholder.
        paths = {name: PurePosixPath(name) for name in self.remote.generations()}
        names = {path for name, path in paths.items() if str(path) == name and not path.root}
        for name in filter(_is_finished, names):
            self._uploaded[name] = None
            steps = [folder for folder in name.parents if folder.name.isdecimal()]
            if not steps or steps[-1] / _COMMIT in names:
                (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                self.remote.download(str(name), self.local / name)
                self._uploaded[name] = self._stamp(name)

    def _change(self, change: Callable[[str, int], None], name: str, generation: int) -> None:
        """The generation was read before the lease is confirmed, so a request that stalls cannot
        replace what a later holder has written.
        """
        self.lease.confirm()
        try:
            change(name, generation)
        except FileExistsError:  # A request that was sent twice also finds another generation.
            generation = self.remote.generations(name).get(name, ABSENT)
            self.lease.confirm()
            change(name, generation)

    def upload(self) -> None:
        """Sends what has changed, and only then deletes what has gone."""
        with self._uploading:
            generations = self.remote.generations(verb="write to")
            names = set(filter(_is_finished, _files(self.local)))
            for name in sorted(names, key=lambda name: (name.name == _COMMIT, len(name.parts))):
                if (stamp := self._stamp(name)) != self._uploaded.get(name):
                    send = functools.partial(self.remote.upload, self.local / name)
                    self._change(send, str(name), generations.get(str(name), ABSENT))
                    self._uploaded[name] = stamp
            for name in sorted(self._uploaded.keys() - names, key=lambda n: n.name != _COMMIT):
                if str(name) in generations:
                    self._change(self.remote.remove, str(name), generations[str(name)])
                del self._uploaded[name]


def _copy_around(path: Path) -> _Copy | None:
    return next((copy for local, copy in _open.items() if path.is_relative_to(local)), None)


def is_copy(path: Path) -> bool:
    """Tests whether a path is in a bucket's local copy, of which each process has its own."""
    return _copy_around(path) is not None


def upload(path: Path) -> None:
    """Brings the bucket up to date, if `path` is in the local copy of one."""
    if copy := _copy_around(path):
        copy.upload()


@contextlib.contextmanager
def local_copy(path: Any, sign: str = "", writing: bool = False) -> Iterator[Any]:
    """Yields a local folder for a `gs://` URL, and any other path as it is.

    When `writing`, every process must call it. The first holds the folder's lease throughout, and
    uploads its copy at the end.
    """
    if not (url := url_of(path)):
        yield path
        return
    copy, unsent, held = None, False, contextlib.ExitStack()
    local = Path(tempfile.mkdtemp(prefix="idag-")).resolve()

    def claim() -> _Copy:
        copy = _Copy(url, local)
        if writing and hosts.is_first():
            held.enter_context(leases.holding(copy.lease, local))
        return copy

    try:
        if writing:  # No host reads before the lease is held: the last writer may still be at work.
            hosts.check_same(lambda: {"the bucket's folder": url})
            copy = _open[local] = hosts.together(claim)
            hosts.together(functools.partial(copy.download, sign))
        else:
            copy = _open[local] = claim()
            copy.download(sign)
        unsent = writing and hosts.is_first()
        yield local
    except ValueError as error:
        error.args = tuple(str(each).replace(str(local), url) for each in error.args)
        raise
    finally:
        _open.pop(local, None)
        with held:
            try:
                if copy and unsent:
                    copy.upload()
            except (BucketError, leases.LeaseLostError) as error:
                raise type(error)(f"{error}\nThe work is kept in {local}.") from error
        shutil.rmtree(local, ignore_errors=True)
