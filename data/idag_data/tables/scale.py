"""Distinguishes a column's real variation from rounding error, whatever its offset and unit."""

import math
from typing import Any

import numpy as np

_ROUNDING = 2e-14  # Spreadsheets keep 15 digits, and a sum loses about one more.


def varies(values: Any) -> bool:
    """Tests whether numbers differ by more than rounding. It ignores NaN."""
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    if not len(values):
        return False
    size = np.abs(values).max()
    exact = size < 2**53 and not (values % 1).any()
    return bool(np.ptp(values) > 0 and (exact or values.std() > _ROUNDING * size))


def clip_outliers(values: Any) -> Any:
    """Clips extreme outliers, beside which float32 could not tell the other values apart."""
    for share in (0.05, 0.01, 0.001):
        low, high = np.quantile(values, [share, 1 - share], method="nearest")
        if varies([low, high]):
            return values.clip(low - 10 * (high - low), high + 10 * (high - low))
    return values


def digits_needed(size: float, spread: float, digits: int) -> int:
    """Counts the significant digits that show `digits` of the spread in a number of this size."""
    ratio = abs(size) / spread if spread and math.isfinite(size) else 1
    return min(digits + int(math.log10(max(ratio, 1))), 17)
