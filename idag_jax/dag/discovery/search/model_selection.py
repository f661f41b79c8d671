"""Chooses each variable's kind and scale, and whether to allow splines, and finds the DAG."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from idag_jax.dag.discovery.model import scales
from idag_jax.dag.discovery.model.families import as_set, members
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.table import Kind, TypedTable, possible_edges
from idag_jax.dag.discovery.model.terms import FINE_SPLINE, LINE, SPLINE, Terms
from idag_jax.dag.discovery.model.typed_families import TypedFamilies
from idag_jax.dag.discovery.search.fitted_dag import FittedDag
from idag_jax.dag.discovery.search.orderings import descendants, local_optima, topological_order

Mechanisms = Literal["auto", "linear", "curves"]

MAX_ROWS = 20_000  # For every fit that cannot work from covariances alone.

_MAX_NEIGHBOURS = 10
_WEAK_CORRELATION = 0.5
_CLEAR_GAIN = 0.1  # Of a spline over a line, in the log-likelihood of a row.
_MAX_COVARIANCE_ENTRIES = 5e7
_CATEGORICAL_PENALTY = 0.02  # For each row, on taking numbers for the names of categories.


def _top_tier(table: TypedTable) -> int:
    """Returns the finest splines that the rows can support, and that memory can hold."""
    rows, size = len(table.domain), len(table.columns)
    covariances = len(table.intervened) + 2 if table.may_vary else 1
    for tier, min_rows, width in ((FINE_SPLINE, 500, 13), (SPLINE, 50, 5)):
        if rows >= min_rows and covariances * (size * width) ** 2 <= _MAX_COVARIANCE_ENTRIES:
            return tier
    return LINE


def fit_linear(table: TypedTable, edges: Edges, prune: bool = False) -> FittedDag:
    """Fits linear mechanisms to a DAG. `prune` drops edges that gain less than their penalty."""
    families, parents = TypedFamilies(table, Terms(table, LINE)), enumerate(map(as_set, edges))
    if prune:
        return FittedDag(families, (families.best_parents(n, p, p)[0] for n, p in parents))
    return FittedDag(families, (families.best_tiers(n, p)[0] for n, p in parents))


def _unconstrained(table: TypedTable) -> TypedFamilies:
    """Returns a scorer in which any variable may explain any other, by a line or a spline."""
    allowed = possible_edges(table.columns)
    table = dataclasses.replace(table, allowed=allowed, required=np.zeros_like(allowed))
    return TypedFamilies(table, Terms(table, min(_top_tier(table), SPLINE)))


def _neighbours(families: TypedFamilies, node: int) -> list[int]:
    """Returns the variables that predict one best, whether they are causes or effects."""
    lines = families.terms.lines
    predictors = families.best_parents(node, 0, lines)[0] & lines
    loss_without = families.mechanism(node).fit(predictors).neighbour_losses()[:, 0]
    return sorted(members(predictors), key=lambda other: -loss_without[other])[:_MAX_NEIGHBOURS]


def _choose_kinds(table: TypedTable) -> TypedTable:
    """Gives each column of few numbers the kind with the lowest BIC, given all the others."""
    if not any(column.other_kinds for column in table.columns):
        return table
    families = _unconstrained(table)

    def cost(node: int, kind: Kind) -> float:
        trial = families.with_table(families.table.with_column(node, kind=kind))
        intercepts = 2 if kind == "count" else trial.table.columns[node].num_levels - 1
        bic = trial.best_parents(node, 0, trial.terms.lines)[1] + trial.weight_penalty * intercepts
        return bic + (kind == "categorical") * _CATEGORICAL_PENALTY * len(table.domain)

    for node, column in enumerate(table.columns):
        if column.other_kinds:
            kind = min((column.kind, *column.other_kinds), key=functools.partial(cost, node))
            table = table.with_column(node, kind=kind, other_kinds=())
    return table


def preprocess(table: TypedTable, mechanisms: Mechanisms, rng: np.random.Generator) -> TypedTable:
    """Chooses the kinds and scales, and drops outliers.

    A table that needs any of this is cut to `MAX_ROWS` rows.
    """
    nodes = [] if mechanisms == "linear" else scales.non_normal(table)
    if not nodes and all(column.kind == "continuous" for column in table.columns):
        return table
    table = _choose_kinds(scales.ranked(table.subsample(MAX_ROWS, rng), nodes))
    if nodes:
        families = _unconstrained(table)
        neighbours = {node: _neighbours(families, node) for node in nodes}
        for _ in range(2):
            table = scales.rescaled(scales.without_outliers(table, neighbours), neighbours)
        for node, column in enumerate(table.columns):
            table = table.with_column(node, non_gaussian=scales.has_density(column.values))
    return table


def _splines_help(table: TypedTable, edges: Edges, rng: np.random.Generator) -> bool:
    """Chooses splines on two thirds of the rows, and tests on the rest whether they beat lines."""
    order, held_out = rng.permutation(len(table.domain)), np.zeros(len(table.domain), bool)
    for domain in np.unique(table.domain):
        held_out[order[table.domain[order] == domain][2::3]] = True
    terms = Terms(table, _top_tier(table))
    families, gains = TypedFamilies(table, terms, np.flatnonzero(~held_out)), []
    # A line hardly fits a U, so such an edge's direction is chance, and its reverse is tried too.
    lines = terms.linear
    weak = edges.T & table.allowed & (np.abs(lines @ lines.T) < _WEAK_CORRELATION * len(order))

    def held_out_gains(node: int, simpler: int, richer: int) -> Floats:
        rows, mechanism = table.observational_rows(node), families.mechanism(node)
        test = rows[held_out[rows]], table.domain_codes(rows)[held_out[rows]]
        return mechanism.fit(simpler).row_losses(*test) - mechanism.fit(richer).row_losses(*test)

    for node, downstream in enumerate(descendants(edges).T):
        parents = as_set(edges[node])
        for flipped in {0, as_set(weak[node])}:
            curved, _ = families.best_parents(node, parents, as_set(~downstream) | flipped)
            if terms.has_spline(curved):
                straight = parents | curved & (terms.lines | terms.by_domain)
                gain = held_out_gains(node, straight, curved)
                if not flipped:
                    gains.append((gain.sum(), len(gain) * gain.var()))
                elif gain.mean() > max(
                    held_out_gains(node, straight & ~flipped, straight).mean(), _CLEAR_GAIN
                ):
                    return True
    total, variance = np.sum(np.reshape(gains, (-1, 2)), 0)
    return bool(total > 2 * np.sqrt(variance) or any(g > 3 * np.sqrt(v) for g, v in gains))


def best_model(
    table: TypedTable, edges: Edges, mechanisms: Mechanisms, rng: np.random.Generator
) -> FittedDag:
    """Searches on from `edges`, the best linear Gaussian DAG, with each variable's likelihood."""

    def search(
        table: TypedTable, tier: int, start: Edges, orders: Sequence[list[int]]
    ) -> FittedDag:
        families = TypedFamilies(table, Terms(table, tier))
        best, *others = local_optima(families, [topological_order(start), *orders], rng)
        return FittedDag(families, best.parent_sets, [other.order for other in others])

    def random_orders() -> list[list[int]]:
        return [rng.permutation(len(edges)).tolist() for _ in range(2 if len(edges) <= 30 else 0)]

    gaussian = all(c.kind == "continuous" and not c.non_gaussian for c in table.columns)
    if gaussian and not table.may_vary and not table.intervened.any():
        model = fit_linear(table, edges, prune=True)  # The score differs only by a higher penalty.
    else:
        model = search(table, LINE, edges, random_orders())
    if mechanisms == "linear" or (tier := _top_tier(table)) == LINE:
        return model
    table = table.subsample(MAX_ROWS, rng)
    if mechanisms == "auto" and not _splines_help(table, model.edges, rng):
        return model
    model = search(table, tier, model.edges, random_orders())
    # A variable is additive in its parents, and need not be in its children.
    parents = {n: np.flatnonzero(model.edges[n]).tolist() for n in scales.non_normal(table)}
    rescaled = scales.rescaled(table, parents)
    if all(rescaled.columns[n].scale == table.columns[n].scale for n in parents):
        return model
    return search(rescaled, tier, model.edges, model.other_orders)
