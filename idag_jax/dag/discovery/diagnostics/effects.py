"""Edge weights and causal effects on the target, in the columns' original units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.problem import Edges, Floats, Rows, rows_by_group
from idag_jax.dag.discovery.model.table import TypedTable, indicators, standardised
from idag_jax.dag.discovery.search.orderings import descendants


class Estimate(NamedTuple):
    """An effect and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Effect(NamedTuple):
    """What one unit of a cause, or one of its categories, does to the target.

    Attributes:
        cause: The cause's name.
        term: The same, or `CAUSE=LEVEL` for a category against its reference.
        direct: With the target's other parents held fixed. None if the cause is not a parent.
        total: Along all paths.
    """

    cause: str
    term: str
    direct: Estimate | None
    total: Estimate


def _design(table: TypedTable, nodes: list[int], rows: Rows, shift: bool) -> tuple[Floats, Floats]:
    """Returns standardised regressors and their deviations. `shift` appends domain indicators."""
    X = np.vstack([table.columns[node].regressors[:, rows] for node in nodes])
    if shift:
        domain = table.domain_codes(rows)
        # The indicators would leave nothing of a regressor that is constant within each domain.
        if np.max([np.ptp(X[:, group], axis=1) for group in rows_by_group(domain)], axis=0).all():
            X = np.vstack([X, indicators(domain)])
    return standardised(X), np.where(X.std(1) > 0, X.std(1), 1)


def edge_weights(table: TypedTable, edges: Edges, varies: np.ndarray) -> Floats:
    """Fits each variable's slopes on its parents, within domains if its mechanism varies.

    An edge to or from a categorical variable has a slope for each category, and gets the largest.
    """
    weights = np.zeros(edges.shape)
    for node in np.flatnonzero(edges.any(1)).tolist():
        parents, rows = np.flatnonzero(edges[node]).tolist(), table.observational_rows(node)
        X, deviations = _design(table, parents, rows, varies[node])
        Y = table.columns[node].regressors[:, rows]
        gram = X @ X.T + 1e-10 * len(rows) * np.eye(len(X))
        slopes = np.linalg.solve(gram, X @ (Y - Y.mean(1, keepdims=True)).T) / deviations[:, None]
        ends = np.cumsum([len(table.columns[parent].regressors) for parent in parents])
        for parent, block in zip(parents, np.split(slopes, ends), strict=False):
            weights[node, parent] = block.flat[np.abs(block).argmax()] or np.finfo(float).tiny
    return weights


def _estimates(table: TypedTable, cause: int, adjusted: Edges, shift: bool) -> list[Estimate]:
    """Regresses the target on a cause and an adjustment set, with White's robust intervals."""
    assert table.target is not None
    target, rows = table.columns[table.target], table.observational_rows(table.target)
    nodes = [cause, *(node for node in np.flatnonzero(adjusted).tolist() if node != cause)]
    X, deviations = _design(table, nodes, rows, shift)
    binary = target.kind == "binary"
    y, unit = (target.response, 1) if binary else (standardised(target.raw), target.raw.std())
    fit = likelihoods.fit("binary" if binary else "continuous", X, y[rows])
    influence = fit.covariance @ (likelihoods.with_intercept(X) * fit.optimum.residuals)
    freedom = max(len(rows) - len(X) - 1, 1)
    errors = np.sqrt(np.sum(influence**2, 1) * len(rows) / freedom)
    if binary:  # Where the classes separate, the residuals vanish and would claim certainty.
        errors = np.maximum(errors, np.sqrt(np.diag(fit.covariance)))
    count, quantile = len(table.columns[cause].regressors), stdtrit(freedom, 0.975)
    intervals = fit.parameters[:count, None] + quantile * errors[:count, None] * [0, -1, 1]
    return [Estimate(*row) for row in (intervals * unit / deviations[:count, None]).tolist()]


def target_effects(table: TypedTable, edges: Edges, varies: np.ndarray) -> tuple[Effect, ...]:
    """Estimates the effect of each of the target's ancestors, its parents first.

    A total effect adjusts for the parents of all that lies on a path from the cause to the target,
    which in a linear model is the most precise of the valid adjustment sets.
    """
    target, nodes, effects = table.target, np.arange(len(edges)), []
    if target is None or table.columns[target].kind == "categorical":
        return ()
    descends = descendants(edges)
    ancestors = np.flatnonzero(descends[target] & (nodes != target)).tolist()
    for cause in sorted(ancestors, key=lambda node: not edges[target, node]):
        on_path = descends[:, cause] & descends[target] & (nodes != cause)
        shift = bool(varies[on_path].any() or table.intervened[:, on_path].any())
        total = _estimates(table, cause, edges[on_path].any(0) & ~descends[:, cause], shift)
        direct: Sequence[Estimate | None] = [None] * len(total)
        if edges[target, cause]:
            direct = _estimates(table, cause, edges[target], varies[target])
        column = table.columns[cause]
        terms = zip(column.regressor_names, direct, total, strict=True)
        effects += [Effect(column.name, *term) for term in terms]
    return tuple(effects)
