"""The rows that a solver fits, as NumPy arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Labels = NDArray[Any]
"""Integers for classes, and floats for regression."""


def is_regression(y: Labels) -> bool:
    return y.dtype.kind == "f"


def renumber(groups: NDArray[Any]) -> NDArray[np.intp]:
    """Numbers the groups that occur 0, 1, …, in their order."""
    return np.unique(groups, return_inverse=True)[1]


def outlier_bounds(values: Floats, reach: float = 1) -> tuple[float, float]:
    """Returns the range of the middle 98% of values, widened on each side by `reach` times itself.

    For normal values and a reach of 1, that is 7 standard deviations from the mean.
    """
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    margin = reach * (high - low)
    return (low - margin, high + margin) if margin else (values.min(), values.max())


class TrainingSet(NamedTuple):
    """Holds labelled examples of several domains, with their views."""

    x: Floats
    """[rows, features]"""
    y: Labels
    domain: NDArray[np.integer]
    """Each row's domain, numbered from 0 with no gaps."""
    views: tuple[tuple[NDArray[np.integer], Floats], ...] = ()
    """For each kind of view: which rows have it, and their [those rows, features]."""
    offsets: Floats | None = None
    """[rows, classes]: fixed terms that are added to the logits in fitting."""

    def select(self, rows: NDArray[Any]) -> "TrainingSet":
        """Returns the rows that a mask or indices pick, with their domains renumbered."""
        y, position = self.y[rows], np.full(len(self.y), -1)
        position[rows] = np.arange(len(y))
        moved = ((position[viewed], x) for viewed, x in self.views)
        views = tuple((viewed[viewed >= 0], x[viewed >= 0]) for viewed, x in moved)
        offsets = None if self.offsets is None else self.offsets[rows]
        return TrainingSet(self.x[rows], y, renumber(self.domain[rows]), views, offsets)

    def map_features(self, function: Callable[[Floats], Floats]) -> "TrainingSet":
        """Applies a function to the features of the rows and of their views."""
        views = tuple((viewed, function(x)) for viewed, x in self.views)
        return self._replace(x=function(self.x), views=views)
