"""Looks for another explanation of each edge, outside the model that found it.

Resampling measures chance alone: an edge that makes up for a wrong assumption returns in every
resample. So each edge must also survive the products of its effect's other parents, and an
allowance for their being measured with error. Where the model is seen to be wrong, it must survive
other choices of what is held fixed too.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtrc, ndtr

from idag_jax.dag.discovery.diagnostics import checks
from idag_jax.dag.discovery.model.likelihoods import with_ones
from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Rows, indicators, standardised
from idag_jax.dag.discovery.search.model_choice import Model, descendants

_MOST_HELD = 8
_LEFT_BY_ERROR = 0.1  # The share of a correlation that may outlast holding noisy variables fixed.
_MOST_DOUBT = 0.12  # As a partial correlation.
_ROWS_FOR_A_COLUMN = 10


def _products(model: Model, nodes: Sequence[int], rows: Rows) -> Iterator[tuple[int, Floats]]:
    """Yields each pair of variables as a set, with their product and a bounded product."""
    terms, nodes = model.families.terms, nodes[:_MOST_HELD]
    if len(rows) >= _ROWS_FOR_A_COLUMN * len(nodes) * (len(nodes) + 3):
        lines = terms.design[np.ix_(terms.index[list(nodes), 0], rows)]
        forms = np.stack([lines, np.tanh(lines)], 1)
        for (a, first), (b, second) in itertools.combinations(zip(nodes, forms, strict=True), 2):
            yield 1 << a | 1 << b, first * second


def misfit(model: Model, node: int) -> float:
    """Returns a variable's partial correlation with its parents' products, or 0 if chance.

    Curves of each parent and of their sum are held fixed, so that a scale a little off is no
    misfit. The score test is the robust one, which heavy tails do not fool.
    """
    rows, parents = checks.rows_for(model, node), np.flatnonzero(model.edges[node]).tolist()
    added = [product for _, product in _products(model, parents, rows)]
    if not added:
        return 0.0
    terms, products = model.families.terms, np.vstack(added)
    X = checks.regressors(model, node, model.chosen[node], rows)
    sums = standardised(checks.regress(model, node, X, rows).weights @ X)
    lines = np.vstack([terms.design[np.ix_(terms.index[parents, 0], rows)], sums])
    X = np.vstack([X, standardised(np.vstack([lines**2, np.tanh(lines) ** 2, np.tanh(lines)]))])
    without, with_them = (checks.regress(model, node, x, rows) for x in (X, np.vstack([X, *added])))
    design = with_ones(X).T
    new = products - (design @ np.linalg.lstsq(design, products.T)[0]).T
    scores = (without.at.residuals[:, None] * new).reshape(-1, len(rows))
    statistic = scores.sum(1) @ np.linalg.lstsq(scores.T, np.ones(len(rows)))[0]
    if chdtrc(len(scores), max(statistic, 0)) * len(model.edges) >= checks.LEVEL:
        return 0.0
    gain = max(2 * (without.loss - with_them.loss) - len(scores), 0)
    return float(np.sqrt(1 - np.exp(-gain / len(rows))))


class _Adjuster:
    """Computes how strongly an effect depends on a cause, with some of a pool held fixed."""

    def __init__(self, model: Model, effect: int, cause: int, pool: list[int]) -> None:
        terms, chosen, rows = (
            model.families.terms,
            model.chosen[effect],
            checks.rows_for(model, effect),
        )

        def columns(node: int, tier: int) -> Floats:
            own = chosen & terms.up_to[node][-1] | terms.up_to[node][: tier + 1][-1]
            return terms.design[np.ix_(terms.layout(own)[1], rows)]

        ends = [columns(effect, 1), columns(cause, 1)]
        varies = model.families.fit(effect, chosen).varies
        blocks = [(0, indicators(model.scaled.table.sites(rows)))] if varies else []
        blocks += [*((1 << n, columns(n, 2)) for n in pool), *_products(model, pool, rows)]
        X = standardised(np.vstack([*ends, *(block for _, block in blocks)]))
        self.covariance = X @ X.T / len(rows) + 1e-8 * np.eye(len(X))
        self.outputs, self.ends = len(ends[0]), len(ends[0]) + len(ends[1])
        self.needs = [nodes for nodes, block in blocks for _ in block]

    def correlation(self, held: int) -> float:
        """Returns √(1 − Wilks's Λ), which for two numbers is the partial correlation's size."""
        kept = [self.ends + i for i, nodes in enumerate(self.needs) if not nodes & ~held]
        whole, ends, k = self.covariance, self.ends, self.outputs
        across = whole[kept, :ends]
        left = whole[:ends, :ends] - across.T @ np.linalg.solve(whole[np.ix_(kept, kept)], across)
        both, effect, cause = (np.linalg.slogdet(m)[1] for m in (left, left[:k, :k], left[k:, k:]))
        return float(np.sqrt(max(1 - np.exp(both - effect - cause), 0)))


def _survival(
    model: Model, effect: int, cause: int, others: list[int] | None, doubt: float
) -> float:
    """Returns the chance that an edge still pays its charge.

    `others` may be held fixed too, and `doubt` is taken off the partial correlation.
    """
    parents = [node for node in np.flatnonzero(model.edges[effect]).tolist() if node != cause]
    pool = parents + (others or [])[: max(_MOST_HELD - len(parents), 0)]
    adjuster, held = _Adjuster(model, effect, cause, pool), sum(1 << node for node in parents)
    least = adjuster.correlation(held)
    allowed = least - _LEFT_BY_ERROR * max(adjuster.correlation(0) - least, 0)
    while pool and others is not None:
        found, held = min((adjuster.correlation(held ^ 1 << n), held ^ 1 << n) for n in pool)
        if found >= least:
            break
        least = found
    weights = adjuster.outputs * (adjuster.ends - adjuster.outputs)
    charge = model.families.per_edge + model.families.per_weight * (weights - 1)
    rows = len(model.families.mechanism(effect).sample.rows)
    return float(ndtr(np.sqrt(rows) * (min(least, allowed) - doubt) - np.sqrt(2 * charge)))


def ceilings(model: Model, wrong: np.ndarray, misfits: Floats) -> Floats:
    """Returns the most confidence that each edge may have: from ½ if explained away, to 1.

    `wrong` marks the variables at which the model is seen to be wrong.
    """
    edges, terms, found = model.edges, model.families.terms, np.ones(model.edges.shape)
    near, below, lines = edges | edges.T, descendants(edges), terms.design[terms.index[:, 0]]
    closeness = np.abs(lines @ lines.T)
    for effect, cause in np.argwhere(edges & ~model.scaled.table.required).tolist():
        others = None
        if wrong[effect] or wrong[cause]:
            free = (near[effect] | near[cause]) & ~below[:, effect] & ~edges[effect]
            ranked = np.argsort(-closeness[effect] * closeness[cause], kind="stable")
            others = ranked[free[ranked]].tolist()
        doubt = min(max(misfits[effect], misfits[cause]) / 2, _MOST_DOUBT)
        found[effect, cause] = (1 + _survival(model, effect, cause, others, doubt)) / 2
    return found
