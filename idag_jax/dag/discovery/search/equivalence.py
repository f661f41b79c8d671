"""Which of a DAG's directions the data settle: those that every equivalent DAG shares."""

import numpy as np
from numpy.typing import NDArray

from idag_jax.dag.discovery.model.problem import Edges


def _forced(arrows: Edges, lines: Edges, apart: Edges, cause: int, effect: int) -> bool:
    """Tests by Meek's four rules whether the other direction makes a cycle or a new collider."""
    between = lines[cause] & arrows[effect]
    before = arrows[arrows[effect] & ~apart[cause]].any(axis=0)
    return bool(
        (arrows[cause] & apart[effect]).any()
        or (arrows[:, cause] & arrows[effect]).any()
        or apart[np.ix_(between, between)].any()
        or (lines[cause] & before & apart[effect]).any()
    )


def settled_edges(
    edges: Edges, known: Edges, varies: NDArray[np.bool_], colliders: Edges | None = None
) -> Edges:
    """Finds the edges whose direction follows from colliders, `known` edges or the domains.

    The domain is one more node, which is a cause of every node whose mechanism `varies`. Given
    `colliders`, no other edge counts as part of a collider between two variables.
    """
    graph = np.pad(edges, (0, 1))
    graph[:-1, -1] = varies
    apart = ~(graph | graph.T | np.eye(len(graph), dtype=bool))
    meets = graph.astype("f") @ apart > 0
    if colliders is not None:
        meets[:-1, :-1] = colliders | np.outer(varies, ~varies)
    arrows = graph & (np.pad(known, (0, 1), constant_values=True) | meets)
    while True:
        open_ = graph & ~arrows
        lines = open_ | open_.T
        new = [(i, j) for i, j in np.argwhere(open_) if _forced(arrows, lines, apart, j, i)]
        if not new:
            return arrows[:-1, :-1]
        arrows[tuple(np.transpose(new))] = True


def representative(edges: Edges, settled: Edges, sink: int | None) -> Edges:
    """Picks one DAG of the equivalence class, whatever the rounding or the search's path.

    An open edge points into `sink` if it can, and otherwise from the earlier variable.
    """
    lines = (edges & ~settled) | (edges & ~settled).T
    near = edges | edges.T | np.eye(len(edges), dtype=bool)
    result, left = settled.copy(), np.ones(len(edges), bool)
    last_first = sorted(
        range(len(edges)), key=lambda v: (v != sink, sink is not None and bool(lines[sink, v]), -v)
    )

    def can_be_last(node: int) -> bool:
        clique = near[np.ix_(lines[node] & left, near[node] & left)].all()
        return bool(left[node] and not (settled[:, node] & left).any() and clique)

    while (node := next(filter(can_be_last, last_first), None)) is not None:
        result[node] |= lines[node] & left
        left[node] = False
    return edges if left.any() else result
