"""Decodes one image as an image viewer would show it: upright, in 8-bit sRGB."""

import contextlib
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from idag_data.errors import InputError
from idag_data.images.bit_depth import Levels, Ranges, as_bytes, deep_values
from idag_data.images.colour_profiles import in_srgb, srgb_transform
from idag_data.images.jpeg import plain_jpeg

_RANGE = re.compile(r"(.+\.tfrecord[^/]*)#bytes=(\d+)-(\d+)", re.DOTALL)

MAX_PIXELS = 80_000_000
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_INSPECTED_SIZE = 128
_SUBFILE_TYPE_TAG = 254
_THUMBNAIL_OR_MASK = 0b101
UNTRAINED = Ranges()
"""The ranges before any are fitted, under which each deep image is scaled by its own values."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower.


def byte_range(shard: str | os.PathLike[str], start: int, stop: int) -> str:
    """Names an image inside a TFRecord file. The name serves wherever an image's path does."""
    return f"{shard}#bytes={start}-{stop}"


def _open_bytes(path: str | os.PathLike[str]) -> BinaryIO:
    """Opens an image file, or the image that a `byte_range` names."""
    if not (match := _RANGE.fullmatch(os.fspath(path))):
        return open(path, "rb")  # noqa: PTH123  # Building a Path would hold the GIL for longer.
    with open(match[1], "rb") as shard:  # noqa: PTH123
        shard.seek(start := int(match[2]))
        return io.BytesIO(shard.read(int(match[3]) - start))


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
    image: Image.Image, ranges: Ranges | None = UNTRAINED, checked: bool = False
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
def open_image_bytes(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens an image's bytes, and names the file in any error that decoding them raises."""
    try:
        with _open_bytes(path) as file:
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
    path: str | os.PathLike[str], size: int, ranges: Ranges | None = UNTRAINED
) -> Image.Image:
    """Decodes a whole image file. A JPEG far larger than `size` is decoded at a lower scale."""
    with open_image_bytes(path) as file:
        # From 4 × size on, `draft` halves the scale.
        return plain_jpeg(file, 4 * size, MAX_PIXELS) or to_rgb(_open_lazily(file, size), ranges)


def pixel_view(image: Image.Image) -> NDArray[np.uint8]:
    """Returns an RGB image's pixels without a copy, which Pillow would make under the GIL."""
    if Image.core.get_alignment() == 1:  # Otherwise its rows are padded.
        with contextlib.suppress(ValueError):  # A large image is held in several blocks.
            padded = pa.array(image).values.to_numpy()
            return padded.reshape(image.height, image.width, 4)[..., :3]
    return np.asarray(image)


def resized(image: Image.Image, height: int, width: int) -> NDArray[np.uint8]:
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


def inspect_image(file: BinaryIO) -> ImageInfo:
    """Decodes a file in full, which also checks it."""
    image = _open_lazily(file, _INSPECTED_SIZE)
    values, has_profile = deep_values(image), srgb_transform(image) is not None
    levels = None if values is None else Levels.of(values, image.mode == "F")
    pixels = np.asarray(to_rgb(image)) if values is None else values
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
    return ImageInfo(digest[:32], _count_pages(image), has_profile, levels)


def pages_problem(pages: int) -> str:
    """Returns the end of the error message for a file with several pages."""
    return (
        f"has {pages:,} pages, which could be slices, channels or separate pictures. Save each "
        "picture as a file of one page"
    )


def read_images(
    pictures: Sequence[Any], height: int, width: int, ranges: Ranges | None
) -> NDArray[np.uint8]:
    """Reads paths and Pillow images as [rows, height, width, 3], without using the cache."""

    def read(picture: Any) -> Image.Image:
        if isinstance(picture, Image.Image):
            return to_rgb(picture, ranges, checked=True)
        with open_image_bytes(picture) as file:
            if ranges and (pages := _count_pages(_open_lazily(file, 1))) > 1:
                raise ValueError(pages_problem(pages))
            return to_rgb(_open_lazily(file, max(height, width)), ranges, checked=True)

    return np.stack([resized(read(picture), height, width) for picture in pictures])
