"""Tests of whether a mechanism is the same in every domain, each on the variable's own scale."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, fdtrc

from idag_jax.dag.discovery.diagnostics.checks import LEVEL, regress
from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.likelihoods import with_ones
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.table import Rows, groups
from idag_jax.dag.discovery.model.terms import LINE
from idag_jax.dag.discovery.search.model_choice import MOST_ROWS, Model
from idag_jax.invariance.heterogeneity import heterogeneity

_MOST_CANDIDATES = 10
_FEWEST_EVENTS = 15
_EVIDENT = 3.0  # In standard errors.


@dataclass(frozen=True)
class InvarianceTest:
    """Says whether the target, given its parents, behaves alike in all domains."""

    p_value: float
    passing: tuple[str, ...] | None
    """The parents if they pass at the 1% level; if not, a smallest set that does, or None."""
    sets_tried: int


def _f_test(pooled: float, apart: float, added: int, left: int) -> float:
    if min(added, left) < 1 or pooled <= apart:
        return 1.0
    return float(fdtrc(added, left, (pooled - apart) / added / max(apart / left, 1e-300)))


def _residuals(X: Floats, y: Floats) -> Floats:
    design = with_ones(X).T
    return y - design @ np.linalg.lstsq(design, y)[0]


def _p_value(
    model: Model, node: int, X: Floats, rows: Rows, parts: Sequence[Rows], exact: bool
) -> float:
    """Tests whether a variable's regression on X is the same in all parts of some rows.

    It combines Chow's test and Levene's, or for a discrete variable uses a likelihood ratio.
    Unless `exact`, a p-value under the level may be only an upper bound.
    """
    designs = [with_ones(X[:, part]) for part in parts]
    grams = np.array([design @ design.T for design in designs])
    whole, *ranks = np.linalg.matrix_rank([grams.sum(0), *grams], rtol=1e-11, hermitian=True)
    added, column = int(sum(ranks) - whole), model.scaled.table.columns[node]
    if column.kind != "continuous":
        pooled = regress(model, node, X, rows)
        levels, y = int(column.response.max()) + 1, column.response[rows]
        outputs = len(pooled.weights)
        intercepts = len(pooled.parameters) - pooled.weights.size
        freedom = added * outputs + (len(parts) - 1) * (intercepts - outputs)
        if freedom <= 0:
            return 1.0
        gains = np.zeros(len(parts))
        for tries in (60,) if exact else (2, 60):  # One Newton step is often enough to fail.
            for index, part in enumerate(parts):
                own = likelihoods.fit(
                    column.kind, X[:, part], y[part], levels, pooled.parameters, tries
                )
                gains[index] = pooled.at.losses[part].sum() - own.loss
                chance = float(chdtrc(freedom, max(2 * gains.sum(), 0)))
                if chance < LEVEL and not exact:
                    return chance
        return chance
    y = column.response[rows]
    errors = _residuals(X, y)
    left = sum(float(np.sum(_residuals(X[:, part], y[part]) ** 2)) for part in parts)
    weights = _f_test(float(errors @ errors), left, added, len(y) - sum(ranks))
    sizes = np.abs(errors)
    spread = float(sum(len(part) * sizes[part].var() for part in parts))
    noise = _f_test(len(y) * sizes.var(), spread, len(parts) - 1, len(y) - len(parts))
    return min(2 * weights, 2 * noise, 1)


def check_invariance(model: Model, edges: Edges) -> InvarianceTest:
    """Tests whether the target's mechanism, given its parents, is the same in all domains.

    If the parents fail, it tries every set of the ten variables closest to the target.
    """
    table, terms = model.scaled.table, model.families.terms
    target = table.target
    assert target is not None
    rows = np.random.default_rng(0).permutation(table.observed(target))[:MOST_ROWS]
    parts = groups(np.unique(table.domain[rows], return_inverse=True)[1])
    design = terms.design[:, rows]

    parents = tuple(np.flatnonzero(edges[target]))
    correlations = np.abs(design @ design[terms.index[target, 0]]) / len(rows)
    closeness = correlations[terms.index].max(1)
    ranked = np.argsort(-(closeness + edges[target] + edges[:, target]), kind="stable")
    candidates = sorted(ranked[table.allowed[target, ranked]][:_MOST_CANDIDATES])
    subsets = (s for k in range(len(candidates) + 1) for s in itertools.combinations(candidates, k))
    found: list[float] = []
    for subset in itertools.chain([parents], filter(parents.__ne__, subsets)):
        lines = sum(terms.up_to[other][LINE] for other in subset)
        X = design[terms.layout(lines | model.chosen[target] & terms.of(lines))[1]]
        found.append(_p_value(model, target, X, rows, parts, exact=not found))
        if found[-1] >= LEVEL:
            names = tuple(table.columns[other].name for other in subset)
            return InvarianceTest(found[0], names, len(found))
    return InvarianceTest(found[0], None, len(found))


def _absent_somewhere(weights: Floats, precisions: Floats) -> bool:
    """Tests whether some domain shows an edge to be absent, and not merely lacks evidence of it.

    The domains must disagree, and one must be in line with no effect while it rules out half of
    the effect that the others find. `weights` is [domain, k], and `precisions` [domain, k, k].
    """

    def distance(to: Floats) -> Floats:
        return np.einsum("ei,eij,ej->e", weights - to, precisions, weights - to)

    size, pulls = weights.shape[1], precisions @ weights[..., None]
    ridge = 1e-9 * np.eye(size)
    others = np.linalg.solve(precisions.sum(0) - precisions + ridge, pulls.sum(0) - pulls)[..., 0]
    differs = heterogeneity(weights, precisions).p_value < 1e-3
    nothing = distance(0 * weights)
    absent = chdtrc(size, nothing) > chdtrc(1, _EVIDENT**2)
    return bool(differs and (absent & (distance(others / 2) - nothing > 4)).any())


def _varies_enough(y: Floats) -> bool:
    """A few events of a rare outcome are too few for a standard error."""
    return bool(np.sum(y != np.median(y)) >= min(_FEWEST_EVENTS, len(y) / 4))


def private_edges(model: Model) -> Edges:
    """Finds the edges whose weight differs between domains and is zero in one (Theorem 1)."""
    table, terms = model.scaled.table, model.families.terms
    private = np.zeros_like(table.allowed)
    for node, chosen in enumerate(model.chosen):
        (parents, columns), rows = terms.layout(chosen), table.observed(node)
        y, X = table.columns[node].response, terms.design[columns]
        parts = [rows[part] for part in groups(table.sites(rows))]
        parts = [part for part in parts if len(part) > 3 * len(X) and _varies_enough(y[part])]
        if not parents or len(parts) < 2:
            continue
        fits = [regress(model, node, X[:, part], part) for part in parts]
        covariances = np.array([fit.covariance for fit in fits])
        for parent, _, own in parents:
            places = fits[0].places(list(own))
            weights = np.array([fit.parameters[places] for fit in fits])
            precisions = np.linalg.pinv(covariances[:, places[:, None], places], hermitian=True)
            private[node, parent] = _absent_somewhere(weights, precisions)
    return private & ~table.required
