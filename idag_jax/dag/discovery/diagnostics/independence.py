"""Likelihood-ratio tests of a graph: its independences, its colliders, and hidden common causes."""

import numpy as np

from idag_jax.dag.discovery.model.families import as_set
from idag_jax.dag.discovery.model.likelihoods import likelihood_ratio_test
from idag_jax.dag.discovery.model.problem import Edges, Rows
from idag_jax.dag.discovery.model.table import possible_edges
from idag_jax.dag.discovery.model.terms import SPLINE
from idag_jax.dag.discovery.search.fitted_dag import FittedDag

LEVEL = 0.01  # The significance level of every test.

_MAX_ROWS = 5000
_CANCELLING_P_VALUE = 0.02  # Above it, two paths count as cancelling each other.


def rows_to_test(model: FittedDag, *nodes: int) -> Rows:
    """Returns a limited number of evenly spaced rows, in which no experiment set `nodes`."""
    untouched = model.table.intervened[:, nodes].sum(1) == 0
    rows = np.flatnonzero(untouched[model.table.domain] | ~untouched.any())
    return rows[:: -(-len(rows) // _MAX_ROWS)].copy()


def _confounded(model: FittedDag, among: Edges) -> tuple[Edges, Edges]:
    """Finds edges a → b that stand for a hidden cause, and edges x → b that only make up for that.

    If x causes a, and a shares a hidden cause with b, a DAG needs both a → b and an x → b that
    cancels the path through a exactly. Then b depends on a only through a's residual. Only the
    edges a → b in `among` are tried.
    """
    edges, required, up_to = model.edges, model.table.required, model.terms.up_to
    confounded, spurious = np.zeros_like(edges), np.zeros_like(edges)
    for b, a in np.argwhere(among & ~required & (edges.astype("f") @ edges.T > 0)).tolist():
        if len(rows := rows_to_test(model, a, b)) < 50:
            continue
        a_terms, b_terms = model.chosen[a], model.chosen[b]
        a_noise = model.regress(a, model.regressors(a, a_terms, rows), rows).optimum.residuals
        a_noise = a_noise / (a_noise.std() or 1)
        without_a = b_terms & ~up_to[a][-1]
        full = np.vstack([model.regressors(b, without_a | a_terms, rows), a_noise])
        full_loss = model.regress(b, full, rows).loss
        if full_loss > model.regress(b, model.regressors(b, b_terms, rows), rows).loss + 4:
            continue
        for x in np.flatnonzero(edges[a] & edges[b] & ~required[b]):
            X = np.vstack([model.regressors(b, without_a & ~up_to[x][-1], rows), a_noise])
            gain = model.regress(b, X, rows).loss - full_loss
            freedom = (len(full) - len(X)) * len(model.table.columns[b].regressors)
            if likelihood_ratio_test(gain, freedom) > _CANCELLING_P_VALUE:
                confounded[b, a] = spurious[b, x] = True
    return confounded & ~spurious, spurious


def hidden_causes(model: FittedDag) -> tuple[FittedDag, Edges, Edges]:
    """Looks for hidden common causes in a DAG, or in an equivalent one with one edge reversed.

    Only edges between two parents of a third variable are reversed.

    Returns:
        The DAG in which any were found, its confounded edges, and the edges that make up for those.
    """
    edges = model.edges
    confounded, spurious = _confounded(model, edges)
    if not confounded.any():
        for effect, cause in np.argwhere(model.reversible & (edges.T.astype("f") @ edges > 0)):
            flipped = edges.copy()
            flipped[effect, cause], flipped[cause, effect] = False, True
            other, ends = model.with_edges(flipped), np.isin(range(len(edges)), (effect, cause))
            if (result := _confounded(other, flipped & (ends | ends[:, None])))[0].any():
                return other, *result
    return model, confounded, spurious


def check_independences(model: FittedDag) -> tuple[float, int, Edges]:
    """Tests the local Markov property: given its parents, a node depends on no non-descendant.

    Pairs with a forbidden edge are not tested.

    Returns:
        The Bonferroni-corrected p-value, the number of tests, and the pairs that fail.
    """
    table, terms, p_values = model.table, model.terms, np.ones(model.edges.shape)
    tested = possible_edges(table.columns) & table.allowed & table.allowed.T
    tested &= ~model.edges & ~model.descendants.T
    for node, chosen in enumerate(model.chosen):
        mechanism = model.families.mechanism(node)
        fit, freedom = mechanism.fit(chosen), np.maximum(model.families.num_weights(node), 1)
        approximate = likelihood_ratio_test(fit.loss - fit.neighbour_losses(), freedom)
        for other in np.flatnonzero(tested[node]):
            tier = int(approximate[other].argmin())
            if (p_value := approximate[other, tier]) < LEVEL:  # Confirm it by a real fit.
                gain = fit.loss - mechanism.fit(chosen | terms.up_to[other][tier]).loss
                p_value = likelihood_ratio_test(gain, freedom[other, tier])
            p_values[node, other] = p_value * (terms.has_tier[other].sum() - 1)
    count = int(tested.sum())
    corrected = p_values * max(count, 1)
    return min(float(corrected.min()), 1), count, corrected < LEVEL


def evident_colliders(model: FittedDag, trusted: Edges) -> Edges:
    """Finds the `trusted` edges a → c ← b where a and b are clearly dependent once c is given."""
    edges, up_to = model.edges, model.terms.up_to
    evident, non_adjacent = np.zeros_like(edges), np.tril(~(edges | edges.T), -1)
    for c, parents in enumerate(edges & trusted):
        for a, b in np.argwhere(np.outer(parents, parents) & non_adjacent).tolist():
            if evident[c, a] and evident[c, b]:
                continue
            early, late = (b, a) if model.descendants[a, b] else (a, b)
            conditioned = model.chosen[late] | up_to[c][: SPLINE + 1][-1]
            conditioned |= as_set(edges[c] & ~model.descendants[:, late]) & ~(1 << early)
            fit = model.families.mechanism(late).fit(conditioned)
            freedom = np.maximum(model.families.num_weights(late)[early], 1)
            p_values = likelihood_ratio_test(fit.loss - fit.neighbour_losses()[early], freedom)
            evident[c, [a, b]] |= p_values.min() < LEVEL / 10
    return evident
