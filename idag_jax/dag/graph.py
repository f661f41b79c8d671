"""Exact, discrete questions about a learned graph. These run on the host, outside `jit`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse.csgraph import connected_components


def _on_a_cycle(edges: NDArray[np.bool_]) -> NDArray[np.bool_]:
    _, component = connected_components(edges, connection="strong")
    return edges & (component[:, None] == component)


def is_acyclic(A: ArrayLike) -> bool:
    """Whether the non-zero entries form a DAG. Unlike h, it misses no cycle, however weak."""
    return not _on_a_cycle(np.asarray(A) != 0).any()


def prune(A: ArrayLike, threshold: float = 0.0) -> NDArray[np.floating]:
    """A copy that is acyclic at any threshold.

    Edges no stronger than `threshold` go. The others are admitted from the strongest down, and
    one that would close a cycle is left out.
    """
    weights = np.asarray(A) * 1.0
    kept = np.abs(weights) > threshold
    effects, causes = np.nonzero(_on_a_cycle(kept))
    reaches = np.eye(len(weights), dtype=bool)
    for edge in np.argsort(-np.abs(weights[effects, causes]), kind="stable"):
        cause, effect = causes[edge], effects[edge]
        if reaches[effect, cause]:
            kept[effect, cause] = False
        elif not reaches[cause, effect]:
            reaches[reaches[:, cause] & ~reaches[:, effect]] |= reaches[effect]
    return np.where(kept, weights, 0)
