"""A search over orderings of the nodes, in the manner of BOSS (Andrews and others, 2023).

Every ordering stands for a DAG: each node takes its best parents from those before it. A move takes
one node to wherever it costs least.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from idag_jax.dag.discovery.model.families import Families, members
from idag_jax.dag.discovery.model.problem import Edges

_LEAST_GAIN = 1e-4  # Equivalent DAGs differ by rounding.

Choice = tuple[int, float]
"""A node's parents, and their cost."""


class Costs(Protocol):
    """Gives each node its best parents. Sets of nodes are the bits of an integer."""

    required: list[int]

    def best_parents(self, node: int, parents: int, candidates: int) -> Choice: ...


def topological_order(edges: Edges, preference: Iterable[int]) -> list[int]:
    """Causes before effects, and otherwise as in `preference`."""
    waiting, order, left = edges.sum(axis=1), [], list(preference)
    while left:
        order.append(node := next(node for node in left if not waiting[node]))
        left.remove(node)
        waiting -= edges[:, node]
    return order


class Ordering:
    """Holds an ordering with each node's best parents, found from `start` or from none."""

    def __init__(self, families: Costs, order: Sequence[int], start: Sequence[int] = ()) -> None:
        self.families, self.order = families, list(order)
        self.chosen: dict[int, Choice] = {}
        before = 0
        for node in order:
            self.chosen[node] = families.best_parents(node, start[node] if start else 0, before)
            before |= 1 << node

    @property
    def terms(self) -> tuple[int, ...]:
        return tuple(self.chosen[node][0] for node in range(len(self.order)))

    @property
    def cost(self) -> float:
        return sum(cost for _, cost in self.chosen.values())

    def _slide(self, node: int, forward: bool) -> list[tuple[float, int, Choice, int, Choice]]:
        """Tries moving a node to each later place, or to each earlier one.

        For each place it returns the change in cost, the place, and the two new choices of parents.
        """
        families, bit, start = self.families, 1 << node, self.order.index(node)
        before = sum(1 << other for other in self.order[:start])
        own, others_change, found = self.chosen[node], 0.0, []
        for place in range(start + 1, len(self.order)) if forward else range(start - 1, -1, -1):
            other = self.order[place]
            effect, cause = (other, node) if forward else (node, other)
            if families.required[effect] >> cause & 1:
                break
            theirs = families.best_parents(
                other, self.chosen[other][0], before if forward else before ^ (1 << other) | bit
            )
            before ^= 1 << other
            own = families.best_parents(node, own[0], before)
            others_change += theirs[1] - self.chosen[other][1]
            found.append((others_change + own[1] - self.chosen[node][1], place, own, other, theirs))
        return found

    def relocate(self, node: int, rng: np.random.Generator) -> None:
        """Moves a node to its best place. Ties are drawn, to explore the equivalence class."""
        slides = [self._slide(node, forward) for forward in (False, True)]
        least = min([0.0, *(place[0] for slide in slides for place in slide)])
        best = [
            slide[: index + 1]
            for slide in slides
            for index, place in enumerate(slide)
            if place[0] < least + _LEAST_GAIN / len(self.order)
        ]
        if best:
            path = best[rng.integers(len(best))]
            self.chosen |= {other: theirs for *_, other, theirs in path} | {node: path[-1][2]}
            self.order.remove(node)
            self.order.insert(path[-1][1], node)

    def improve(self, rng: np.random.Generator, patience: int = 2) -> "Ordering":
        idle = 0
        while idle < patience:
            before = self.cost
            for node in rng.permutation(len(self.order)).tolist():
                self.relocate(node, rng)
            idle = idle + 1 if self.cost > before - _LEAST_GAIN else 0
        return self


def search(families: Families, starts: Iterable[Sequence[int]], rng: np.random.Generator) -> Edges:
    """Returns the cheapest DAG found from any of the orderings in `starts`."""
    required = families.problem.required
    found = (Ordering(families, topological_order(required, s)).improve(rng) for s in starts)
    edges = np.zeros_like(required)
    for node, (parents, _) in min(found, key=lambda ordering: ordering.cost).chosen.items():
        edges[node, members(parents)] = True
    return edges
