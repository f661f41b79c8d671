"""Finds, checks and decodes image files, as an image viewer would show them."""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from idag_data.cache import Store
from idag_data.cores import usable_cores
from idag_data.errors import InputError
from idag_data.images.bit_depth import Levels, Ranges, as_bytes, deep_values
from idag_data.images.colour_profiles import in_srgb, srgb_transform
from idag_data.images.image_bytes import open_bytes
from idag_data.images.jpeg import plain_jpeg

MAX_PIXELS = 80_000_000
READER_VERSION = 1
"""Part of every cache key. Raise it whenever an ordinary file would give other pixels."""

# HEIC is listed so that such a file is named as unreadable, and not silently ignored.
SUFFIXES = tuple(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_CHECKED_AT_ONCE = 256
_INSPECTED_SIZE = 128
_SUBFILE_TYPE_TAG, _THUMBNAIL_OR_MASK = 254, 0b101
_UNTRAINED = Ranges()

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower.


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


def _released_8_bit(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) / 257).clip(0, 255).round().astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray((np.asarray(image) * 255).clip(0, 255).round().astype(np.uint8))
    return image


def _to_8_bit(image: Image.Image, ranges: Ranges, checked: bool) -> Image.Image:
    if (values := deep_values(image)) is None:
        return ImageOps.exif_transpose(image)
    is_float = image.mode == "F"
    if checked:
        ranges = ranges.for_pictures([Levels.of(values, is_float)], "the picture")
    value_range = ranges.of(is_float) or Ranges.fit([Levels.of(values, is_float)]).of(is_float)
    assert value_range
    converted = Image.fromarray(as_bytes(values, value_range))
    if image.mode == "RGBA":
        converted.putalpha(ImageOps.exif_transpose(image).getchannel("A"))
    converted.info["icc_profile"] = image.info.get("icc_profile")
    return converted


def to_rgb(
    image: Image.Image, ranges: Ranges | None = _UNTRAINED, checked: bool = False
) -> Image.Image:
    """Converts an image to upright 8-bit sRGB, with transparency on white.

    `ranges` give black and white for an image of more than 8 bits. If they have none for its type,
    its own values do. With None it is read as before run format 4: over its type's whole range,
    without its profile. If `checked`, an image that would lose its contrast is an error.
    """
    image = in_srgb(_to_8_bit(image, ranges, checked)) if ranges else _released_8_bit(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _image_bytes(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens an image's bytes, and names the file in any error that decoding them raises."""
    try:
        with open_bytes(path) as file:
            yield file
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each decoder fails in its own way.
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _open_lazily(file: BinaryIO, size: int) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS:,} pixels")
    image.draft(None, (2 * size, 2 * size))
    return image


def open_image(
    path: str | os.PathLike[str], size: int, ranges: Ranges | None = _UNTRAINED
) -> Image.Image:
    """Decodes a whole image file. A JPEG far larger than `size` is decoded at a lower scale."""
    with _image_bytes(path) as file:
        # From 4 × size on, `draft` halves the scale.
        return plain_jpeg(file, 4 * size, MAX_PIXELS) or to_rgb(_open_lazily(file, size), ranges)


def pixel_view(image: Image.Image) -> NDArray[np.uint8]:
    """Returns an RGB image's pixels without a copy, which Pillow would make under the GIL."""
    if Image.core.get_alignment() == 1:  # Otherwise its rows are padded.
        with contextlib.suppress(ValueError):  # A large image is held in several blocks.
            padded = pa.array(image).values.to_numpy()
            return padded.reshape(image.height, image.width, 4)[..., :3]
    return np.asarray(image)


def _resized(image: Image.Image, height: int, width: int) -> NDArray[np.uint8]:
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """Holds what a full decode of a file showed. It is cached by the file's digest."""

    pixel_digest: str
    pages: int
    has_profile: bool
    """Whether it has a colour profile other than sRGB."""
    levels: Levels | None
    """Only for a picture of more than 8 bits."""


def _count_pages(image: Any) -> int:
    """Counts a TIFF's pages, without the thumbnails, pyramid levels and masks of the first."""
    if image.format != "TIFF" or not image.is_animated:
        return 1
    (width, height), count = image.size, 0
    page: Any
    for page in ImageSequence.Iterator(image):
        is_reduced = page.width < width and abs(page.height - height * page.width / width) <= 1
        count += not (is_reduced or page.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_OR_MASK)
    return max(count, 1)


def _inspect(file: BinaryIO) -> ImageInfo:
    image = _open_lazily(file, _INSPECTED_SIZE)
    values, has_profile = deep_values(image), srgb_transform(image) is not None
    levels = None if values is None else Levels.of(values, image.mode == "F")
    pixels = np.asarray(to_rgb(image)) if values is None else values
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
    return ImageInfo(digest[:32], _count_pages(image), has_profile, levels)


@dataclass(frozen=True)
class ImageFiles:
    """Holds images that stay on disk until a batch needs them."""

    paths: NDArray[np.object_]
    digests: NDArray[np.object_]
    size: int
    surveys: NDArray[np.object_] | None = None
    ranges: Ranges | None = _UNTRAINED
    """How to read them; see `to_rgb`."""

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
            return _resized(open_image(path, max(shape), self.ranges), *shape)

        with ThreadPoolExecutor(usable_cores()) as pool:
            return np.stack(list(pool.map(read, self.paths)))


def fit_ranges(parts: Iterable[ImageFiles]) -> Ranges | None:
    """Fits the values that are black and white on these images."""
    parts = list(parts)
    if parts[0].ranges is None:
        return None
    return Ranges.fit([levels for part in parts for levels in part.deep_levels().values()])


def _pages_problem(pages: int) -> str:
    return (
        f"has {pages:,} pages, which could be slices, channels or separate pictures. Save each "
        "picture as a file of one page"
    )


def read_pictures(
    pictures: Sequence[Any], height: int, width: int, ranges: Ranges | None
) -> NDArray[np.uint8]:
    """Reads paths and Pillow images as [rows, height, width, 3], without using the cache."""

    def read(picture: Any) -> Image.Image:
        if isinstance(picture, Image.Image):
            return to_rgb(picture, ranges, checked=True)
        with _image_bytes(picture) as file:
            if ranges and (pages := _count_pages(_open_lazily(file, 1))) > 1:
                raise ValueError(_pages_problem(pages))
            return to_rgb(_open_lazily(file, max(height, width)), ranges, checked=True)

    return np.stack([_resized(read(picture), height, width) for picture in pictures])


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
            with _image_bytes(paths[row]) as file:
                digests[row] = digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                if not (stored := store.get(digest)):
                    infos[row] = _inspect(file)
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
            problems[row] = f"{paths[row]}: {_pages_problem(info.pages)}"
    names = np.array([str(path) for path in paths], object)
    files = ImageFiles(names, digests, size, infos, None if as_released else _UNTRAINED)
    return replace(files, ranges=fit_ranges([files])), dict(sorted(problems.items()))
