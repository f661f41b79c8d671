"""Puts a model's edges through every test, and says which stay and which are settled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from idag_jax.dag.discovery.diagnostics import checks, doubts
from idag_jax.dag.discovery.diagnostics.confidence import STEADY
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.search.equivalence import settled_edges
from idag_jax.dag.discovery.search.model_choice import Model

_EXPLAINED_AWAY = 0.51  # A ceiling that leaves an edge a 2% chance of paying its charge.

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class GraphTest:
    """Says whether the independences that a graph implies hold, and what else speaks against it."""

    p_value: float
    """The least p-value times the number of tests. The graph fails below 0.01."""
    tests: int
    failures: Pairs
    """The pairs that have no edge, yet are dependent given the first one's parents."""
    hidden_causes: Pairs
    """The pairs whose edge is explained better by a common cause that is not in the table."""
    not_additive: tuple[str, ...]
    """The variables that the products of their parents explain better."""
    explained_away: Pairs
    """The edges at those variables that were dropped, as no stronger than the model's error."""


class Verdict(NamedTuple):
    """Holds a model without the edges that only make up for hidden causes, and how it fared."""

    model: Model
    kept: Edges
    settled: Edges
    ceilings: Floats
    """On each edge's confidence."""
    test: GraphTest
    doubted: np.ndarray
    """The variables at which the model is seen to be wrong."""


def _pairs(edges: Edges, names: Sequence[str]) -> Pairs:
    once = edges & ~np.triu(edges.T)
    return tuple((names[i], names[j]) for i, j in np.argwhere(once))


def _hidden_causes(model: Model) -> tuple[Model, Edges, Edges]:
    """Looks in the equivalent DAGs too that differ by one edge, between two parents of a third."""
    edges = model.edges
    confounded, spurious = checks.hidden_causes(model, edges)
    if not confounded.any():
        for effect, cause in np.argwhere(model.reversible() & (edges.T.astype("f") @ edges > 0)):
            turned = edges.copy()
            turned[effect, cause], turned[cause, effect] = False, True
            other, ends = model.with_edges(turned), np.isin(range(len(edges)), (effect, cause))
            near = ends | ends[:, None]
            if (found := checks.hidden_causes(other, turned & near))[0].any():
                return other, *found
    return model, confounded, spurious


def judge(found: Model, known: Edges, may_drop: bool) -> Verdict:
    """Tests a model. The directions of `known` edges stay settled whatever the tests say."""
    table, nothing = found.scaled.table, np.zeros_like(known)
    names = [column.name for column in table.columns]
    found, confounded, spurious = _hidden_causes(found) if may_drop else (found, nothing, nothing)
    model = found.with_edges(found.edges & ~spurious)
    p_value, tests, failures = checks.test_independences(model, ~table.allowed)
    misfits = np.array([doubts.misfit(model, node) for node in range(len(names))])
    wrong = np.isin(range(len(names)), np.argwhere(failures | confounded)) | (misfits > 0)
    ceilings = np.where(confounded, 0.5, doubts.ceilings(model, wrong, misfits))

    sound = ~(wrong | wrong[:, None]) & (ceilings >= STEADY)
    colliders = checks.evident_colliders(model, sound)
    settled = settled_edges(model.edges, known, model.varies, colliders) & (known | sound)
    settled &= ~model.reversible()
    dropped = may_drop & (misfits + misfits[:, None] > 0) & (ceilings < _EXPLAINED_AWAY)
    dropped &= ~confounded
    test = GraphTest(
        p_value,
        tests,
        _pairs(failures, names),
        _pairs(confounded.T, names),
        tuple(names[node] for node in np.flatnonzero(misfits)),
        _pairs(dropped.T, names),
    )
    return Verdict(model, model.edges & ~dropped, settled, ceilings, test, wrong)
