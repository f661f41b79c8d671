"""A folder on Google Cloud Storage, through gcsfs. Writes are conditional on a generation."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from idag_jax.training import leases

ABSENT = 0
"""The generation of an object that does not exist."""


class BucketError(OSError):
    """Raised when object storage cannot be read or written."""


class BucketFolder:
    """The objects under a `gs://` URL. It is also the `leases.Storage` of that folder."""

    is_remote = True

    def __init__(self, url: str) -> None:
        from gcsfs.core import GCSFileSystem  # Slow to import, and most runs are local.

        self.name = url
        self._bucket, _, folder = url.removeprefix("gs://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._clock = 0.0
        self._claimed: dict[int, int] = {}  # Each lease file's generation.
        emulator, options = os.environ.get("STORAGE_EMULATOR_HOST", ""), {}
        if emulator not in ("", "default"):  # As in Google's clients, it gets no credentials.
            address = emulator if "://" in emulator else f"http://{emulator}"
            options = {"token": "anon", "endpoint_url": address}
        with self._failing_to("reach"):
            self._client = GCSFileSystem(**options)

    @contextlib.contextmanager
    def _failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except FileExistsError:  # gcsfs's error for an object that should be absent.
            raise
        except Exception as error:  # gcsfs passes on those of aiohttp and google-auth.
            from gcsfs.retry import GenerationMismatchError

            if isinstance(error, GenerationMismatchError):
                raise FileExistsError(str(error)) from error
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            if isinstance(error, FileNotFoundError):
                cause = f"404, not found: {cause}"
            raise BucketError(f"Could not {verb} {self.name}: {cause}") from error

    def _path(self, name: object) -> str:
        return f"{self._bucket}/{self._prefix}{name}"

    def _objects(self, start: str, verb: str) -> dict[str, dict[str, Any]]:
        """Lists without gcsfs's cache, and notes the server's time."""
        objects, page = {}, None
        with self._failing_to(verb):
            while True:
                headers, body = self._client.call(
                    "GET", "b/{}/o", self._bucket, prefix=self._prefix + start, pageToken=page
                )
                date, listing = headers.get("Date"), json.loads(body)
                self._clock = parsedate_to_datetime(date).timestamp() if date else time.time()
                for item in listing.get("items", ()):
                    objects[item["name"].removeprefix(self._prefix)] = item
                if not (page := listing.get("nextPageToken")):
                    return objects

    def generations(self, start: str = "", verb: str = "read") -> dict[str, int]:
        """Returns the generation of each object whose name begins with `start`."""
        return {name: int(item["generation"]) for name, item in self._objects(start, verb).items()}

    def download(self, name: str, path: Path) -> None:
        with self._failing_to("read"):
            self._client.get_file(self._path(name), str(path), concurrency=1)

    def upload(self, path: Path, name: str, generation: int) -> None:
        """Raises `FileExistsError` unless the object that it replaces has that generation."""
        with self._failing_to("write to"):
            self._client.put_file(str(path), self._path(name), if_generation_match=generation)

    def remove(self, name: str, generation: int | None = None) -> None:
        with self._failing_to("write to"), contextlib.suppress(FileNotFoundError):
            key = self._prefix + name
            self._client.call(
                "DELETE", "b/{}/o/{}", self._bucket, key, ifGenerationMatch=generation
            )

    def claims(self) -> dict[int, leases.Claim]:
        claims = {}
        for name, item in self._objects(leases.PREFIX, "write to").items():
            if (number := leases.number_of(name)) is not None:
                with self._failing_to("read"), contextlib.suppress(FileNotFoundError):
                    renewed = datetime.fromisoformat(item["updated"]).timestamp()
                    claims[number] = leases.Claim(self._client.cat_file(self._path(name)), renewed)
                    self._claimed[number] = int(item["generation"])
        return claims

    def now(self) -> float:
        """Returns the server's time at the latest listing."""
        return self._clock

    def _write_claim(self, number: int, holder: bytes, generation: int) -> None:
        with self._failing_to("write to"):
            path = self._path(f"{leases.PREFIX}{number}")
            self._client.pipe_file(path, holder, if_generation_match=generation)

    def create(self, number: int, holder: bytes) -> None:
        self._write_claim(number, holder, ABSENT)

    def renew(self, number: int, holder: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            self._write_claim(number, holder, self._claimed[number])

    def delete(self, number: int) -> None:
        self.remove(f"{leases.PREFIX}{number}")
