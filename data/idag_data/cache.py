"""A cache of slow results, keyed by a digest of the content that they came from.

Hosts may share the cache on a network file system, where locks cannot be trusted. So a store is a
folder of files that are written atomically and never changed.
"""

import contextlib
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path


def cache_location() -> Path:
    """Returns the cache's folder: `$IDAG_CACHE`, or `idag-jax` in the user's cache directory."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "idag-jax"
    return Path(os.environ.get("IDAG_CACHE") or base)


def file_digest(path: str | Path) -> str:
    """Returns the SHA-256 of a file's content, in hexadecimal."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Store:
    """Maps keys to bytes, in the cache's subfolder `name`.

    The name must change whenever the stored values would. Each `put` atomically writes one file, so
    an interrupted job keeps what it had finished. The file has a line of JSON with each key's
    length and checksum, and then the values. A damaged entry counts as absent.
    """

    def __init__(self, name: str) -> None:
        self._folder = cache_location() / name
        self._locations: dict[str, list[tuple[Path, int, int, int]]] = {}
        for path in self._folder.glob("*.entries"):
            self._index(path)

    def _index(self, path: Path) -> None:
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            start = len(line := file.readline())
            for key, (length, checksum) in json.loads(line).items():
                self._locations.setdefault(key, []).append((path, start, length, checksum))
                start += length

    def get(self, key: str) -> bytes | None:
        for path, start, length, checksum in self._locations.get(key, ()):
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                file.seek(start)
                if zlib.crc32(value := file.read(length)) == checksum:
                    return value
        return None

    def put(self, entries: Iterable[tuple[str, bytes]]) -> None:
        if not (values := dict(entries)):
            return
        line = json.dumps({key: (len(v), zlib.crc32(v)) for key, v in values.items()}).encode()
        # Named by its content, so that processes which save the same entries make one file.
        path = self._folder / f"{hashlib.sha256(line).hexdigest()[:32]}.entries"
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        partial.write_bytes(b"".join([line, b"\n", *values.values()]))
        self._index(partial.replace(path))
