"""The score of a family, which is a node with a parent set, and its linear Gaussian form.

On a DAG each score is a sum over the families. A family's cost is its negative log-likelihood plus
the extended BIC penalty for its weights. Sets of nodes are the bits of an integer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.problem import Floats, LinearProblem, Rows

MIN_DOMAIN_VARIANCE = 1e-4  # As a share of the pooled variance. It keeps likelihoods finite.


def members(nodes: int) -> list[int]:
    """Returns the nodes of a set, in ascending order."""
    indices = []
    while nodes:
        indices.append((nodes & -nodes).bit_length() - 1)
        nodes &= nodes - 1
    return indices


def as_set(flags: np.ndarray) -> int:
    return sum(1 << int(node) for node in np.flatnonzero(flags))


class FamilyScore(NamedTuple):
    """The score of one node given a parent set.

    Attributes:
        costs: The cost on the data, and then on any bootstrap resamples.
        varies: Whether the node's mechanism differs between domains.
        moves: The sets whose adding or dropping may lower the cost, the most promising first.
        any_move: Their union.
    """

    costs: list[float]
    varies: bool
    moves: list[int]
    any_move: int


class FamilyScorer:
    """Finds a node's best parent set by hill climbing.

    Attributes:
        fit: Scores a node given a parent set, with a cache.
        required: Each node's required parents.
        resample: The index of the costs to minimise: 0 for the data, or a resample's, from 1.
    """

    fit: Callable[[int, int], FamilyScore]
    required: list[int]
    resample = 0

    def _hill_climb(self, node: int, parents: int, movable: int) -> tuple[int, float]:
        fit, index, fixed = self.fit, self.resample, ~movable
        score = fit(node, parents)
        while score.any_move & movable:
            cost = score.costs[index]
            for move in score.moves:
                if not move & fixed and (moved := fit(node, parents ^ move)).costs[index] < cost:
                    parents, score = parents ^ move, moved
                    break
            else:
                break
        return parents, score.costs[index]

    def best_parents(self, node: int, parents: int, candidates: int) -> tuple[int, float]:
        """Adds and drops `candidates` greedily, from `parents`. Returns the set and its cost."""
        return self._hill_climb(node, parents & candidates | self.required[node], candidates)


def linear_regression(covariance: Floats, node: int, parents: Rows) -> tuple[Floats, Floats]:
    """Regresses a node on its parents. Both results have the leading axes of the covariance.

    Returns:
        The weights, and n + 1 residual variances: with each of the n variables added to the parents
        or dropped from them, and last with no change.
    """
    rows = covariance.take(parents, -2)
    precision = np.linalg.inv(rows.take(parents, -1))
    slopes = precision @ rows
    weights = slopes[..., node]
    unexplained = np.maximum(covariance.diagonal(0, -2, -1) - (slopes * rows).sum(-2), 1e-12)
    partial = covariance[..., node, :] - (weights[..., None, :] @ rows)[..., 0, :]
    variance = unexplained[..., node, None]
    toggled = np.maximum(variance - partial * partial / unexplained, 1e-12)
    toggled[..., parents] = variance + weights**2 / precision.diagonal(0, -2, -1)
    return weights, np.concatenate([toggled, variance], axis=-1)


def _logistic_losses(X: Floats, y: Rows, parents: Rows) -> Floats:
    """Returns n + 1 losses as `linear_regression` does variances, by score and Wald statistics."""
    fit = likelihoods.fit("binary", X[parents], y, tolerance=1e-11)
    design, covariance = likelihoods.with_intercept(X[parents]), fit.covariance
    p = expit(fit.parameters @ design)
    weighted = X * (p * (1 - p))
    cross = weighted @ design.T
    information = np.einsum("vr,vr->v", weighted, X) - np.sum(cross @ covariance * cross, 1)
    changes = -((X @ (y - p)) ** 2) / np.maximum(information, 1e-9)
    changes[parents] = fit.weights[0] ** 2 / np.diag(covariance)[:-1]
    return fit.loss + np.append(changes, 0) / 2


class LinearFamilies(FamilyScorer):
    """Scores linear families from covariances. `noise` is the common variance of least squares."""

    def __init__(self, problem: LinearProblem, noise: float = 1.0) -> None:
        self.problem, self.noise = problem, noise
        self.required = [as_set(row) for row in problem.required]
        self.movable = problem.allowed & ~problem.required
        self.weight_penalty = np.log(len(problem.X)) / 2
        self.edge_penalty = self.weight_penalty + np.log(len(problem.allowed))
        self.fit = functools.cache(self._fit)

    def _fit(self, node: int, parent_set: int) -> FamilyScore:
        problem, rows = self.problem, len(self.problem.X)
        counts, within, pooled = problem.moments
        parents = np.array(members(parent_set), np.intp)
        sizes = np.full(len(pooled) + 1, len(parents) + 1)  # Of each neighbouring parent set.
        sizes[parents], sizes[-1] = len(parents) - 1, len(parents)

        variances = linear_regression(pooled, node, parents)[1]
        if problem.score == "least-squares":
            costs = rows / 2 * variances / self.noise
        elif node == problem.target and problem.binary_target is not None:
            costs = _logistic_losses(problem.X.T, problem.binary_target, parents)
        else:
            costs = rows / 2 * np.log(variances)
        varies = False
        if problem.score == "invariance" and node != problem.target:
            by_domain = linear_regression(within, node, parents)[1]
            separate = counts / 2 @ np.log(np.maximum(by_domain, MIN_DOMAIN_VARIANCE * variances))
            separate += self.weight_penalty * (len(counts) - 1) * (sizes + 2)
            separate[3 * sizes > counts.min()] = np.inf
            costs, varies = np.minimum(costs, separate), bool(separate[-1] < costs[-1])
        costs += self.edge_penalty * sizes

        improves = self.movable[node] & (costs[:-1] < costs[-1])
        if 3 * (len(parents) + 1) > rows:
            improves &= sizes[:-1] < len(parents)
        better = improves.nonzero()[0]
        moves = [1 << other for other in better[costs[better].argsort(kind="stable")].tolist()]
        return FamilyScore([float(costs[-1])], varies, moves, sum(moves))
