"""Which rows are left out together, and how much each counts when a left-out model is scored."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROWS_FOR_HALF_A_VOTE = 30
_LEAST_SHARE_ELSEWHERE = 0.1


def deal(
    domain: NDArray[Any], y: NDArray[Any], most: int, copies: NDArray[np.intp] | None = None
) -> NDArray[np.intp]:
    """Gives each row's fold: its domain, in `most` groups if there are more.

    A single domain is split evenly by label. Either way, dealing all but one fold into one fewer
    gives the same groups, so nested cross-validation meets the same sets of rows again.
    Within a single domain, rows with the same number in `copies` stay together.
    """
    _, own, sizes = np.unique(domain, return_inverse=True, return_counts=True)
    if copies is not None and len(sizes) == 1:
        _, first, group = np.unique(copies, return_index=True, return_inverse=True)
        return deal(domain[first], y[first], most)[group]
    order = np.argsort(-sizes if len(sizes) > 1 else y, kind="stable")
    turns = np.argsort(order) % most
    return turns[own] if len(sizes) > 1 else turns


def with_classes_shared(fold: NDArray[np.intp], y: NDArray[Any]) -> NDArray[np.intp]:
    """Deals out, over all folds, the rows of any class that lies almost wholly in one.

    A model that has never seen a class says nothing of the final model, which has.
    """
    fold, sizes = fold.copy(), np.bincount(fold)
    for rows in (np.flatnonzero(y == each) for each in np.unique(y) if y.dtype.kind != "f"):
        counts = np.bincount(fold[rows], minlength=len(sizes))
        home = counts.argmax()
        usual = counts[home] * min(1, (len(y) - sizes[home]) / sizes[home])
        if len(rows) - counts[home] < _LEAST_SHARE_ELSEWHERE * usual:
            fold[rows] = (home + np.arange(len(rows))) % len(sizes)
    return np.unique(fold, return_inverse=True)[1]


def in_largest_domains(domain: NDArray[Any], most: int = 200) -> NDArray[np.bool_]:
    """Marks the rows of the `most` largest domains, for a test that keeps a matrix for each."""
    return np.isin(domain, np.argsort(-np.bincount(domain), kind="stable")[:most])


def votes(domain: NDArray[Any]) -> NDArray[np.float64]:
    """Gives weights that sum to 1. Domains count equally, except that a tiny one counts less."""
    weights = 1 / (np.bincount(domain)[domain] + _ROWS_FOR_HALF_A_VOTE)
    return weights / weights.sum()


def have_both_classes(y: NDArray[Any], domain: NDArray[Any]) -> bool:
    """Tests that most domains hold both of two classes. If each is one patient, they may not."""
    rates = np.bincount(domain, y)[domain] / np.bincount(domain)[domain]
    return bool(votes(domain) @ (rates % 1 > 0) >= 0.5)
