"""One writer to a folder or a bucket, by a lease that expires unless its holder renews it.

A writer claims the file `.lease-N`, with N one more than any that is there. Only one can create it,
and the highest number holds the lease. Ages are read off the storage's clock, never a host's.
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
    """Holds a lease file's contents, and when the storage says that it was last renewed."""

    holder: bytes
    renewed: float


class Storage(Protocol):
    """The lease files of one folder, by number."""

    name: str
    is_remote: bool

    def claims(self) -> dict[int, Claim]: ...

    def now(self) -> float: ...

    def create(self, number: int, holder: bytes) -> None:
        """Raises `FileExistsError` if another process has."""

    def renew(self, number: int, holder: bytes) -> None:
        """Never creates the file."""

    def delete(self, number: int) -> None: ...


def number_of(name: str) -> int | None:
    """Returns the number in a lease file's name, and None for any other name."""
    digits = name.removeprefix(PREFIX)
    return int(digits) if digits != name and digits.isdecimal() else None


class FolderStorage:
    """Lease files on a file system, which needs no locks."""

    is_remote = False

    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder.resolve()

    def _path(self, number: object) -> Path:
        return self._folder / f"{PREFIX}{number}"

    def claims(self) -> dict[int, Claim]:
        claims = {}
        for path in self._folder.glob(f"{PREFIX}*"):
            if (number := number_of(path.name)) is not None:
                # Opening a file makes NFS ask the server for its time.
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    claims[number] = Claim(file.read(), os.fstat(file.fileno()).st_mtime)
        return claims

    def now(self) -> float:
        (probe := self._path(f"clock-{uuid.uuid4().hex}")).touch()
        try:
            return probe.stat().st_mtime
        finally:
            probe.unlink()

    def create(self, number: int, holder: bytes) -> None:
        with self._path(number).open("xb") as file:
            file.write(holder)

    def renew(self, number: int, holder: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._path(number))

    def delete(self, number: int) -> None:
        self._path(number).unlink(missing_ok=True)


@functools.cache
def _machine() -> str:
    """Identifies the running kernel, since containers on two nodes may share a host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    except OSError:
        return socket.gethostname()


class Lease:
    """The right to write to a folder.

    `has_lock` says that this process holds the folder's `flock`. That proves an earlier holder on
    this machine to have ended, so its lease need not be waited for.
    """

    def __init__(self, storage: Storage, has_lock: bool = False) -> None:
        self.storage = storage
        self._locked_on = _machine() if has_lock else None
        holder = {"id": uuid.uuid4().hex, "locked_on": self._locked_on}
        self._holder = json.dumps(holder).encode()
        self._number, self._renewed, self._is_lost = -1, 0.0, False
        self._released, self._using = threading.Event(), threading.Lock()

    def _has_ended(self, claim: Claim) -> bool:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if self._locked_on and json.loads(claim.holder)["locked_on"] == self._locked_on:
                return True
        return self.storage.now() - claim.renewed > SECONDS_TO_EXPIRE

    def _take(self, earlier: dict[int, Claim]) -> bool:
        """Backs off if any other claim has appeared, or been renewed, since `earlier` was read."""
        number, self._renewed = max(earlier, default=-1) + 1, time.monotonic()
        with contextlib.suppress(FileExistsError):  # A request that was sent twice says so too.
            self.storage.create(number, self._holder)
        others = self.storage.claims()
        if number not in others or others.pop(number).holder != self._holder:
            return False
        if not others.items() <= earlier.items():
            self.storage.delete(number)
            return False
        for other in others:
            self.storage.delete(other)
        self._number = number
        return True

    def acquire(self, wait: bool = False) -> None:
        """Watches any other lease until it expires. Unless `wait`, a renewal of it is a refusal."""
        watched, since, is_told = None, time.monotonic(), wait
        while True:
            claims = self.storage.claims()
            if (latest := claims[max(claims)] if claims else None) != watched:
                if latest and watched and not wait:
                    raise LeaseHeldError(f"Another process is writing to {self.storage.name}.")
                watched, since = latest, time.monotonic()
            waited = time.monotonic() - since
            is_free = not latest or waited > SECONDS_TO_EXPIRE or self._has_ended(latest)
            if is_free and self._take(claims):
                break
            if waited > 2 * SECONDS_BETWEEN_RENEWALS and not is_told:
                is_told = True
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
        claims = self.storage.claims()
        is_highest = max(claims, default=None) == self._number
        return is_highest and claims[self._number].holder == self._holder

    def confirm(self) -> None:
        """Asks the storage whether this process still holds the lease, and renews it if due."""
        with self._using:
            if not (self._is_lost or self._released.is_set()):
                holds = self._is_latest()
                if holds and (now := time.monotonic()) - self._renewed >= SECONDS_BETWEEN_RENEWALS:
                    self.storage.renew(self._number, self._holder)
                    self._renewed, holds = now, self._is_latest()
                self._is_lost = not holds
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise LeaseLostError(
                f"This process has lost its lease on {self.storage.name}, and writes no more: "
                "another took over while it was stalled, or the folder was removed."
            )

    def release(self) -> None:
        with self._using, contextlib.suppress(OSError):  # It then expires.
            self._released.set()
            claim = self.storage.claims().get(self._number)
            if claim and claim.holder == self._holder:
                self.storage.delete(self._number)


@contextlib.contextmanager
def holding(lease: Lease, folder: Path, wait: bool = False) -> Iterator[Lease]:
    """Holds a lease, which `check` then finds for any path in the local `folder`."""
    lease.acquire(wait)
    _held[folder := folder.resolve()] = lease
    try:
        yield lease
    finally:
        if _held.get(folder) is lease:
            del _held[folder]
        lease.release()


def lease_around(path: Path) -> Lease | None:
    """Returns this process's lease on the nearest folder that holds `path`."""
    path = path.resolve()
    return next(filter(None, map(_held.get, (path, *path.parents))), None)


def check(path: Path) -> None:
    """Raises `LeaseLostError` if `path` is no longer ours. Call it just before each write.

    A bucket is not asked, as `path` is then in a private copy, and its upload asks for each file.
    """
    if lease := lease_around(path):
        lease.raise_if_lost() if lease.storage.is_remote else lease.confirm()


def may_write(path: Path) -> bool:
    """Is `check` for a write that one host makes alone, where raising would leave the rest hung."""
    try:
        check(path)
    except LeaseLostError:
        return False
    return True


def raise_if_lost(path: Path) -> None:
    """Is `check` from what is already known, and so is cheap enough for every step."""
    if lease := lease_around(path):
        lease.raise_if_lost()
