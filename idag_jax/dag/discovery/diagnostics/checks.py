"""Tests a graph against the data: its independences, its colliders, and signs of hidden causes."""

import numpy as np
from scipy.special import chdtrc

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.families import as_set
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.table import Rows, indicators
from idag_jax.dag.discovery.search.model_choice import Model, descendants

LEVEL = 0.01

_MOST_ROWS = 5000
_CANCELS = 0.02  # The p-value above which two paths count as cancelling.


def rows_for(model: Model, *nodes: int) -> Rows:
    """Returns evenly spaced rows, few enough to read for each edge, that no experiment touched."""
    table = model.scaled.table
    untouched = table.intervened[:, nodes].sum(1) == 0
    rows = np.arange(len(table.domain))
    rows = rows if untouched.all() or not untouched.any() else rows[untouched[table.domain]]
    return rows[:: -(-len(rows) // _MOST_ROWS)].copy()


def regressors(model: Model, node: int, terms: int, rows: Rows) -> Floats:
    """Returns the columns of some terms, and the domains' if the variable's mechanism varies."""
    design, table = model.families.terms, model.scaled.table
    X = design.design[np.ix_(design.layout(terms)[1], rows)]
    varies = model.families.fit(node, model.chosen[node]).varies
    return np.vstack([X, indicators(table.sites(rows))]) if varies else X


def regress(model: Model, node: int, X: Floats, rows: Rows) -> likelihoods.Fit:
    column = model.scaled.table.columns[node]
    return likelihoods.fit(column.kind, X, column.response[rows], int(column.response.max()) + 1)


def hidden_causes(model: Model, among: Edges) -> tuple[Edges, Edges]:
    """Finds edges a → b that stand for a hidden cause, and edges x → b that only make up for that.

    If x causes a, and a shares a hidden cause with b, a DAG needs both a → b and an x → b that
    cancels the path through a exactly. Then b depends on a only through a's residual. Only the
    edges a → b `among` some are tried.
    """
    edges, table, terms = model.edges, model.scaled.table, model.families.terms
    confounded, spurious = np.zeros_like(edges), np.zeros_like(edges)
    for b, a in np.argwhere(among & ~table.required & (edges.astype("f") @ edges.T > 0)).tolist():
        rows = rows_for(model, a, b)
        if len(rows) < 50:
            continue
        own, theirs = model.chosen[b], model.chosen[a]
        noise = regress(model, a, regressors(model, a, theirs, rows), rows).at.residuals
        noise = noise / (noise.std() or 1)
        others = own & ~terms.up_to[a][-1]
        free = np.vstack([regressors(model, b, others | theirs, rows), noise])
        least = regress(model, b, free, rows).loss
        if least > regress(model, b, regressors(model, b, own, rows), rows).loss + 4:
            continue
        for x in np.flatnonzero(edges[a] & edges[b] & ~table.required[b]):
            X = np.vstack([regressors(model, b, others & ~terms.up_to[x][-1], rows), noise])
            freedom = (len(free) - len(X)) * model.families.outputs(b)
            if chdtrc(freedom, max(2 * (regress(model, b, X, rows).loss - least), 0)) > _CANCELS:
                confounded[b, a] = spurious[b, x] = True
    return confounded & ~spurious, spurious


def test_independences(model: Model, excused: Edges) -> tuple[float, int, Edges]:
    """Tests each variable against each that is no parent or descendant, given its parents.

    Returns the p-value of the whole, the number of tests, and the pairs that fail.
    """
    families, edges = model.families, model.edges
    terms, chances = families.terms, np.ones(edges.shape)
    varies = np.array([column.varies for column in model.scaled.table.columns])
    tested = ~edges & ~descendants(edges).T & ~excused & ~excused.T & np.outer(varies, varies)
    tested[model.scaled.table.intervened.all(0)] = False
    for node, chosen in enumerate(model.chosen):
        mechanism = families.mechanism(node)
        fitted = mechanism.fit(chosen)
        freedom = np.maximum(terms.widths * families.outputs(node), 1)
        rough = chdtrc(freedom, np.maximum(2 * (fitted.loss - fitted.neighbours()), 0))
        for other in np.flatnonzero(tested[node]):
            tier = int(rough[other].argmin())
            chance = rough[other, tier]
            if chance < LEVEL:  # Close calls get the likelihood ratio itself.
                gain = fitted.loss - mechanism.fit(chosen | terms.up_to[other][tier]).loss
                chance = chdtrc(freedom[other, tier], max(2 * gain, 0))
            chances[node, other] = chance * (terms.offered[other].sum() - 1)
    count = int(tested.sum())
    return (
        min(float(chances.min()) * count, 1) if count else 1,
        count,
        chances * max(count, 1) < LEVEL,
    )


def evident_colliders(model: Model, sound: Edges) -> Edges:
    """Finds the `sound` edges a → c ← b where a and b are clearly dependent once c is given."""
    families, edges = model.families, model.edges
    terms, below = families.terms, descendants(edges)
    evident, apart = np.zeros_like(edges), ~(edges | edges.T)
    for c, row in enumerate(edges):
        for a, b in np.argwhere(
            np.tril(np.outer(row & sound[c], row & sound[c]) & apart, -1)
        ).tolist():
            if evident[c, a] and evident[c, b]:
                continue
            early, late = (b, a) if below[a, b] else (a, b)
            given = model.chosen[late] | terms.up_to[c][min(2, len(terms.up_to[c]) - 1)]
            given |= as_set(row) & ~as_set(below[:, late]) & ~(1 << early)
            mechanism = families.mechanism(late)
            fitted = mechanism.fit(given)
            freedom = np.maximum(terms.widths[early] * families.outputs(late), 1)
            gains = np.maximum(fitted.loss - fitted.neighbours()[early], 0)
            if chdtrc(freedom, 2 * gains).min() < LEVEL / 10:
                evident[c, [a, b]] = True
    return evident
