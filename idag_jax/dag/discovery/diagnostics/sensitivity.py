"""A sensitivity analysis of each edge: could a wrong assumption of the model explain it?

The bootstrap measures sampling error alone: an edge that makes up for a wrong assumption returns in
every resample. So each edge must also survive adjusting for products of its effect's other parents,
and an allowance for their measurement error. Where the model fails a test, it must survive other
adjustment sets too.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtrc, ndtr

from idag_jax.dag.discovery.diagnostics.independence import LEVEL, rows_to_test
from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.problem import Floats, Rows
from idag_jax.dag.discovery.model.table import standardised
from idag_jax.dag.discovery.model.terms import LINE, SPLINE
from idag_jax.dag.discovery.search.fitted_dag import FittedDag

_MAX_ADJUSTED = 8
_RESIDUAL_CONFOUNDING = 0.1  # The share of a correlation that adjusting for noisy variables leaves.
_MAX_BIAS = 0.12  # As a partial correlation.
_ROWS_PER_REGRESSOR = 10


def _products(model: FittedDag, nodes: Sequence[int], rows: Rows) -> Iterator[tuple[int, Floats]]:
    """Yields each pair of variables as a set, with their product and that of their tanh."""
    nodes = nodes[:_MAX_ADJUSTED]
    if len(rows) >= _ROWS_PER_REGRESSOR * len(nodes) * (len(nodes) + 3):
        lines = model.terms.linear[np.ix_(np.array(nodes, int), rows)]
        forms = np.stack([lines, np.tanh(lines)], 1)
        for (a, first), (b, second) in itertools.combinations(zip(nodes, forms, strict=True), 2):
            yield 1 << a | 1 << b, first * second


def interaction_strength(model: FittedDag, node: int) -> float:
    """Returns a variable's partial correlation with its parents' products, or 0 if insignificant.

    It adjusts for curves of each parent and of their sum, so that a slightly wrong scale is no
    interaction. The score test is the robust one, which heavy tails do not fool.
    """
    rows, parents = rows_to_test(model, node), np.flatnonzero(model.edges[node]).tolist()
    if not (pairs := [product for _, product in _products(model, parents, rows)]):
        return 0.0
    products, X = np.vstack(pairs), model.regressors(node, model.chosen[node], rows)
    predictor = standardised(model.regress(node, X, rows).weights @ X)
    lines = np.vstack([model.terms.linear[np.ix_(np.array(parents), rows)], predictor])
    X = np.vstack([X, standardised(np.vstack([lines**2, np.tanh(lines) ** 2, np.tanh(lines)]))])
    additive = model.regress(node, X, rows)
    scores = additive.optimum.residuals[:, None] * likelihoods.residuals(X, products.T).T
    scores = scores.reshape(-1, len(rows))
    statistic = scores.sum(1) @ np.linalg.lstsq(scores.T, np.ones(len(rows)))[0]
    if chdtrc(len(scores), max(statistic, 0)) * len(model.edges) >= LEVEL:
        return 0.0
    gain = additive.loss - model.regress(node, np.vstack([X, products]), rows).loss
    return float(np.sqrt(1 - np.exp(-max(2 * gain - len(scores), 0) / len(rows))))


def _survival_probability(
    model: FittedDag, effect: int, cause: int, others: list[int] | None, bias: float
) -> float:
    """Returns the probability that the edge's gain in likelihood exceeds its BIC penalty.

    The gain is that of the edge's partial correlation given the other parents, less `bias`. Given
    `others`, it is that of the smallest one that a greedy search over them and the parents finds.
    """
    terms, rows = model.terms, rows_to_test(model, effect)
    parents = [node for node in np.flatnonzero(model.edges[effect]).tolist() if node != cause]
    pool = parents + (others or [])[: max(_MAX_ADJUSTED - len(parents), 0)]

    def columns(node: int, min_tier: int) -> Floats:
        in_model = model.chosen[effect] & terms.up_to[node][-1]
        return terms.regressors(in_model | terms.up_to[node][: min_tier + 1][-1], rows)

    # Each block of regressors comes with the set of the variables that it is made of.
    blocks = [(0, model.regressors(effect, 0, rows)), *((1 << n, columns(n, SPLINE)) for n in pool)]
    blocks += _products(model, pool, rows)
    Y, X = columns(effect, LINE), columns(cause, LINE)
    joint = standardised(np.vstack([Y, X, *(block for _, block in blocks)]))
    covariance = joint @ joint.T / len(rows) + 1e-8 * np.eye(len(joint))
    made_of, k, ends = [nodes for nodes, block in blocks for _ in block], len(Y), len(Y) + len(X)

    def correlation(adjusted: int) -> float:
        """Returns √(1 − Wilks's Λ), which for two numbers is the partial correlation's size."""
        Z = [ends + i for i, nodes in enumerate(made_of) if not nodes & ~adjusted]
        cross = covariance[Z, :ends]
        C = covariance[:ends, :ends] - cross.T @ np.linalg.solve(covariance[np.ix_(Z, Z)], cross)
        of_both, of_y, of_x = (np.linalg.slogdet(m)[1] for m in (C, C[:k, :k], C[k:, k:]))
        return float(np.sqrt(max(1 - np.exp(of_both - of_y - of_x), 0)))

    adjusted = sum(1 << node for node in parents)
    lowest = correlation(adjusted)
    corrected = lowest - _RESIDUAL_CONFOUNDING * max(correlation(0) - lowest, 0)
    while pool and others is not None:
        lower, adjusted = min((correlation(adjusted ^ 1 << n), adjusted ^ 1 << n) for n in pool)
        if lower >= lowest:
            break
        lowest = lower
    z = np.sqrt(len(model.families.mechanism(effect).data.rows)) * (min(lowest, corrected) - bias)
    return float(ndtr(z - np.sqrt(2 * model.families.penalty(len(Y) * len(X)))))


def max_confidence(model: FittedDag, misspecified: np.ndarray, interactions: Floats) -> Floats:
    """Returns an upper bound on each edge's confidence: from ½ if it is explained away, to 1."""
    edges, lines, bounds = model.edges, model.terms.linear, np.ones(model.edges.shape)
    adjacent, closeness = edges | edges.T, np.abs(lines @ lines.T)
    for effect, cause in np.argwhere(edges & ~model.table.required).tolist():
        others = None
        if misspecified[effect] or misspecified[cause]:
            usable = (adjacent[effect] | adjacent[cause]) & ~model.descendants[:, effect]
            ranked = np.argsort(-closeness[effect] * closeness[cause], kind="stable")
            others = ranked[usable[ranked] & ~edges[effect, ranked]].tolist()
        bias = min(max(interactions[effect], interactions[cause]) / 2, _MAX_BIAS)
        bounds[effect, cause] = (1 + _survival_probability(model, effect, cause, others, bias)) / 2
    return bounds
