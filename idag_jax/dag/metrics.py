"""How close a learned graph is to a known one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Comparison(NamedTuple):
    """Holds the scores that `compare` returns."""

    hamming_distance: int
    """Edges to add, delete or reverse."""
    precision: float
    recall: float


def compare(learned: ArrayLike, true: ArrayLike) -> Comparison:
    """Scores a learned graph against the true one.

    Args:
        learned: [n, n]. Its non-zero entries are the edges.
        true: [n, n], likewise.

    Returns:
        A named tuple. `hamming_distance` counts the edges to add, delete or reverse. `precision`
        and `recall` count an edge only in its right direction, and are 1 if there are no edges.

    Example:
        >>> idag_jax.dag.compare([[0, 1], [0, 0]], [[0, 0], [1, 0]])
        Comparison(hamming_distance=1, precision=0.0, recall=0.0)
    """
    learned_edges, true_edges = np.asarray(learned) != 0, np.asarray(true) != 0
    if (
        learned_edges.shape != true_edges.shape
        or learned_edges.shape != learned_edges.shape[:1] * 2
    ):
        raise ValueError(
            f"Expected square matrices of one size, not {learned_edges.shape}, {true_edges.shape}."
        )
    wrong, right = learned_edges != true_edges, int(np.sum(learned_edges & true_edges))
    return Comparison(
        int(np.triu(wrong | wrong.T).sum()),
        right / int(learned_edges.sum()) if learned_edges.any() else 1.0,
        right / int(true_edges.sum()) if true_edges.any() else 1.0,
    )
