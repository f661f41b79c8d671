"""Scales images held in arrays: as bytes, from 0 to 1, or in an instrument's own units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError
from idag_data.images.bit_depth import BYTES, FRACTIONS, Levels, Range, Ranges, usual_range

_OFFSET_SHARE = 0.75  # If the minimum is above this share of the maximum, it is subtracted.
_MIN_BYTE_MAXIMUM = 64  # Values whose maximum is from here to 255 are taken as bytes.


def fit_scale(parts: Sequence[NDArray[Any]], as_released: bool) -> tuple[float, Ranges | None]:
    """Returns the training arrays' divisor and ranges. Negative values give empty ranges."""
    low, high = min(float(p.min()) for p in parts), max(float(p.max()) for p in parts)
    is_bytes = parts[0].dtype == np.uint8
    if as_released:
        return 255.0 if is_bytes else max(high, -low, 1), None
    if low < 0:
        return max(high, -low, 1), Ranges()
    if not is_bytes and high > 1 and _OFFSET_SHARE * high < low < high:
        ends = low, high
    else:
        ends = BYTES if is_bytes or _MIN_BYTE_MAXIMUM < high <= 255 else (0.0, max(high, 1.0))
    return ends[1] - ends[0], Ranges(ends, ends)


def _scale_mismatch(low: float, high: float, trained: Range) -> InputError:
    return InputError(
        f"These arrays run from {low:g} to {high:g}, while the training arrays run from "
        f"{trained[0]:g} to {trained[1]:g}. Bring them to the same scale."
    )


def _rescale(array: NDArray[Any], black: float, white: float) -> NDArray[np.float32]:
    return ((array - black if black else array) / (white - black)).astype(np.float32)


def like_training_arrays(array: NDArray[Any], trained: Range) -> NDArray[Any]:
    """Scales arrays as the training arrays were. Bytes and 0-to-1 values are interchangeable."""
    if array.dtype == np.uint8 and trained in (BYTES, FRACTIONS):
        return array
    low, high = (float(array.min()), float(array.max())) if array.size else trained
    source = BYTES if array.dtype == np.uint8 else usual_range(low, high, array.dtype.kind in "bf")
    if source == BYTES and trained[1] <= 1.5:
        return _rescale(array, 0, 255 * trained[1])
    if source == FRACTIONS and trained == BYTES:
        return array.astype(np.float32)
    is_standardised = trained == BYTES and low < -0.25 and high < 16
    is_rescaled = source == FRACTIONS and trained[1] > 16 and 0 < high < trained[1] / 16
    if is_standardised or is_rescaled or (array.dtype == np.uint8 and trained[1] > 255):
        raise _scale_mismatch(low, high, trained)
    return _rescale(array, *trained)


def like_training_files(array: NDArray[Any], trained: Ranges) -> NDArray[Any]:
    """Scales arrays as the training image files were, to bytes or to values from 0 to 1."""
    if array.dtype == np.uint8 or not array.size:
        return array
    low, high, is_float = float(array.min()), float(array.max()), array.dtype.kind in "bf"
    if usual_range(low, high, is_float) == FRACTIONS and trained.floats is None:
        return array.astype(np.float32)
    levels = Levels(is_float, low, low, high, high)
    ends = trained.for_pictures([levels], "these arrays").of(is_float)
    assert ends
    return _rescale(array, *ends).clip(0, 1)
