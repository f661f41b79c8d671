"""Allows one writer to a folder or a bucket, by a lease that expires unless its holder renews it.

A writer claims the lease by creating the file `.lease-N`, with N one more than any that is there.
Only one process can create it, and the highest number holds the lease. A lease's age is measured by
the storage's clock, never by a host's.
"""

import contextlib
import functools
import json
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

PREFIX = ".lease-"
SECONDS_TO_EXPIRE = 60.0
SECONDS_BETWEEN_RENEWALS = 3.0  # Cloud Storage allows one write a second to an object.

_held: dict[Path, "Lease"] = {}


class LeaseHeldError(OSError):
    """Raised when another process is writing to the folder."""


class LeaseLostError(OSError):
    """Raised in place of a write, once the lease has gone to another process."""


class Claim(NamedTuple):
    """Holds a lease file's contents, and the time of its last renewal by the storage's clock."""

    holder: bytes
    renewed: float


class Storage(Protocol):
    """Reads and writes the lease files of one folder.

    `claims` yields the files whose names begin with `PREFIX`, and `now` reads the storage's clock.
    `create` raises `FileExistsError` if the file exists, and `renew` never creates it.
    """

    name: str
    is_remote: bool

    def claims(self) -> Iterator[tuple[str, Claim]]: ...
    def now(self) -> float: ...
    def create(self, name: str, holder: bytes) -> None: ...
    def renew(self, name: str, holder: bytes) -> None: ...
    def delete(self, name: str) -> None: ...


class FolderStorage:
    """Keeps lease files on a file system, which need not support locks."""

    is_remote = False

    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder.resolve()

    def claims(self) -> Iterator[tuple[str, Claim]]:
        for path in self._folder.glob(f"{PREFIX}[0-9]*"):
            # Opening a file makes NFS ask the server for its time.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                yield path.name, Claim(file.read(), os.fstat(file.fileno()).st_mtime)

    def now(self) -> float:
        (probe := self._folder / f"{PREFIX}clock-{uuid.uuid4().hex}").touch()
        try:
            return probe.stat().st_mtime
        finally:
            probe.unlink()

    def create(self, name: str, holder: bytes) -> None:
        with (self._folder / name).open("xb") as file:
            file.write(holder)

    def renew(self, name: str, holder: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / name)

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


@functools.cache
def _machine_id() -> str:
    """Identifies the running kernel, since containers on two nodes may share a host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    except OSError:
        return socket.gethostname()


class Lease:
    """The right to write to a folder.

    `has_lock` says that this process holds the folder's `flock`. An earlier holder on this machine
    must then have ended, so there is no need to wait for its lease to expire.
    """

    def __init__(self, storage: Storage, has_lock: bool = False) -> None:
        self.storage = storage
        self._locked_on = _machine_id() if has_lock else None
        self._holder = json.dumps({"id": uuid.uuid4().hex, "locked_on": self._locked_on}).encode()
        self._number, self._renewed, self._is_lost = -1, 0.0, False
        self._released, self._mutex = threading.Event(), threading.Lock()

    def _claims(self) -> dict[int, Claim]:
        """Reads the folder's lease files, by number."""
        claims = {name.removeprefix(PREFIX): claim for name, claim in self.storage.claims()}
        return {int(number): claim for number, claim in claims.items() if number.isdecimal()}

    def _is_abandoned(self, claim: Claim) -> bool:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if self._locked_on and json.loads(claim.holder)["locked_on"] == self._locked_on:
                return True
        return self.storage.now() - claim.renewed > SECONDS_TO_EXPIRE

    def _try_claim(self, earlier: dict[int, Claim]) -> bool:
        """Claims the lease, unless a claim is new or renewed since `earlier` was read."""
        self._number, self._renewed = max(earlier, default=-1) + 1, time.monotonic()
        with contextlib.suppress(FileExistsError):  # Also raised if our request was sent twice.
            self.storage.create(f"{PREFIX}{self._number}", self._holder)
        others = self._claims()
        if self._number not in others or others.pop(self._number).holder != self._holder:
            return False
        has_won = others.items() <= earlier.items()
        for loser in others if has_won else [self._number]:
            self.storage.delete(f"{PREFIX}{loser}")
        return has_won

    def acquire(self, wait: bool = False) -> None:
        """Takes the lease once any other has expired, and keeps renewing it in a thread.

        Raises:
            LeaseHeldError: If the other lease is renewed meanwhile, unless `wait` is set.
        """
        watched, since, should_warn = None, time.monotonic(), not wait
        while True:
            claims = self._claims()
            if (latest := claims[max(claims)] if claims else None) != watched:
                if latest and watched and not wait:
                    raise LeaseHeldError(f"Another process is writing to {self.storage.name}.")
                watched, since = latest, time.monotonic()
            waited = time.monotonic() - since
            is_free = not latest or waited > SECONDS_TO_EXPIRE or self._is_abandoned(latest)
            if is_free and self._try_claim(claims):
                break
            if should_warn and waited > 2 * SECONDS_BETWEEN_RENEWALS:
                should_warn = False
                warnings.warn(
                    f"The last writer to {self.storage.name} has stopped. Waiting up to "
                    f"{SECONDS_TO_EXPIRE:.0f} seconds for its lease to expire.",
                    stacklevel=1,
                )
            time.sleep(SECONDS_BETWEEN_RENEWALS / 10)
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def _keep_renewing(self) -> None:
        while not (self._released.wait(SECONDS_BETWEEN_RENEWALS) or self._is_lost):
            with contextlib.suppress(OSError):  # The next write confirms it again, and raises.
                self.confirm()

    def _is_latest(self) -> bool:
        claims = self._claims()
        is_highest = max(claims, default=None) == self._number
        return is_highest and claims[self._number].holder == self._holder

    def confirm(self) -> None:
        """Checks with the storage that this process still holds the lease, and renews it if due."""
        with self._mutex:
            if not (self._is_lost or self._released.is_set()):
                holds = self._is_latest()
                if holds and (now := time.monotonic()) - self._renewed >= SECONDS_BETWEEN_RENEWALS:
                    self.storage.renew(f"{PREFIX}{self._number}", self._holder)
                    self._renewed, holds = now, self._is_latest()
                self._is_lost = not holds
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Raises `LeaseLostError` if the last confirmation failed."""
        if self._is_lost:
            raise LeaseLostError(
                f"This process has lost its lease on {self.storage.name}, and writes no more: "
                "another took over while it was stalled, or the folder was removed."
            )

    def release(self) -> None:
        """Deletes the lease's file. If that fails, the lease is left to expire."""
        with self._mutex, contextlib.suppress(OSError):
            self._released.set()
            claim = self._claims().get(self._number)
            if claim and claim.holder == self._holder:
                self.storage.delete(f"{PREFIX}{self._number}")

    @contextlib.contextmanager
    def held(self, folder: Path, wait: bool = False) -> Iterator[None]:
        """Holds the lease for a block, in which `check` finds it for any path in `folder`."""
        self.acquire(wait)
        _held[folder := folder.resolve()] = self
        try:
            yield
        finally:
            if _held.get(folder) is self:
                del _held[folder]
            self.release()


def covering(path: Path) -> Lease | None:
    """Returns this process's lease on the nearest folder that contains `path`, if it has one."""
    path = path.resolve()
    return next(filter(None, map(_held.get, (path, *path.parents))), None)


def check(path: Path) -> None:
    """Raises `LeaseLostError` if the lease that covers `path` is lost. Call it before each write.

    A bucket is not asked here: `path` is then in a private copy, whose upload asks for each file.
    """
    if lease := covering(path):
        lease.raise_if_lost() if lease.storage.is_remote else lease.confirm()


def may_write(path: Path) -> bool:
    """Tests whether `check` passes. If one host raised alone, the others would hang."""
    try:
        check(path)
    except LeaseLostError:
        return False
    return True


def raise_if_lost(path: Path) -> None:
    """Checks the lease without asking the storage, which is cheap enough for every step."""
    if lease := covering(path):
        lease.raise_if_lost()
