"""A folder on Google Cloud Storage, through gcsfs.

Each write names the generation (the version number) of the object that it expects to replace, and
raises `FileExistsError` if it finds another. Orbax's and etils' own clients cannot do that.
"""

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
    """Reads and writes the objects under a `gs://` URL. It is also their `leases.Storage`."""

    is_remote = True

    def __init__(self, url: str) -> None:
        from gcsfs.core import GCSFileSystem  # Slow to import, and most runs are local.

        self.name = url
        self._bucket, _, folder = url.removeprefix("gs://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._server_time = 0.0
        self._lease_generations: dict[str, int] = {}
        emulator, options = os.environ.get("STORAGE_EMULATOR_HOST", ""), {}
        if emulator not in ("", "default"):  # As in Google's clients, it gets no credentials.
            address = emulator if "://" in emulator else f"http://{emulator}"
            options = {"token": "anon", "endpoint_url": address}
        with self._translating_errors("reach"):
            self._client = GCSFileSystem(**options)

    @contextlib.contextmanager
    def _translating_errors(self, verb: str) -> Iterator[None]:
        """Raises `FileExistsError` for a wrong generation, and else "Could not VERB URL"."""
        from gcsfs.retry import GenerationMismatchError

        try:
            yield
        except (FileExistsError, GenerationMismatchError) as error:
            raise FileExistsError(str(error)) from error
        except Exception as error:  # gcsfs passes on those of aiohttp and google-auth.
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            if isinstance(error, FileNotFoundError):
                cause = f"404, not found: {cause}"
            raise BucketError(f"Could not {verb} {self.name}: {cause}") from error

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._prefix}{name}"

    def _list(self, prefix: str, verb: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields objects' names and metadata, past gcsfs's cache, and notes the server's time."""
        page = None
        while True:
            with self._translating_errors(verb):
                headers, body = self._client.call(
                    "GET", "b/{}/o", self._bucket, prefix=self._prefix + prefix, pageToken=page
                )
                date, listing = headers.get("Date"), json.loads(body)
                self._server_time = parsedate_to_datetime(date).timestamp() if date else time.time()
            for item in listing.get("items", ()):
                yield item["name"].removeprefix(self._prefix), item
            if not (page := listing.get("nextPageToken")):
                return

    def generations(self, prefix: str = "", verb: str = "read") -> dict[str, int]:
        """Returns the generation of each object whose name begins with `prefix`."""
        return {name: int(item["generation"]) for name, item in self._list(prefix, verb)}

    def download(self, name: str, path: Path) -> None:
        with self._translating_errors("read"):
            self._client.get_file(self._path(name), str(path), concurrency=1)

    def upload(self, source: Path | bytes, name: str, generation: int) -> None:
        """Writes a local file, or some bytes, in place of that generation of the object."""
        with self._translating_errors("write to"):
            if isinstance(source, bytes):
                self._client.pipe_file(self._path(name), source, if_generation_match=generation)
            else:
                self._client.put_file(str(source), self._path(name), if_generation_match=generation)

    def delete(self, name: str, generation: int | None = None) -> None:
        with self._translating_errors("write to"), contextlib.suppress(FileNotFoundError):
            key = self._prefix + name
            self._client.call(
                "DELETE", "b/{}/o/{}", self._bucket, key, ifGenerationMatch=generation
            )

    def claims(self) -> Iterator[tuple[str, leases.Claim]]:
        for name, item in self._list(leases.PREFIX, "write to"):
            with self._translating_errors("read"), contextlib.suppress(FileNotFoundError):
                holder = self._client.cat_file(self._path(name))
                self._lease_generations[name] = int(item["generation"])
                yield (
                    name,
                    leases.Claim(holder, datetime.fromisoformat(item["updated"]).timestamp()),
                )

    def now(self) -> float:
        """Returns the server's time at the latest listing."""
        return self._server_time

    def create(self, name: str, holder: bytes) -> None:
        self.upload(holder, name, ABSENT)

    def renew(self, name: str, holder: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            self.upload(holder, name, self._lease_generations[name])
