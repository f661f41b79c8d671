"""The basis in which the linear models and the networks read a table: ramps of its features.

A ramp follows one feature between two bounds and is flat outside them, so no outlier reaches a
model. Each feature has a wide ramp, which is the feature itself for all but far-out values, and
narrow ones between its quantiles, which are the piecewise-linear embedding of Gorishniy and others.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from idag_jax.solvers.linear.solver import Floats

_NARROW_RAMPS = 256  # In all, unless that leaves a feature fewer than `_PIECES[0]`.
_PIECES = (4, 32)
_MOST_WITH_PIECES = 512  # With more numbers than this, none gets narrow ramps.
_ROWS_TO_A_PIECE = 40
_MOST_ROWS = 50_000  # Enough for quantiles.
_LEVELS_OF_AN_INDICATOR = 3  # No, yes and blank.


class Ramps(NamedTuple):
    """Holds `(clip(x[:, feature], low, high) − centre) · gain`. The wide ramps come first."""

    feature: Any
    low: Any
    high: Any
    centre: Any
    gain: Any

    def __call__(self, x: Any) -> Any:
        return (x[:, self.feature].clip(self.low, self.high) - self.centre) * self.gain


def fences(values: Floats, reach: float = 1) -> tuple[float, float]:
    """Gives bounds `reach` times the middle 98%'s width beyond it: for a normal, 7 deviations."""
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    gap = reach * (high - low)
    return (low - gap, high + gap) if gap else (values.min(), values.max())


def _knots(levels: Floats, counts: Any, pieces: int) -> Floats:
    """Gives quantiles in which no one value, such as a common zero, takes over a piece's share."""
    shares = np.cumsum(np.minimum(counts, counts.sum() / pieces))
    wanted = np.linspace(shares[0], shares[-1], pieces + 1)
    return np.unique(levels[np.searchsorted(shares, wanted).clip(max=len(levels) - 1)])


def fit_ramps(x: Floats) -> Ramps:
    """Wide ramps get a spread near 1, and narrow ones a rise of 1. A constant's gain is 0."""
    x = x[:: -(-len(x) // _MOST_ROWS)]
    counted = [np.unique(values, return_counts=True) for values in x.T]
    numbers = sum(len(levels) > _LEVELS_OF_AN_INDICATOR for levels, _ in counted)
    pieces = min(_NARROW_RAMPS // max(numbers, 1), len(x) // _ROWS_TO_A_PIECE)
    wide, narrow = [], []
    for feature, (values, (levels, counts)) in enumerate(zip(x.T, counted, strict=True)):
        low, high = fences(values)
        clipped = values.clip(low, high).astype(float)
        spread = clipped.std() if len(levels) > 1 else 0.0
        if len(levels) <= _LEVELS_OF_AN_INDICATOR:  # A rare category must not get a huge scale.
            low, high, spread = clipped.min(), clipped.max(), np.sqrt(spread * np.ptp(clipped) / 2)
        elif numbers <= _MOST_WITH_PIECES:
            knots = _knots(levels, counts, int(np.clip(pieces, *_PIECES))).clip(low, high)
            for a, b in itertools.pairwise(knots):
                if b - a > 1e-30:
                    narrow.append((feature, a, b, clipped.clip(a, b).mean(), 1 / (b - a)))
        wide.append((feature, low, high, clipped.mean(), 1 / spread if spread > 1e-30 else 0))
    feature, *others = np.transpose(wide + narrow)
    return Ramps(feature.astype(np.int32), *(each.astype(np.float32) for each in others))
