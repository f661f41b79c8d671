"""Tests of whether a mechanism is the same in every domain."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, fdtrc

from idag_jax.dag.discovery.problem import Edges, Floats, Problem
from idag_jax.dag.discovery.regression import linear, logistic, with_intercept

LEVEL = 0.01

_MOST_CANDIDATES = 10
_MOST_ROWS = 20_000
_EVIDENT = 3.0  # In standard errors.


@dataclass(frozen=True)
class InvarianceTest:
    """Says whether the target, given its parents, behaves alike in all domains."""

    p_value: float
    passing: tuple[str, ...] | None
    """The parents if they pass at the 1% level; if not, a smallest set that does, or None."""
    sets_tried: int


def _residuals(X: Floats, y: Floats) -> Floats:
    design = with_intercept(X)
    return y - design @ np.linalg.lstsq(design, y)[0]


def _f_test(pooled: float, apart: float, added: int, left: int) -> float:
    if min(added, left) < 1 or pooled <= apart:
        return 1.0
    return float(fdtrc(added, left, (pooled - apart) / added / max(apart / left, 1e-300)))


def _p_value(X: Floats, y: Floats, groups: Sequence[np.ndarray], binary: bool) -> float:
    """Tests whether the regression of y on X is the same in all groups.

    It uses a likelihood ratio for a binary target, and otherwise combines Chow's test and Levene's.
    """
    ranks = [
        np.linalg.matrix_rank(with_intercept(X[rows])) for rows in (np.arange(len(X)), *groups)
    ]
    added = sum(ranks[1:]) - ranks[0]
    if binary:
        gain = logistic(X, y).loss - sum(logistic(X[rows], y[rows]).loss for rows in groups)
        return float(chdtrc(added, max(2 * gain, 0))) if added > 0 else 1.0
    pooled = _residuals(X, y)
    apart = sum(float(np.sum(_residuals(X[rows], y[rows]) ** 2)) for rows in groups)
    weights = _f_test(float(pooled @ pooled), apart, added, len(y) - sum(ranks[1:]))
    sizes = np.abs(pooled)
    spread = float(sum(len(rows) * sizes[rows].var() for rows in groups))
    noise = _f_test(len(y) * sizes.var(), spread, len(groups) - 1, len(y) - len(groups))
    return min(2 * weights, 2 * noise, 1)


def check_invariance(problem: Problem, edges: Edges, names: Sequence[str]) -> InvarianceTest:
    """Tests whether the target's mechanism, given its parents, is the same in all domains.

    If the parents fail, it tries every set of the ten variables closest to the target.
    """
    target, binary = problem.target, problem.binary_target
    assert target is not None
    rows = np.random.default_rng(0).permutation(len(problem.X))[:_MOST_ROWS]
    X, domain = problem.X[rows], problem.domain[rows]
    y = X[:, target] if binary is None else binary[rows]
    groups = [np.flatnonzero(domain == e) for e in np.unique(domain)]

    parents = tuple(np.flatnonzero(edges[target]))
    pooled = problem.moments.pooled
    closeness = np.abs(pooled[target]) / np.sqrt(np.diag(pooled) * pooled[target, target])
    ranked = np.argsort(-(closeness + edges[target] + edges[:, target]), kind="stable")
    candidates = sorted(ranked[problem.allowed[target, ranked]][:_MOST_CANDIDATES])
    subsets = (s for k in range(len(candidates) + 1) for s in itertools.combinations(candidates, k))
    found = []
    for subset in itertools.chain([parents], filter(parents.__ne__, subsets)):
        found.append(_p_value(X[:, list(subset)], y, groups, binary is not None))
        if found[-1] >= LEVEL:
            return InvarianceTest(found[0], tuple(names[v] for v in subset), len(found))
    return InvarianceTest(found[0], None, len(found))


def private_edges(problem: Problem, edges: Edges) -> Edges:
    """Finds the edges whose weight differs between domains and is zero in one (Theorem 1)."""
    private, moments = np.zeros_like(edges), problem.moments
    for node in np.flatnonzero(edges.any(axis=1)).tolist():
        parents = np.flatnonzero(edges[node])
        fit = linear(moments.within, node, list(parents))
        freedom = np.maximum(moments.counts - len(parents) - 1, 1)
        noise = np.maximum(fit.variance, fit.variance.max() / 1e4)
        precision = (freedom / noise)[:, None] / fit.inflation
        mean = np.average(fit.weights, axis=0, weights=precision)
        differs = chdtrc(len(freedom) - 1, np.sum(precision * (fit.weights - mean) ** 2, 0)) < 1e-3
        absent = (np.abs(fit.weights) * np.sqrt(precision) < _EVIDENT).any(axis=0)
        private[node, parents] = differs & absent
    return private & ~problem.required
