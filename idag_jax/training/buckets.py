"""Works on a folder in a bucket through a local copy, which is uploaded after each checkpoint.

A bucket cannot append to a file or rename a folder atomically, and the local code relies on both.
"""

import contextlib
import functools
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from idag_jax.training import hosts, leases
from idag_jax.training.gcs import ABSENT, BucketError, BucketFolder

_COMMIT_FILE = "_CHECKPOINT_METADATA"
"""The file that marks a checkpoint as complete: it is uploaded last, and deleted first."""

_TEMPORARY = re.compile(r"(^|/)\.|\.(partial|discarded)(/|$)|\.orbax-checkpoint-tmp")
"""Matches the paths of locks and of work in progress, which are never copied."""

_open_copies: dict[Path, "_LocalCopy"] = {}


def url_of(path: object) -> str | None:
    """Returns `path` as a `gs://` URL, or None if it is not one. A `Path` may lack one slash."""
    match = re.fullmatch(r"gs:[/\\]+(.+)", str(path), re.IGNORECASE)
    return match and "gs://" + match[1].replace("\\", "/").rstrip("/")


def _files(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yields the relative paths of a folder's files, but for temporary ones."""
    for entry in folder.iterdir():  # Not `rglob`, which would pass over an unreadable folder.
        if not _TEMPORARY.search(name := prefix + entry.name):
            yield from _files(entry, f"{name}/") if entry.is_dir() else [name]


class _LocalCopy:
    """Keeps a local folder and a bucket's folder in step."""

    def __init__(self, url: str, local: Path) -> None:
        self.remote, self.local = BucketFolder(url), local
        self.lease = leases.Lease(self.remote)
        self._synced: dict[str, object] = {}  # Each remote file's local signature when last copied.
        self._uploading = threading.Lock()

    def _signature(self, name: str) -> object:
        stat = (self.local / name).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ino

    def download(self, marker: str) -> None:
        """Downloads the folder, without incomplete checkpoints. See `local_copy` for `marker`."""
        if marker and marker not in self.remote.generations(marker):
            return
        for name in (names := self.remote.generations()):
            path = PurePosixPath(name)
            if str(path) != name or path.root or _TEMPORARY.search(name):
                continue  # An object's name may be no path at all, such as a folder's placeholder.
            self._synced[name] = None
            steps = [folder for folder in path.parents if folder.name.isdecimal()]
            if not steps or f"{steps[-1]}/{_COMMIT_FILE}" in names:
                (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                self.remote.download(name, self.local / name)
                self._synced[name] = self._signature(name)

    def _apply(self, change: Callable[[str, int], None], name: str, generation: int) -> None:
        """Confirms the lease, and then writes or deletes an object.

        The generation is read before the lease is confirmed, so a request that stalls cannot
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
        """Uploads the files that have changed, and only then deletes those that are gone."""
        with self._uploading:
            generations = self.remote.generations(verb="write to")
            names = set(_files(self.local))
            for name in sorted(names, key=lambda n: (n.endswith(_COMMIT_FILE), n.count("/"))):
                if (signature := self._signature(name)) != self._synced.get(name):
                    send = functools.partial(self.remote.upload, self.local / name)
                    self._apply(send, name, generations.get(name, ABSENT))
                    self._synced[name] = signature
            gone = self._synced.keys() - names
            for name in sorted(gone, key=lambda name: not name.endswith(_COMMIT_FILE)):
                if name in generations:
                    self._apply(self.remote.delete, name, generations[name])
                del self._synced[name]


def is_local_copy(path: Path) -> bool:
    """Tests whether a path is in a bucket's local copy, of which each process has its own."""
    return any(map(path.is_relative_to, list(_open_copies)))


def upload(path: Path) -> None:
    """Brings the bucket up to date, if `path` is in the local copy of one."""
    for copy in filter(None, map(_open_copies.get, (path, *path.parents))):
        copy.upload()


@contextlib.contextmanager
def local_copy(path: Any, marker: str = "", writing: bool = False) -> Iterator[Any]:
    """Yields a temporary local copy of the folder at a `gs://` URL, and any other path as it is.

    Args:
        path: A URL, a local path or None.
        marker: If given, the copy starts empty unless the folder has a file of this name. That
            leaves unrelated data alone.
        writing: If set, every process must call this. The first holds the folder's lease
            throughout, and uploads its copy at the end.
    """
    if not (url := url_of(path)):
        yield path
        return
    to_upload, held = None, contextlib.ExitStack()
    local = Path(tempfile.mkdtemp(prefix="idag-")).resolve()
    is_writer = writing and hosts.is_first()
    run: Callable[..., Any] = hosts.run_on_all if writing else lambda action: action()

    def connect() -> _LocalCopy:
        copy = _LocalCopy(url, local)
        if is_writer:
            held.enter_context(copy.lease.held(local))
        return copy

    try:
        if writing:
            hosts.check_same(lambda: {"the bucket's folder": url})
        copy = _open_copies[local] = run(connect)
        run(lambda: copy.download(marker))  # Until the lease is held, another job may be writing.
        to_upload = copy if is_writer else None
        yield local
    except ValueError as error:
        error.args = tuple(str(part).replace(str(local), url) for part in error.args)
        raise
    finally:
        _open_copies.pop(local, None)
        with held:
            try:
                if to_upload:
                    to_upload.upload()
            except (BucketError, leases.LeaseLostError) as error:
                raise type(error)(f"{error}\nThe work is kept in {local}.") from error
        shutil.rmtree(local, ignore_errors=True)
