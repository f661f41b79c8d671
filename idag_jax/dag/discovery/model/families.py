"""The cost of giving a node a set of parents: its share of the score, plus a charge per weight.

On a DAG each score is a sum over the nodes, with the weights in closed form. The charge is the
extended Bayesian information criterion's. Sets of nodes are the bits of an integer.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_jax.dag.discovery.model.problem import Floats, Problem
from idag_jax.dag.discovery.model.regression import linear, logistic, with_intercept

_QUIETEST_DOMAIN = 1e-4  # A floor, as a share of the pooled variance, so that gains stay finite.


def members(nodes: int) -> list[int]:
    found = []
    while nodes:
        found.append((nodes & -nodes).bit_length() - 1)
        nodes &= nodes - 1
    return found


def as_set(flags: np.ndarray) -> int:
    return sum(1 << int(node) for node in np.flatnonzero(flags))


class Family(NamedTuple):
    """Holds the fit of one node on a set of parents."""

    cost: float
    varies: bool
    """Whether a separate mechanism for each domain fits better."""
    moves: list[int]
    """The one-node sets whose adding or dropping promises to lower the cost, the best first."""
    any_move: int


class Families:
    """Fits each family once."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.moments = problem, problem.moments
        self.rows, self.size = len(problem.X), len(problem.allowed)
        self.per_weight = np.log(self.rows) / 2
        self.per_edge = self.per_weight + np.log(self.size)
        self.noise = 1.0
        """For least squares, the common noise variance."""
        self.required = [as_set(row) for row in problem.required]
        self.movable = problem.allowed & ~problem.required
        self.fit = functools.cache(self._fit)

    def _variances(self, covariance: Floats, node: int, parents: NDArray[np.intp]) -> Floats:
        """Returns the residual variance with each variable toggled, and last with no change."""
        fit = linear(covariance, node, parents)
        variance = fit.variance[..., None]
        fit.variance_with[..., parents] = variance + fit.weights**2 / fit.inflation
        return np.concatenate([fit.variance_with, variance], axis=-1)

    def _logistic(self, y: Floats, parents: NDArray[np.intp]) -> Floats:
        """Does what `_variances` does for the logistic loss, by score and Wald statistics."""
        X = self.problem.X
        fit = logistic(X[:, parents], y)
        weighted = X.T * (fit.chances * (1 - fit.chances))
        overlap = weighted @ with_intercept(X[:, parents])
        information = np.einsum("vr,rv->v", weighted, X) - np.sum(
            overlap @ fit.covariance * overlap, 1
        )
        changes = -((X.T @ (y - fit.chances)) ** 2) / np.maximum(information, 1e-9)
        changes[parents] = (fit.weights**2 / np.diag(fit.covariance))[:-1]
        return fit.loss + np.append(changes, 0) / 2

    def _fit(self, node: int, parent_set: int) -> Family:
        problem, counts = self.problem, self.moments.counts
        parents = np.array(members(parent_set), np.intp)
        sizes = np.full(self.size + 1, len(parents) + 1)
        sizes[parents], sizes[-1] = len(parents) - 1, len(parents)

        pooled = self._variances(self.moments.pooled, node, parents)
        if problem.score == "least-squares":
            costs = self.rows / 2 * pooled / self.noise
        elif node == problem.target and problem.binary_target is not None:
            costs = self._logistic(problem.binary_target, parents)
        else:
            costs = self.rows / 2 * np.log(pooled)
        varies = False
        if problem.score == "invariance" and node != problem.target:
            own = self._variances(self.moments.within, node, parents)
            apart = counts / 2 @ np.log(np.maximum(own, _QUIETEST_DOMAIN * pooled))
            apart += self.per_weight * (len(counts) - 1) * (sizes + 2)
            apart[3 * sizes > counts.min()] = np.inf
            costs, varies = np.minimum(costs, apart), bool(apart[-1] < costs[-1])
        costs += self.per_edge * sizes

        movable = self.movable[node] & (costs[:-1] < costs[-1])
        if 3 * (len(parents) + 1) > self.rows:
            movable &= sizes[:-1] < len(parents)
        better = movable.nonzero()[0]
        moves = [1 << other for other in better[costs[better].argsort(kind="stable")].tolist()]
        return Family(float(costs[-1]), varies, moves, sum(moves))

    def best_parents(self, node: int, parents: int, candidates: int) -> tuple[int, float]:
        """Adds and drops `candidates` greedily from `parents`. Returns the set and its cost."""
        parents = (parents & candidates) | self.required[node]
        family = self.fit(node, parents)
        while family.any_move & candidates:
            for move in family.moves:
                if (
                    move & candidates
                    and (moved := self.fit(node, parents ^ move)).cost < family.cost
                ):
                    parents, family = parents ^ move, moved
                    break
            else:
                break
        return parents, family.cost
