"""Finds and checks image files, and holds them until a batch needs their pixels."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.cache import Store
from idag_data.cores import usable_cores
from idag_data.errors import InputError
from idag_data.images import decoding
from idag_data.images.bit_depth import Levels, Ranges
from idag_data.images.decoding import UNTRAINED, ImageInfo

READER_VERSION = 1
"""Part of every cache key. Raise it whenever an ordinary file would give other pixels."""

# HEIC is listed so that such a file is named as unreadable, and not silently ignored.
SUFFIXES = tuple(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
_CHECKED_AT_ONCE = 256


def is_hidden(name: str) -> bool:
    """Tests for a hidden name, or one that an operating system or archiver adds."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir"))


def is_image(path: Path) -> bool:
    """Tests whether a path has an image's suffix and is not hidden."""
    return path.suffix.lower() in SUFFIXES and not is_hidden(path.name)


def is_link_loop(folder: Path) -> bool:
    """Tests whether a folder is a symbolic link to one of its own ancestors."""
    if not folder.is_symlink():
        return False
    target, parents = folder.resolve(), Path(os.path.abspath(folder)).parents  # noqa: PTH100
    return any(parent.resolve().is_relative_to(target) for parent in parents)


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth of a folder, through linked folders, without hidden ones."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [n for n in folders if not (is_hidden(n) or is_link_loop(Path(parent, n)))]
        yield from (Path(parent, name) for name in names if not is_hidden(name))


def images_under(folder: Path) -> list[Path]:
    """Returns the sorted paths of the images at any depth of a folder."""
    return sorted(filter(is_image, files_under(folder)))


@dataclass(frozen=True)
class ImageFiles:
    """Holds images that stay on disk until a batch needs them."""

    paths: NDArray[np.object_]
    digests: NDArray[np.object_]
    size: int
    surveys: NDArray[np.object_] | None = None
    ranges: Ranges | None = UNTRAINED
    """How to read them; see `decoding.to_rgb`."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> "ImageFiles":
        surveys = None if self.surveys is None else self.surveys[rows]
        return ImageFiles(self.paths[rows], self.digests[rows], self.size, surveys, self.ranges)

    @property
    def pixel_digests(self) -> NDArray[np.object_]:
        """Digests that are equal for the same pixels, whatever the format or metadata."""
        if self.surveys is None:
            return self.digests
        return np.array([info.pixel_digest for info in self.surveys], object)

    @property
    def cache_keys(self) -> list[str]:
        """Each file's digest, with its profile and range where those affect its pixels."""
        if self.surveys is None or self.ranges is None:
            return list(self.digests)
        return [
            digest
            + "-srgb" * info.has_profile
            + (f"-{self.ranges.of(info.levels.is_float)}" if info.levels else "")
            for digest, info in zip(self.digests, self.surveys, strict=True)
        ]

    def deep_levels(self) -> dict[int, Levels]:
        """Returns the levels of the images of more than 8 bits, by row."""
        surveys = () if self.surveys is None else self.surveys
        return {row: info.levels for row, info in enumerate(surveys) if info and info.levels}

    def read_with(self, ranges: Ranges | None) -> "ImageFiles":
        """Returns these files with the training `ranges`, if those keep their contrast."""
        if ranges and (deep := self.deep_levels()):
            first, others = self.paths[min(deep)], len(deep) - 1
            source = f"{first} and {others:,} more pictures" if others else first
            ranges = ranges.for_pictures(list(deep.values()), source)
        return replace(self, ranges=ranges)

    def pixels(self, height: int | None = None, width: int | None = None) -> NDArray[np.uint8]:
        """Reads each whole picture, stretched to the size, as [rows, height, width, 3]."""
        shape = height or self.size, width or self.size

        def read(path: str) -> NDArray[np.uint8]:
            return decoding.resized(decoding.open_image(path, max(shape), self.ranges), *shape)

        with ThreadPoolExecutor(usable_cores()) as pool:
            return np.stack(list(pool.map(read, self.paths)))


def fit_ranges(parts: Iterable[ImageFiles]) -> Ranges | None:
    """Fits the values that are black and white on these images."""
    parts = list(parts)
    if parts[0].ranges is None:
        return None
    return Ranges.fit([levels for part in parts for levels in part.deep_levels().values()])


def check_images(
    paths: Sequence[Path], size: int, as_released: bool = False
) -> tuple[ImageFiles, dict[int, str]]:
    """Checks image files. Returns them all, and the error of each unreadable one by position.

    Only a full decode finds a truncated file, so its result is cached by the file's content.
    """
    digests, infos = np.empty(len(paths), object), np.empty(len(paths), object)
    store, problems = Store(f"surveys-{READER_VERSION}"), {}

    def check(row: int) -> tuple[str, bytes] | None:
        """Fills in a row. Returns a cache entry if the file is new."""
        try:
            with decoding.open_image_bytes(paths[row]) as file:
                digests[row] = digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                if not (stored := store.get(digest)):
                    infos[row] = decoding.inspect_image(file)
                    return digest, json.dumps(astuple(infos[row])).encode()
            pixel_digest, pages, has_profile, levels = json.loads(stored)
            infos[row] = ImageInfo(pixel_digest, pages, has_profile, levels and Levels(*levels))
        except InputError as error:
            problems[row] = str(error)
        return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(paths), _CHECKED_AT_ONCE):
            store.put(filter(None, pool.map(check, range(len(paths))[start:][:_CHECKED_AT_ONCE])))
    for row, info in enumerate(infos):
        if info and info.pages > 1 and not as_released:
            problems[row] = f"{paths[row]}: {decoding.pages_problem(info.pages)}"
    names = np.array([str(path) for path in paths], object)
    files = ImageFiles(names, digests, size, infos, None if as_released else UNTRAINED)
    return replace(files, ranges=fit_ranges([files])), dict(sorted(problems.items()))
