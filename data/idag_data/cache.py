"""Results that are slow to compute, kept under a digest of the content that they came from."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from idag_data.errors import InputError


def cache_location() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "idag-jax"
    return Path(os.environ.get("IDAG_CACHE") or base)


def cache_folder() -> Path:
    cache_location().mkdir(parents=True, exist_ok=True)
    return cache_location()


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Store:
    """Bytes by key. Each `put` is atomic, so an interrupted job keeps what it had finished."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: str) -> bytes | None:
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def put(self, entries: Iterable[tuple[str, bytes]]) -> None:
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries)


@contextlib.contextmanager
def open_store(name: str) -> Iterator[Store]:
    """Opens a store in the cache. `name` must change whenever the stored values would."""
    path = cache_folder() / f"{name}.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
            )
            yield Store(database)
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"The cache {path} cannot be used ({error}). Delete it, or set IDAG_CACHE to another "
            "folder."
        ) from error
