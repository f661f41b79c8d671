"""Finds the columns from which the label can be read off."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_MOST_ROWS = 5000
_LEAST_CHANGES = 12
_CLASSES_LEFT = 0.05  # Of the changes of class between neighbouring rows that chance gives.
_VARIANCE_LEFT = 0.005


def giveaway_notices(columns: pd.DataFrame, y: NDArray[Any]) -> Iterator[str]:
    """Names each column that alone nearly determines the label. A float `y` is a target.

    Sorted by such a column, neighbouring rows have the same class, or nearly the same target.
    """
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    _, label, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    changes = (
        len(rows) - counts @ counts / max(len(rows), 1) - (len(counts) - 1) * (y.dtype.kind != "f")
    )
    if changes < _LEAST_CHANGES:
        return
    ranks = (np.cumsum(counts) - counts / 2)[label]
    for name, column in columns.iloc[rows].items():
        values = column.to_numpy() if column.dtype.kind in "fM" else pd.factorize(column)[0]
        steps = np.diff(ranks[np.argsort(values, kind="stable")])
        if y.dtype.kind == "f":
            gives_away = np.mean(steps**2) < _VARIANCE_LEFT * 2 * ranks.var()
        else:
            gives_away = np.count_nonzero(steps) - (len(counts) - 1) < _CLASSES_LEFT * changes
        if gives_away:
            yield (
                f"Column {name!r} gives the label away: it alone predicts it almost perfectly. If "
                f"it is not known when a prediction is needed, pass --ignore '{name}'."
            )
