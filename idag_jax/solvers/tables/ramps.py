"""The basis in which the linear models and the networks read a table: ramps of its features.

A ramp follows one feature between two bounds and is flat outside them, so no outlier reaches a
model. Each feature has a wide ramp, which is the feature itself for all but outliers, and
narrow ones between its quantiles, which are the piecewise-linear embedding of Gorishniy and others.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from idag_jax.solvers.training_set import Floats, outlier_bounds

_NARROW_RAMPS = 256  # In all, unless that leaves a feature fewer than `_PIECES[0]`.
_PIECES = (4, 32)
_MAX_NUMERIC_FEATURES = 512  # With more than this, none gets narrow ramps.
_ROWS_PER_PIECE = 40
_MAX_ROWS = 50_000  # Enough for quantiles.
_INDICATOR_LEVELS = 3  # No, yes and blank.


class Ramps(NamedTuple):
    """Holds `(clip(x[:, feature], low, high) − centre) · gain`. The wide ramps come first."""

    feature: Any
    low: Any
    high: Any
    centre: Any
    gain: Any

    def __call__(self, x: Any) -> Any:
        return (x[:, self.feature].clip(self.low, self.high) - self.centre) * self.gain


def _knots(levels: Floats, counts: Any, pieces: int) -> Floats:
    """Returns quantiles in which no value, such as a common zero, weighs more than one piece."""
    shares = np.cumsum(np.minimum(counts, counts.sum() / pieces))
    wanted = np.linspace(shares[0], shares[-1], pieces + 1)
    return np.unique(levels[np.searchsorted(shares, wanted).clip(max=len(levels) - 1)])


def fit_ramps(x: Floats) -> Ramps:
    """Chooses the ramps for [rows, features].

    Wide ramps get a standard deviation near 1, and narrow ones a rise of 1. A constant's gain is 0.
    """
    x = x[:: -(-len(x) // _MAX_ROWS)]
    counted = [np.unique(values, return_counts=True) for values in x.T]
    numeric = sum(len(levels) > _INDICATOR_LEVELS for levels, _ in counted)
    pieces = min(_NARROW_RAMPS // max(numeric, 1), len(x) // _ROWS_PER_PIECE)
    wide, narrow = [], []
    for feature, (values, (levels, counts)) in enumerate(zip(x.T, counted, strict=True)):
        low, high = outlier_bounds(values)
        clipped = values.clip(low, high).astype(float)
        spread = clipped.std() if len(levels) > 1 else 0.0
        if len(levels) <= _INDICATOR_LEVELS:  # A rare category must not get a huge scale.
            low, high, spread = clipped.min(), clipped.max(), np.sqrt(spread * np.ptp(clipped) / 2)
        elif numeric <= _MAX_NUMERIC_FEATURES:
            knots = _knots(levels, counts, int(np.clip(pieces, *_PIECES))).clip(low, high)
            for a, b in itertools.pairwise(knots):
                if b - a > 1e-30:
                    narrow.append((feature, a, b, clipped.clip(a, b).mean(), 1 / (b - a)))
        wide.append((feature, low, high, clipped.mean(), 1 / spread if spread > 1e-30 else 0))
    feature, *others = np.transpose(wide + narrow)
    return Ramps(feature.astype(np.int32), *(field.astype(np.float32) for field in others))
