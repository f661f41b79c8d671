"""A DAG's Markov equivalence class. An edge is settled if it is directed in the CPDAG."""

import numpy as np
from numpy.typing import NDArray

from idag_jax.dag.discovery.model.problem import Edges


def _is_compelled(arrows: Edges, lines: Edges, apart: Edges, effect: int, cause: int) -> bool:
    """Tests by Meek's four rules whether the other direction makes a cycle or a new collider.

    `arrows` are the directed edges, `lines` the undirected ones, and `apart` the absent ones.
    """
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
    in_collider = graph.astype("f") @ apart > 0
    if colliders is not None:
        in_collider[:-1, :-1] = colliders | np.outer(varies, ~varies)
    arrows = graph & (np.pad(known, (0, 1), constant_values=True) | in_collider)
    while True:
        unsettled = graph & ~arrows
        lines = unsettled | unsettled.T
        new = [ij for ij in np.argwhere(unsettled) if _is_compelled(arrows, lines, apart, *ij)]
        if not new:
            return arrows[:-1, :-1]
        arrows[tuple(np.transpose(new))] = True


def representative(edges: Edges, settled: Edges, sink: int | None) -> Edges:
    """Picks one DAG of the equivalence class, whatever the rounding or the search's path.

    An unsettled edge points into `sink` if it can, and otherwise from the earlier variable. This is
    Dor and Tarsi's extension of a partially directed graph, which removes one sink at a time.
    """
    lines = (edges & ~settled) | (edges & ~settled).T
    adjacent = edges | edges.T | np.eye(len(edges), dtype=bool)
    result, remaining = settled.copy(), np.ones(len(edges), bool)
    last_first = sorted(
        range(len(edges)), key=lambda v: (v != sink, sink is not None and bool(lines[sink, v]), -v)
    )

    def can_be_sink(node: int) -> bool:
        clique = adjacent[np.ix_(lines[node] & remaining, adjacent[node] & remaining)].all()
        return bool(remaining[node] and not (settled[:, node] & remaining).any() and clique)

    while (node := next(filter(can_be_sink, last_first), None)) is not None:
        result[node] |= lines[node] & remaining
        remaining[node] = False
    return edges if remaining.any() else result
