"""Cross-validation by domain: which rows are left out together, and how much each counts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_jax.solvers.training_set import Labels, is_regression, renumber

_ROWS_FOR_HALF_WEIGHT = 30
_MIN_SHARE_ELSEWHERE = 0.1


def assign_folds(
    domain: NDArray[Any],
    y: Labels,
    count: int,
    copies: NDArray[np.intp] | None = None,
    by_size: bool = True,
) -> NDArray[np.intp]:
    """Assigns whole domains to at most `count` folds in turn, and returns each row's fold.

    A single domain is split evenly by label. Either way, assigning all but one fold to one fold
    fewer gives the same groups, so nested cross-validation meets the same sets of rows again.

    Args:
        domain: Each row's domain.
        y: Each row's label.
        count: The most folds.
        copies: Within a single domain, rows with the same number here stay together.
        by_size: Whether domains take their turns largest first, or in their order.
    """
    _, number, sizes = np.unique(domain, return_inverse=True, return_counts=True)
    if len(sizes) > 1:
        rank = np.argsort(np.argsort(-sizes, kind="stable"))
        return (rank[number] if by_size else number) % count
    if copies is not None:
        _, first, group = np.unique(copies, return_index=True, return_inverse=True)
        return assign_folds(domain[first], y[first], count)[group]
    return np.argsort(np.argsort(y, kind="stable")) % count


def spread_confined_classes(fold: NDArray[np.intp], y: Labels) -> NDArray[np.intp]:
    """Spreads over all folds the rows of any class that lies almost wholly in one.

    A model that has never seen a class says nothing of the final model, which has.
    """
    fold, sizes = fold.copy(), np.bincount(fold)
    for label in () if is_regression(y) else np.unique(y):
        rows = np.flatnonzero(y == label)
        counts = np.bincount(fold[rows], minlength=len(sizes))
        home = counts.argmax()
        expected = counts[home] * min(1, (len(y) - sizes[home]) / sizes[home])
        if len(rows) - counts[home] < _MIN_SHARE_ELSEWHERE * expected:
            fold[rows] = (home + np.arange(len(rows))) % len(sizes)
    return renumber(fold)


def held_out_masks(fold: NDArray[np.intp]) -> list[NDArray[np.bool_]]:
    """Returns a mask of each fold's rows, or no mask if there is only one fold."""
    return [fold == number for number in range(fold.max() + 1) if fold.any()]


def in_largest_domains(domain: NDArray[Any], count: int = 200) -> NDArray[np.bool_]:
    """Marks the rows of the largest domains, for a test that keeps a matrix for each domain."""
    return np.isin(domain, np.argsort(-np.bincount(domain), kind="stable")[:count])


def domain_weights(domain: NDArray[Any]) -> NDArray[np.float64]:
    """Returns row weights that sum to 1. Domains count equally, but a tiny one counts less."""
    weights = 1 / (np.bincount(domain)[domain] + _ROWS_FOR_HALF_WEIGHT)
    return weights / weights.sum()


def domains_have_both_classes(y: Labels, domain: NDArray[Any]) -> bool:
    """Tests whether most domains hold both of two classes. If each is one patient, they may not."""
    rates = np.bincount(domain, y)[domain] / np.bincount(domain)[domain]
    return bool(domain_weights(domain) @ (rates % 1 > 0) >= 0.5)
