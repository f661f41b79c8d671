"""The size of what a graph claims, in the columns' own units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.likelihoods import with_ones
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.table import Rows, Table, groups, indicators, standardised
from idag_jax.dag.discovery.search.model_choice import descendants


class Estimate(NamedTuple):
    """Holds an effect and its 95% interval."""

    value: float
    low: float
    high: float


class Effect(NamedTuple):
    """Holds what one unit of a cause, or one of its categories, does to the target."""

    cause: str
    term: str
    """The cause's name, or `CAUSE=LEVEL` for a category against its reference."""
    direct: Estimate | None
    """With the target's other parents held fixed. None if the cause is no parent."""
    total: Estimate
    """By all paths."""


def _design(table: Table, nodes: Sequence[int], rows: Rows, by_site: bool) -> tuple[Floats, Floats]:
    """Returns standardised regressors and their divisors. The domains' come last."""
    X = np.vstack([table.columns[node].regressors[:, rows] for node in nodes])
    if by_site:
        sites = table.sites(rows)
        # The domains would leave nothing of a regressor that is constant within each.
        if np.max([np.ptp(X[:, group], axis=1) for group in groups(sites)], axis=0).all():
            X = np.vstack([X, indicators(sites)])
    return standardised(X), np.where(X.std(1) > 0, X.std(1), 1)


def edge_weights(table: Table, edges: Edges, varies: np.ndarray) -> Floats:
    """Fits each variable's slopes on its parents, within domains if its mechanism varies.

    An edge to or from categories has a weight for each, and gets the largest.
    """
    weights = np.zeros(edges.shape)
    for node in np.flatnonzero(edges.any(1)).tolist():
        parents, rows = np.flatnonzero(edges[node]).tolist(), table.observed(node)
        X, divisors = _design(table, parents, rows, varies[node])
        Y = table.columns[node].regressors[:, rows]
        gram = X @ X.T + 1e-10 * len(rows) * np.eye(len(X))
        slopes = np.linalg.solve(gram, X @ (Y - Y.mean(1, keepdims=True)).T) / divisors[:, None]
        ends = np.cumsum([len(table.columns[parent].regressors) for parent in parents])
        for parent, own in zip(parents, np.split(slopes, ends), strict=False):
            weights[node, parent] = own.flat[np.abs(own).argmax()] or np.finfo(float).tiny
    return weights


def _estimates(table: Table, cause: int, others: Edges, by_site: bool) -> list[Estimate]:
    """Regresses the target on a cause and some others, with White's robust intervals."""
    assert table.target is not None
    target, rows = table.columns[table.target], table.observed(table.target)
    nodes = [cause, *(node for node in np.flatnonzero(others).tolist() if node != cause)]
    X, divisors = _design(table, nodes, rows, by_site)
    logistic = target.kind == "binary"
    y, unit = (
        (target.response, 1.0) if logistic else (standardised(target.values), target.values.std())
    )
    fit = likelihoods.fit("binary" if logistic else "continuous", X, y[rows], 2)
    influence = fit.covariance @ (with_ones(X) * fit.at.residuals)
    freedom = max(len(rows) - len(X) - 1, 1)
    errors = np.sqrt(np.sum(influence**2, 1) * len(rows) / freedom)
    if logistic:  # Where the classes separate, the residuals vanish and would claim certainty.
        errors = np.maximum(errors, np.sqrt(np.diag(fit.covariance)))
    count, reach = len(table.columns[cause].regressors), stdtrit(freedom, 0.975)
    found = fit.parameters[:count, None] + reach * errors[:count, None] * [0, -1, 1]
    return [Estimate(*row) for row in (found * unit / divisors[:count, None]).tolist()]


def target_effects(table: Table, edges: Edges, varies: np.ndarray) -> tuple[Effect, ...]:
    """Estimates the effect of each of the target's ancestors, its parents first.

    A total effect adjusts for the parents of all that lies on a path from the cause to the target,
    which in a linear model is the most precise of the valid adjustments.
    """
    target, below = table.target, descendants(edges)
    if target is None or table.columns[target].kind == "categorical":
        return ()
    effects = []
    for cause in sorted(
        np.flatnonzero(below[target]).tolist(), key=lambda node: not edges[target, node]
    ):
        if cause == target:
            continue
        between = below[:, cause] & below[target] & (np.arange(len(edges)) != cause)
        adjusted = edges[between].any(0) & ~below[:, cause]
        shifted = bool(varies[between].any() or table.intervened[:, between].any())
        total = _estimates(table, cause, adjusted, shifted)
        direct: Sequence[Estimate | None] = [None] * len(total)
        if edges[target, cause]:
            direct = _estimates(table, cause, edges[target], varies[target])
        column = table.columns[cause]
        terms = zip(column.regressor_names, direct, total, strict=True)
        effects += [Effect(column.name, *each) for each in terms]
    return tuple(effects)
