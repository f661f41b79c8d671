"""Exact, discrete questions about a learned graph. These run on the host, outside `jit`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _on_a_cycle(edges: NDArray[np.bool_]) -> NDArray[np.bool_]:
    from scipy.sparse.csgraph import connected_components  # Slow to import.

    _, component = connected_components(edges, connection="strong")
    return edges & (component[:, None] == component)


def is_acyclic(A: ArrayLike) -> bool:
    """Tests whether a graph has no cycle. Unlike `acyclicity`, it misses none, however weak.

    Args:
        A: [n, n]. Its non-zero entries are the edges.

    Returns:
        True for a DAG.

    Example:
        >>> idag_jax.dag.is_acyclic([[0, 1e-30], [1, 0]])
        False
    """
    return not _on_a_cycle(np.asarray(A) != 0).any()


def prune(A: ArrayLike, threshold: float = 0.0) -> NDArray[np.floating]:
    """Turns a weighted graph into a DAG, by dropping weak edges and breaking cycles.

    Edges are admitted from the strongest down, and one that would close a cycle is left out.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i.
        threshold: Edges whose absolute weight is no larger than this are dropped first.

    Returns:
        A NumPy copy of `A` with the dropped edges set to zero.

    Example:
        >>> idag_jax.dag.prune([[0.0, 0.5], [2.0, 0.0]]).tolist()
        [[0.0, 0.0], [2.0, 0.0]]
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
