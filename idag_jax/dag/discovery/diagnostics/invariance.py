"""Tests of whether a mechanism is the same in every domain, each on the variable's own scale."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, fdtrc

from idag_jax.dag.discovery.diagnostics.independence import LEVEL
from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.problem import Edges, Floats, Rows, rows_by_group
from idag_jax.dag.discovery.search.fitted_dag import FittedDag
from idag_jax.dag.discovery.search.model_selection import MAX_ROWS
from idag_jax.invariance.heterogeneity import heterogeneity

_MAX_CANDIDATES = 10
_MIN_EVENTS = 15  # Fewer events of a rare outcome give no reliable standard error.
_SIGNIFICANT_Z = 3.0


@dataclass(frozen=True)
class InvarianceTest:
    """Whether the target, given its parents, has the same distribution in all domains.

    Attributes:
        p_value: That of the graph's parent set.
        passing: The parents if they pass at the 1% level; else a smallest set that does, or None.
        sets_tried: The number of parent sets that were tested.
    """

    p_value: float
    passing: tuple[str, ...] | None
    sets_tried: int


def _f_test(pooled: float, separate: float, added: int, freedom: int) -> float:
    """Returns the p-value of two nested models' sums of squares, with `added` parameters."""
    if min(added, freedom) < 1 or pooled <= separate:
        return 1.0
    statistic = (pooled - separate) / added / max(separate / freedom, 1e-300)
    return float(fdtrc(added, freedom, statistic))


def _p_value(
    model: FittedDag, node: int, X: Floats, rows: Rows, groups: list[Rows], exact: bool
) -> float:
    """Tests whether a variable's regression on X is the same in all groups of some rows.

    It combines Chow's test and Levene's, or for a discrete variable uses a likelihood ratio.
    Unless `exact`, a p-value under the level may be only an upper bound.
    """
    designs = [likelihoods.with_intercept(X[:, group]) for group in groups]
    grams = np.array([design @ design.T for design in designs])
    pooled_rank, *ranks = np.linalg.matrix_rank([grams.sum(0), *grams], rtol=1e-11, hermitian=True)
    added, column = int(sum(ranks) - pooled_rank), model.table.columns[node]
    if column.kind == "continuous":
        y = column.response[rows]
        errors = likelihoods.residuals(X, y)
        separate = sum(float(np.sum(likelihoods.residuals(X[:, g], y[g]) ** 2)) for g in groups)
        chow = _f_test(float(errors @ errors), separate, added, len(y) - sum(ranks))
        sizes = np.abs(errors)
        within = float(sum(len(group) * sizes[group].var() for group in groups))
        levene = _f_test(len(y) * sizes.var(), within, len(groups) - 1, len(y) - len(groups))
        return min(2 * chow, 2 * levene, 1)
    pooled = model.regress(node, X, rows)
    outputs, intercepts = len(pooled.weights), len(pooled.parameters) - pooled.weights.size
    if (freedom := added * outputs + (len(groups) - 1) * (intercepts - outputs)) <= 0:
        return 1.0
    gains, start = np.zeros(len(groups)), pooled.parameters
    for iterations in (60,) if exact else (2, 60):  # One Newton step is often enough to reject.
        for index, group in enumerate(groups):
            fit = model.regress(node, X[:, group], rows[group], start=start, iterations=iterations)
            gains[index] = pooled.optimum.losses[group].sum() - fit.loss
            p_value = float(likelihoods.likelihood_ratio_test(gains.sum(), freedom))
            if p_value < LEVEL and not exact:
                return p_value
    return p_value


def check_invariance(model: FittedDag, edges: Edges) -> InvarianceTest | None:
    """Tests whether the target's mechanism, given its parents, is the same in all domains.

    If the parents fail, it tries every set of the ten variables closest to the target. It returns
    None without a target and domains.
    """
    table, terms, target = model.table, model.terms, model.table.target
    if target is None or not table.domain.any():
        return None
    rows = np.random.default_rng(0).permutation(table.observational_rows(target))[:MAX_ROWS]
    groups = rows_by_group(np.unique(table.domain[rows], return_inverse=True)[1])
    design = terms.design[:, rows]

    parents = tuple(np.flatnonzero(edges[target]).tolist())
    closeness = (np.abs(design @ design[terms.index[target, 0]]) / len(rows))[terms.index].max(1)
    ranked = np.argsort(-(closeness + edges[target] + edges[:, target]), kind="stable")
    candidates = sorted(ranked[table.allowed[target, ranked]][:_MAX_CANDIDATES].tolist())
    subsets = (s for k in range(len(candidates) + 1) for s in itertools.combinations(candidates, k))
    p_values: list[float] = []
    for subset in itertools.chain([parents], filter(parents.__ne__, subsets)):
        lines = sum(1 << node for node in subset)
        X = design[terms.layout(lines | model.chosen[target] & terms.of(lines))[1]]
        p_values.append(_p_value(model, target, X, rows, groups, exact=not p_values))
        if p_values[-1] >= LEVEL:
            names = tuple(table.columns[node].name for node in subset)
            return InvarianceTest(p_values[0], names, len(p_values))
    return InvarianceTest(p_values[0], None, len(p_values))


def _is_absent_in_a_domain(weights: Floats, precisions: Floats) -> bool:
    """Tests whether some domain shows an edge to be absent, and not merely lacks evidence of it.

    The domains must disagree, and one must be in line with no effect while it rules out half of
    the effect that the others find. `weights` is [domain, k], and `precisions` [domain, k, k].
    """

    def wald(null: Floats) -> Floats:
        return np.einsum("ei,eij,ej->e", weights - null, precisions, weights - null)

    size, weighted = weights.shape[1], precisions @ weights[..., None]
    others_precision = precisions.sum(0) - precisions + 1e-9 * np.eye(size)
    others = np.linalg.solve(others_precision, weighted.sum(0) - weighted)[..., 0]
    differs, from_zero = heterogeneity(weights, precisions).p_value < 1e-3, wald(0 * weights)
    insignificant = chdtrc(size, from_zero) > chdtrc(1, _SIGNIFICANT_Z**2)
    return bool(differs and (insignificant & (wald(others / 2) - from_zero > 4)).any())


def _has_enough_events(y: Floats) -> bool:
    return bool(np.sum(y != np.median(y)) >= min(_MIN_EVENTS, len(y) / 4))


def private_edges(model: FittedDag) -> Edges:
    """Finds the edges whose weight differs between domains and is zero in one (Theorem 1)."""
    table, private = model.table, np.zeros_like(model.edges)
    for node, chosen in enumerate(model.chosen if table.may_vary else ()):
        (parents, columns), rows = model.terms.layout(chosen), table.observational_rows(node)
        y, X = table.columns[node].response, model.terms.design[columns]
        groups = [rows[group] for group in rows_by_group(table.domain_codes(rows))]
        groups = [g for g in groups if len(g) > 3 * len(X) and _has_enough_events(y[g])]
        if not parents or len(groups) < 2:
            continue
        fits = [model.regress(node, X[:, group], group) for group in groups]
        covariances = np.array([fit.covariance for fit in fits])
        for parent, _, positions in parents:
            tested = fits[0].weight_indices(positions)
            weights = np.array([fit.parameters[tested] for fit in fits])
            precisions = np.linalg.pinv(covariances[:, tested[:, None], tested], hermitian=True)
            private[node, parent] = _is_absent_in_a_domain(weights, precisions)
    return private & ~table.required
