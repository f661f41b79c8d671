"""A search over orderings of the nodes, in the manner of BOSS (Andrews and others, 2023).

Every ordering stands for a DAG: each node takes its best parent set from the nodes before it. A
move takes one node to the position with the lowest total cost.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from idag_jax.dag.discovery.model.families import FamilyScorer, members
from idag_jax.dag.discovery.model.problem import Edges

_MIN_GAIN = 1e-4  # The costs of equivalent DAGs differ by rounding.

Choice = tuple[int, float]
"""A node's parent set, and its cost."""


def as_edges(parent_sets: Sequence[int]) -> Edges:
    """Returns the graph of each node's set of parents, or of terms."""
    edges = np.zeros((len(parent_sets),) * 2, bool)
    for node, parents in enumerate(parent_sets):
        edges[node, members(parents & (1 << len(edges)) - 1)] = True
    return edges


def topological_order(edges: Edges, preference: Iterable[int] | None = None) -> list[int]:
    """Orders causes before effects, and otherwise as in `preference` or by number."""
    unplaced_parents, order = edges.sum(axis=1), []
    remaining = list(range(len(edges)) if preference is None else preference)
    while remaining:
        order.append(node := next(node for node in remaining if not unplaced_parents[node]))
        remaining.remove(node)
        unplaced_parents -= edges[:, node]
    return order


def descendants(edges: Edges) -> Edges:
    """Returns [i, j]: whether i is j or descends from it."""
    reached = np.eye(len(edges), dtype=bool)
    for node in topological_order(edges):
        reached[node] |= reached[edges[node]].any(0)
    return reached


class Ordering:
    """An ordering with each node's best parent set, climbed to from `start` or the empty set."""

    def __init__(
        self, scorer: FamilyScorer, order: Sequence[int], start: Sequence[int] = ()
    ) -> None:
        self.scorer, self.order = scorer, list(order)
        self.chosen: dict[int, Choice] = {}
        before = 0
        for node in order:
            self.chosen[node] = scorer.best_parents(node, start[node] if start else 0, before)
            before |= 1 << node

    @property
    def parent_sets(self) -> tuple[int, ...]:
        return tuple(self.chosen[node][0] for node in range(len(self.order)))

    @property
    def cost(self) -> float:
        return sum(cost for _, cost in self.chosen.values())

    def _slide(self, node: int, forward: bool) -> list[tuple[float, int, Choice, int, Choice]]:
        """Tries moving a node to each later position, or to each earlier one.

        Returns:
            For each position: the change in cost, the position, the node's new parents, the node
            that it has just passed, and that node's new parents.
        """
        scorer, start = self.scorer, self.order.index(node)
        before = sum(1 << other for other in self.order[:start])
        choice, others_change, steps = self.chosen[node], 0.0, []
        for position in range(start + 1, len(self.order)) if forward else range(start - 1, -1, -1):
            other = self.order[position]
            effect, cause = (other, node) if forward else (node, other)
            if scorer.required[effect] >> cause & 1:
                break
            before_other = before if forward else before ^ (1 << other) | (1 << node)
            others_choice = scorer.best_parents(other, self.chosen[other][0], before_other)
            before ^= 1 << other
            choice = scorer.best_parents(node, choice[0], before)
            others_change += others_choice[1] - self.chosen[other][1]
            change = others_change + choice[1] - self.chosen[node][1]
            steps.append((change, position, choice, other, others_choice))
        return steps

    def _relocate(self, node: int, rng: np.random.Generator) -> None:
        """Moves a node to its best position. Random ties explore the equivalence class."""
        slides = [self._slide(node, forward) for forward in (False, True)]
        lowest = min([0.0, *(step[0] for slide in slides for step in slide)])
        limit = lowest + _MIN_GAIN / len(self.order)
        if best := [s[: i + 1] for s in slides for i, step in enumerate(s) if step[0] < limit]:
            path = best[rng.integers(len(best))]
            self.chosen |= {other: choice for *_, other, choice in path} | {node: path[-1][2]}
            self.order.remove(node)
            self.order.insert(path[-1][1], node)

    def improve(self, rng: np.random.Generator, patience: int = 2) -> "Ordering":
        """Relocates every node in turn, until `patience` rounds in a row gain nothing."""
        idle = 0
        while idle < patience:
            before = self.cost
            for node in rng.permutation(len(self.order)).tolist():
                self._relocate(node, rng)
            idle = idle + 1 if self.cost > before - _MIN_GAIN else 0
        return self


def local_optima(
    scorer: FamilyScorer, starts: Iterable[Sequence[int]], rng: np.random.Generator
) -> list[Ordering]:
    """Improves each ordering in `starts`, and returns the results with the lowest cost first."""
    required = as_edges(scorer.required)
    optima = [Ordering(scorer, topological_order(required, start)).improve(rng) for start in starts]
    return sorted(optima, key=lambda ordering: ordering.cost)


def search(
    scorer: FamilyScorer, starts: Iterable[Sequence[int]], rng: np.random.Generator
) -> Edges:
    """Returns the best DAG found from any of the orderings in `starts`."""
    return as_edges(local_optima(scorer, starts, rng)[0].parent_sets)
