"""Allows one writer to a local or mounted folder: by `flock` where it works, and always by a lease.

A `flock` ends with its process, so a killed job resumes at once. But some mounts have none, and
others, such as Lustre's `localflock` and NFS's `nolock`, grant it on every node at the same time.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idag_jax.training import hosts, leases
from idag_jax.training.checkpoint import Checkpoints


@contextlib.contextmanager
def _locked(folder: Path, lock_file: Path | None, wait: bool) -> Iterator[bool]:
    """Locks `lock_file`, or else the folder. Yields False if the file system has no locks."""
    busy = leases.LeaseHeldError(f"Another process is writing to {folder}.")
    if sys.platform == "win32":
        import filelock

        try:
            lock = filelock.FileLock(lock_file or folder / ".lock").acquire(-1 if wait else 0)
        except filelock.Timeout:
            raise busy from None
        with lock:
            yield True
        return
    import fcntl  # Not filelock, whose stand-in for `flock` outlives a killed job.

    flags = os.O_RDWR | os.O_CREAT if lock_file else os.O_RDONLY
    descriptor = os.open(lock_file or folder, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            has_lock = True
        except BlockingIOError:
            raise busy from None
        except OSError:  # Each file system has its own error number for "not supported".
            has_lock = False
        yield has_lock
    finally:
        with contextlib.suppress(OSError):  # A loader's forked workers may still have it open.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def writing_to(folder: Path, lock_file: Path | None = None, wait: bool = False) -> Iterator[None]:
    """Makes this job the only writer, or raises `LeaseHeldError`. Every process must call it."""
    with contextlib.ExitStack() as held:

        def acquire() -> None:
            if hosts.is_first():
                folder.mkdir(parents=True, exist_ok=True)
                has_lock = held.enter_context(_locked(folder, lock_file, wait))
                lease = leases.Lease(leases.FolderStorage(folder), has_lock)
                held.enter_context(lease.held(folder, wait))

        hosts.run_on_all(acquire)
        yield


def writing_checkpoints(checkpoint_dir: str | Path | Checkpoints | None) -> Any:
    """Returns `writing_to` for the folder, unless this job already holds it or can only read it."""
    if checkpoint_dir is None:
        return contextlib.nullcontext()
    if not isinstance(checkpoint_dir, Checkpoints):
        checkpoint_dir = Checkpoints(checkpoint_dir)
    folder = checkpoint_dir.folder
    is_read_only = folder.exists() and not os.access(folder, os.W_OK)
    is_needed = hosts.all_gather(not (is_read_only or leases.covering(folder)))[0]
    return writing_to(folder) if is_needed else contextlib.nullcontext()
