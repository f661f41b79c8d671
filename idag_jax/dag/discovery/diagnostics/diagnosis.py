"""Runs every test on a fitted DAG, and decides which edges stay and which are settled."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from idag_jax.dag.discovery.diagnostics import independence, sensitivity
from idag_jax.dag.discovery.diagnostics.confidence import HIGH_CONFIDENCE
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.search.equivalence import settled_edges
from idag_jax.dag.discovery.search.fitted_dag import FittedDag

_EXPLAINED_AWAY = 0.51  # The bound on an edge that exceeds its BIC penalty with probability 2%.

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class GraphTest:
    """Whether the independences that a graph implies hold, and what else speaks against it.

    Attributes:
        p_value: The smallest p-value times the number of tests. The graph fails below 0.01.
        tests: The number of conditional independences that were tested.
        failures: The pairs that have no edge, yet are dependent given the first one's parents.
        hidden_causes: The pairs whose edge is explained better by an unobserved common cause.
        not_additive: The variables that products of their parents explain better.
        explained_away: The edges at those variables that were dropped, as no stronger than the
            model's error.
    """

    p_value: float
    tests: int
    failures: Pairs
    hidden_causes: Pairs
    not_additive: tuple[str, ...]
    explained_away: Pairs


class Diagnosis(NamedTuple):
    """The results of all the tests.

    Attributes:
        model: The DAG without the edges that only make up for hidden causes.
        kept: Its edges that are not explained away.
        max_confidence: An upper bound on each edge's confidence.
        misspecified: The variables at which the model fails a test.
    """

    model: FittedDag
    kept: Edges
    settled: Edges
    max_confidence: Floats
    test: GraphTest
    misspecified: np.ndarray


def diagnose(model: FittedDag, known: Edges, may_drop: bool) -> Diagnosis:
    """Tests a model. The directions of `known` edges stay settled whatever the tests say."""
    names, confounded = [column.name for column in model.table.columns], np.zeros_like(known)
    if may_drop:
        model, confounded, spurious = independence.hidden_causes(model)
        model = model.with_edges(model.edges & ~spurious)
    p_value, tests, failures = independence.check_independences(model)
    interactions = np.array([sensitivity.interaction_strength(model, n) for n in range(len(names))])
    interacts = interactions > 0
    misspecified = np.isin(range(len(names)), np.argwhere(failures | confounded)) | interacts
    bounds = np.where(
        confounded, 0.5, sensitivity.max_confidence(model, misspecified, interactions)
    )

    trusted = ~(misspecified | misspecified[:, None]) & (bounds >= HIGH_CONFIDENCE)
    colliders = independence.evident_colliders(model, trusted)
    settled = settled_edges(model.edges, known, model.varies, colliders)
    settled &= (known | trusted) & ~model.reversible
    dropped = may_drop & (interacts | interacts[:, None]) & (bounds < _EXPLAINED_AWAY) & ~confounded

    def pairs(edges: Edges) -> Pairs:
        return tuple((names[i], names[j]) for i, j in np.argwhere(edges & ~np.triu(edges.T)))

    not_additive = tuple(names[node] for node in np.flatnonzero(interacts))
    test = GraphTest(
        p_value, tests, pairs(failures), pairs(confounded.T), not_additive, pairs(dropped.T)
    )
    return Diagnosis(model, model.edges & ~dropped, settled, bounds, test, misspecified)
