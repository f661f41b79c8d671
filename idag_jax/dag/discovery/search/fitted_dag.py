"""A DAG with a fitted mechanism for each variable."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.families import as_set
from idag_jax.dag.discovery.model.problem import Edges, Floats, Rows
from idag_jax.dag.discovery.model.table import indicators
from idag_jax.dag.discovery.model.typed_families import TypedFamilies
from idag_jax.dag.discovery.search.equivalence import representative, settled_edges
from idag_jax.dag.discovery.search.orderings import as_edges, descendants


class FittedDag:
    """A DAG with its mechanisms.

    Attributes:
        chosen: Each variable's set of terms.
        other_orders: The orderings at which the search ended from its other starts.
        descendants: [i, j]: whether i is j or descends from it.
        varies: Whether each variable's mechanism differs between domains.
        costs: Each variable's negative log-likelihood plus its BIC penalty.
    """

    def __init__(
        self, families: TypedFamilies, chosen: Iterable[int], other_orders: Sequence[list[int]] = ()
    ) -> None:
        self.families, self.table, self.terms = families, families.table, families.terms
        self.chosen, self.other_orders = tuple(chosen), other_orders
        self.edges = as_edges(self.chosen)
        self.descendants = descendants(self.edges)
        scores = [families.fit(node, terms) for node, terms in enumerate(self.chosen)]
        self.varies = np.array([score.varies for score in scores])
        self.costs = [score.costs[0] for score in scores]

    def with_edges(self, edges: Edges) -> "FittedDag":
        """Returns the model of another DAG. Only variables whose parents differ are refitted."""
        chosen = list(self.chosen)
        for node in np.flatnonzero((edges != self.edges).any(1)).tolist():
            chosen[node] = self.families.best_tiers(node, as_set(edges[node]))[0]
        return FittedDag(self.families, chosen, self.other_orders)

    @functools.cached_property
    def reversible(self) -> Edges:
        """The edges that score about as well the other way round, with all others kept."""
        edges, families = self.edges, self.families
        reversible = edges & self.table.allowed.T & ~self.table.required
        reversible &= self.descendants.astype("f") @ edges == 1  # No other path joins the two.
        for effect, cause in np.argwhere(reversible).tolist():
            cost = families.best_tiers(effect, as_set(edges[effect]) ^ 1 << cause)[1]
            cost += families.best_tiers(cause, as_set(edges[cause]) | 1 << effect)[1]
            current = self.costs[effect] + self.costs[cause]
            reversible[effect, cause] = cost < current + families.edge_penalty
        return reversible

    def canonical(self, known: Edges) -> "FittedDag":
        """Orients the unsettled edges by convention, unless they clearly fit better as they are."""
        sink = self.table.target if self.varies.any() else None
        settled = settled_edges(self.edges, known, self.varies) & ~self.reversible
        other = self.with_edges(representative(self.edges, settled, sink))
        return other if sum(other.costs) < sum(self.costs) + self.families.edge_penalty else self

    def regressors(self, node: int, terms: int, rows: Rows) -> Floats:
        """Returns the columns of some terms, with domain indicators if the mechanism varies."""
        X = self.terms.regressors(terms, rows)
        return np.vstack([X, indicators(self.table.domain_codes(rows))]) if self.varies[node] else X

    def regress(self, node: int, X: Floats, rows: Rows, **options: Any) -> likelihoods.GlmFit:
        """Regresses a variable on X in some rows. `options` go to `likelihoods.fit`."""
        column = self.table.columns[node]
        return likelihoods.fit(column.kind, X, column.response[rows], column.num_levels, **options)
