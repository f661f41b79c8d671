"""Images of more than 8 bits, whose files do not say which values are black and white."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from idag_data.errors import InputError

Range = tuple[float, float]
"""The values that are black and white."""

FRACTIONS: Range = (0.0, 1.0)
BYTES: Range = (0.0, 255.0)
WORDS: Range = (0.0, 65535.0)

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_NO_DATA_TAG = 42113
_LARGEST_VALUE = 1e30  # Beyond it, a float marks a pixel as having no data.
_OUTLYING_PIXELS, _MIN_OUTLYING_PIXELS = 0.002, 4
_OUTLYING_FILES = 0.02
_MIN_GREY_LEVELS = 4
_FILES_TO_JUDGE_CONTRAST = 8


def _low_bytes(image: Any) -> NDArray[np.uint8] | None:
    """Returns the low bytes of a 16-bit colour file, or None for any other file.

    Pillow keeps only the high bytes, so this decodes the file again in the other byte order.
    """
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return None
    stored = tiles[0].args if image.format == "PNG" else tiles[0].args[0]
    if not stored.startswith(("RGB;16", "RGBA;16", "RGBX;16", "LA;16")):
        return None
    is_grey = stored.startswith("LA")
    swapped = "RGBA" if is_grey else stored[:-1] + _OTHER_BYTE_ORDER[stored[-1]]
    again: Any = Image.open(image.fp, formats=[image.format])
    again.tile = [
        tile._replace(args=swapped if image.format == "PNG" else (swapped, *tile.args[1:]))
        for tile in again.tile
    ]
    pixels = np.asarray(ImageOps.exif_transpose(again))
    return pixels[..., [1, 1, 1]] if is_grey else pixels[..., :3]


def deep_values(image: Image.Image) -> NDArray[Any] | None:
    """Returns an image's upright values, with NaN for no data, or None if it has only 8 bits."""
    if (low := _low_bytes(image)) is not None:
        return np.asarray(ImageOps.exif_transpose(image))[..., :3].astype(np.uint16) << 8 | low
    if not image.mode.startswith(("I", "F")):
        return None
    no_data = getattr(image, "tag_v2", {}).get(_NO_DATA_TAG)
    values = np.asarray(ImageOps.exif_transpose(image))
    blank = values == float(no_data) if no_data else np.zeros(values.shape, bool)
    if image.mode == "F":
        blank |= ~(np.abs(values) < _LARGEST_VALUE)
    return np.where(blank, np.nan, values) if blank.any() else values


def as_bytes(values: NDArray[Any], value_range: Range) -> NDArray[np.uint8]:
    """Maps a range linearly to 0 to 255. Values beyond it are clipped, and NaN is black."""
    black, white = value_range
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


class Levels(NamedTuple):
    """Holds the extremes of a picture's values, with and without its few outlying pixels."""

    is_float: bool
    least: float
    low: float
    high: float
    most: float

    @classmethod
    def of(cls, values: NDArray[Any], is_float: bool) -> "Levels":
        """Measures the values that are not NaN."""
        known = values[~np.isnan(values)]
        if not (count := known.size):
            return cls(is_float, 0, 0, 0, 0)
        outlying = min(max(int(_OUTLYING_PIXELS * count), _MIN_OUTLYING_PIXELS), count // 8)
        ranks = [0, outlying, count - 1 - outlying, count - 1]
        return cls(is_float, *map(float, np.partition(known, ranks)[ranks]))


def _by_type(levels: Sequence[Levels]) -> list[list[Levels]]:
    """Separates the levels of integer images from those of float images."""
    return [[image for image in levels if image.is_float == kind] for kind in (False, True)]


def _extent(levels: Sequence[Levels]) -> Range:
    """Returns the least and the greatest value, ignoring hot pixels and outlying files."""
    _, least, low, high, most = np.array(levels).T
    bottom = np.quantile(low, _OUTLYING_FILES, method="higher")
    top = np.quantile(high, 1 - _OUTLYING_FILES, method="lower")
    reach = top - bottom if top > bottom else np.inf
    return float(max(least.min(), bottom - reach)), float(min(most.max(), top + reach))


def _fitted_range(levels: Sequence[Levels]) -> Range | None:
    """Returns the range that the images span, or None if there are none.

    Images that fill much of a standard range get that one, and so look like their 8-bit versions.
    """
    if not levels:
        return None
    low, high = _extent(levels)
    for black, white in (FRACTIONS, BYTES, WORDS):
        if black <= low and high <= white and (high - low >= white / 4 or high == low):
            return black, white
    return low, high if high > low else low + 1


def usual_range(low: float, high: float, is_float: bool) -> Range | None:
    """Returns the standard range that the values evidently use, or None if that is unclear."""
    if is_float and low >= -0.25 and high <= 1.5:
        return FRACTIONS
    if low >= -8 and 16 < high <= 264:
        return BYTES
    if low >= 0 and high <= WORDS[1] and (high - low >= WORDS[1] / 8 or high == low):
        return WORDS
    return None


@dataclass(frozen=True)
class Ranges:
    """Holds the values that are black and white, as fitted on the training images."""

    integers: Range | None = None
    """For 16- and 32-bit integers. None if training had no such picture."""
    floats: Range | None = None

    @classmethod
    def fit(cls, levels: Sequence[Levels]) -> "Ranges":
        """Fits the ranges on the training images' levels."""
        return cls(*map(_fitted_range, _by_type(levels)))

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Ranges | None":
        if stored is None:
            return None
        return cls(**{kind: ends and tuple(ends) for kind, ends in stored.items()})

    def of(self, is_float: bool) -> Range | None:
        return self.floats if is_float else self.integers

    def for_pictures(self, levels: Sequence[Levels], source: object) -> "Ranges":
        """Returns the ranges with which to read new images.

        Raises an `InputError` if the images would lose their contrast under the training range.
        """
        groups = _by_type(levels)
        integers, floats = (self._range_for(group, source) if group else None for group in groups)
        return Ranges(integers or self.integers, floats or self.floats)

    def _range_for(self, levels: Sequence[Levels], source: object) -> Range:
        (low, high), is_float = _extent(levels), levels[0].is_float
        trained = self.of(is_float) or self.of(not is_float)
        standard = usual_range(low, high, is_float)
        if standard and trained in (None, FRACTIONS, BYTES, WORDS):
            is_dark = (
                trained and self.of(is_float) and standard != FRACTIONS and standard <= trained
            )
            return trained if trained and is_dark else standard
        if trained:
            greys = 255 * (min(high, trained[1]) - max(low, trained[0])) / (trained[1] - trained[0])
            minimum = _MIN_GREY_LEVELS if len(levels) >= _FILES_TO_JUDGE_CONTRAST else 0
            if greys > minimum or high == low:
                return trained
        training = f"run from {trained[0]:g} to {trained[1]:g}" if trained else "have 8 bits"
        raise InputError(
            f"The values of {source} run from {low:g} to {high:g}, while the training pictures "
            f"{training}, so they would lose their contrast. Bring all the pictures to one scale, "
            "or save them with 8 bits."
        )
