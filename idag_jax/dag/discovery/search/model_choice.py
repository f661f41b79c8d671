"""Chooses each variable's kind and scale, and whether to allow curves, and searches for the DAG."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from idag_jax.dag.discovery.model import scales
from idag_jax.dag.discovery.model.families import as_set, members
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.scales import Scaled
from idag_jax.dag.discovery.model.table import Table
from idag_jax.dag.discovery.model.terms import CURVE, FINE, LINE, Terms
from idag_jax.dag.discovery.model.typed_families import TypedFamilies
from idag_jax.dag.discovery.search.orderings import Ordering, topological_order

Mechanisms = Literal["auto", "linear", "curves"]

MOST_ROWS = 20_000
"""For all that reads the rows again and again."""

_MOST_NEIGHBOURS = 10
_WEAK_LINE = 0.5  # As a correlation.
_CLEAR_CURVE = 0.1  # In the log-likelihood of a row.
_MOST_ENTRIES = 5e7  # In the covariances of the regressors.
_CATEGORIES_MARGIN = 0.02  # For each row, before numbers are taken for names.


@dataclass(frozen=True)
class Model:
    """Holds a DAG with its mechanisms."""

    scaled: Scaled
    families: TypedFamilies
    chosen: tuple[int, ...]
    """Each variable's set of terms."""
    other_orders: tuple[list[int], ...] = ()
    """Where the search ended from its other starts."""

    @property
    def edges(self) -> Edges:
        return as_edges(self.chosen)

    @property
    def varies(self) -> np.ndarray:
        return np.array([self.families.fit(*family).varies for family in enumerate(self.chosen)])

    @property
    def cost(self) -> float:
        return sum(self.families.fit(*family).costs[0] for family in enumerate(self.chosen))

    @property
    def is_curved(self) -> bool:
        terms = self.families.terms
        return any(chosen & ~terms.lines & ~terms.site for chosen in self.chosen)

    def reversible(self) -> Edges:
        """Finds the edges that fit about as well the other way round, with all others kept."""
        edges, families = self.edges, self.families
        parents, below = [as_set(row) for row in edges], descendants(edges)
        found = edges & self.scaled.table.allowed.T & ~self.scaled.table.required
        found &= below.astype("f") @ edges == 1  # There is no other path between the two.
        for effect, cause in np.argwhere(found).tolist():
            now = sum(families.fit(node, self.chosen[node]).costs[0] for node in (effect, cause))
            turned = families.best_terms(effect, parents[effect] ^ 1 << cause)[1]
            turned += families.best_terms(cause, parents[cause] | 1 << effect)[1]
            found[effect, cause] = turned < now + families.per_edge
        return found

    def with_edges(self, edges: Edges) -> "Model":
        """Refits the variables whose parents differ."""
        same = (edges == self.edges).all(1)
        chosen = tuple(
            own if same[node] else self.families.best_terms(node, as_set(edges[node]))[0]
            for node, own in enumerate(self.chosen)
        )
        return dataclasses.replace(self, chosen=chosen)


def as_edges(chosen: Sequence[int]) -> Edges:
    edges = np.zeros((len(chosen),) * 2, bool)
    for node, terms in enumerate(chosen):
        edges[node, members(terms & (1 << len(chosen)) - 1)] = True
    return edges


def descendants(edges: Edges) -> Edges:
    """Returns [i, j]: whether i is j or descends from it."""
    reached = np.eye(len(edges), dtype=bool)
    for node in topological_order(edges, range(len(edges))):
        reached[node] |= reached[edges[node]].any(0)
    return reached


def finest_tier(table: Table) -> int:
    """Returns the finest curves that the rows can support, and memory can hold."""
    rows, size = len(table.domain), len(table.columns)
    covariances = len(table.intervened) + 2 if table.may_vary else 1
    for tier, fewest_rows, width in ((FINE, 500, 13), (CURVE, 50, 5)):
        if rows >= fewest_rows and covariances * (size * width) ** 2 <= _MOST_ENTRIES:
            return tier
    return LINE


def families_of(scaled: Scaled, tiers: int) -> TypedFamilies:
    return TypedFamilies(scaled.table, Terms(scaled.table, scaled.given, tiers))


def linear_model(scaled: Scaled, edges: Edges) -> Model:
    families = families_of(scaled, LINE)
    chosen = (families.best_terms(node, as_set(row))[0] for node, row in enumerate(edges))
    return Model(scaled, families, tuple(chosen))


def _unconstrained(scaled: Scaled) -> TypedFamilies:
    """Returns families in which any variable may explain any other, by a line or a curve."""
    varies = np.array([column.varies for column in scaled.table.columns])
    allowed = np.outer(varies, varies) & ~np.eye(len(varies), dtype=bool)
    table = dataclasses.replace(scaled.table, allowed=allowed, required=allowed & False)
    return families_of(scaled._replace(table=table), min(finest_tier(table), CURVE))


def _neighbours(families: TypedFamilies, node: int) -> list[int]:
    """Returns the variables that predict one best, whether they are causes or effects."""
    found = members(families.best_parents(node, 0, lines := families.terms.lines)[0] & lines)
    gains = families.mechanism(node).fit(as_set(np.isin(range(families.terms.size), found)))
    return sorted(found, key=(-gains.neighbours()[:, 0]).__getitem__)[:_MOST_NEIGHBOURS]


def _with_kinds(table: Table, ranked: Scaled) -> Table:
    """Gives each column of few numbers the kind that has the lowest cost, given all the others."""
    undecided = [node for node, column in enumerate(table.columns) if column.other_kinds]
    if not undecided:
        return table
    families, columns = _unconstrained(ranked), list(table.columns)
    for node in undecided:
        options = []
        for kind in (columns[node].kind, *columns[node].other_kinds):
            column = dataclasses.replace(columns[node], kind=kind, other_kinds=())
            trial = families.with_column(node, column)
            cost = trial.best_parents(node, 0, families.terms.lines)[1]
            cost += trial.per_weight * (2 if kind == "count" else column.response.max())
            options.append(
                (cost + (kind == "categorical") * _CATEGORIES_MARGIN * len(table.domain), column)
            )
        columns[node] = min(options, key=lambda option: option[0])[1]
    return dataclasses.replace(table, columns=tuple(columns))


def prepared(table: Table, mechanisms: Mechanisms, rng: np.random.Generator) -> Scaled:
    """Settles the kinds and scales. Only a table of lines between numbers keeps all its rows."""
    nodes = [] if mechanisms == "linear" else scales.doubtful(table)
    if not nodes and all(column.kind == "continuous" for column in table.columns):
        return scales.as_given(table)
    table = table.take(table.at_most(MOST_ROWS, rng))
    scaled = scales.ranked(_with_kinds(table, scales.ranked(table, nodes)), nodes)
    if nodes:
        families = _unconstrained(scaled)
        neighbours = {node: _neighbours(families, node) for node in nodes}
        for _ in range(2):
            scaled = scales.rescaled(scales.without_outliers(scaled, neighbours), neighbours)
        scaled = scales.with_any_noise(scaled)
    return scaled


def improved(
    scaled: Scaled, tiers: int, starts: Iterable[Sequence[int]], rng: np.random.Generator
) -> Model:
    families, required = families_of(scaled, tiers), scaled.table.required
    found = [Ordering(families, topological_order(required, s)).improve(rng) for s in starts]
    best, *others = sorted(found, key=lambda ordering: ordering.cost)
    return Model(scaled, families, best.terms, tuple(other.order for other in others))


def _curves_help(scaled: Scaled, edges: Edges, rng: np.random.Generator) -> bool:
    """Chooses curves on some rows, and tests on the others whether they beat the graph's lines."""
    table, order = scaled.table, rng.permutation(len(scaled.table.domain))
    held = np.zeros(len(order), bool)
    for domain in np.unique(table.domain):
        held[order[table.domain[order] == domain][2::3]] = True
    terms = Terms(table, scaled.given, finest_tier(table))
    families, gains = TypedFamilies(table, terms, np.flatnonzero(~held)), []
    lines = terms.design[terms.index[:, 0]]
    # A line hardly fits a U, so its direction is chance: the curve may be in the edge's cause.
    weak = edges.T & table.allowed & (np.abs(lines @ lines.T) < _WEAK_LINE * lines.shape[1])

    def gain(node: int, plain: int, curved: int) -> Floats:
        rows, mechanism = table.observed(node), families.mechanism(node)
        tested = rows[held[rows]], table.sites(rows)[held[rows]]
        return np.subtract(*(mechanism.fit(own).losses(*tested) for own in (plain, curved)))

    for node, later in enumerate(descendants(edges).T):
        parents = as_set(edges[node])
        for turned in {0, as_set(weak[node])}:
            curved, _ = families.best_parents(node, parents, as_set(~later) | turned)
            if curved & ~terms.lines & ~terms.site:
                straight = parents | curved & (terms.lines | terms.site)
                own = gain(node, straight, curved)
                if not turned:
                    gains.append((own.sum(), len(own) * own.var()))
                elif own.mean() > max(
                    gain(node, straight & ~turned, straight).mean(), _CLEAR_CURVE
                ):
                    return True
    total, variance = np.sum(np.reshape(gains, (-1, 2)), 0)
    return bool(total > 2 * np.sqrt(variance) or any(g > 3 * np.sqrt(v) for g, v in gains))


def best_model(
    scaled: Scaled, edges: Edges, mechanisms: Mechanisms, rng: np.random.Generator
) -> Model:
    """Searches on from `edges`, the best linear DAG, with each variable's own likelihood."""
    table, size = scaled.table, len(edges)

    def starts(edges: Edges, restarts: int) -> list[list[int]]:
        drawn = (rng.permutation(size).tolist() for _ in range(restarts if size <= 30 else 0))
        return [topological_order(edges, range(size)), *drawn]

    numbers = all(column.kind == "continuous" for column in table.columns)
    gaussian = not any(column.any_noise for column in table.columns)
    if numbers and gaussian and not table.may_vary and not table.intervened.any():
        families = families_of(scaled, LINE)  # Only its higher charge can change anything.
        chosen = (families.best_parents(i, as_set(row), as_set(row)) for i, row in enumerate(edges))
        model = Model(scaled, families, tuple(terms for terms, _ in chosen))
    else:
        model = improved(scaled, LINE, starts(edges, 2), rng)
    if mechanisms == "linear" or finest_tier(table) == LINE:
        return model
    rows = table.at_most(MOST_ROWS, rng)
    scaled = Scaled(table.take(rows), scaled.given.take(rows), scaled.scales)
    if mechanisms == "auto" and not _curves_help(scaled, model.edges, rng):
        return model
    model = improved(scaled, finest_tier(table), starts(model.edges, 2), rng)
    # A variable is additive in its parents, and need not be in its children.
    parents = {n: np.flatnonzero(model.edges[n]).tolist() for n in scales.doubtful(scaled.given)}
    again = scales.rescaled(scaled, parents)
    if again.scales == scaled.scales:
        return model
    return improved(again, finest_tier(table), [*starts(model.edges, 0), *model.other_orders], rng)
