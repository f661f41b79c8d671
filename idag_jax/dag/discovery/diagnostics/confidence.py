"""How often resamples of the rows give each edge, and which edges a false discovery rate allows."""

from collections.abc import Iterable, Iterator

import numpy as np

from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.model.typed_families import TypedFamilies, draw
from idag_jax.dag.discovery.search.equivalence import settled_edges
from idag_jax.dag.discovery.search.model_choice import Model, as_edges
from idag_jax.dag.discovery.search.orderings import Ordering, topological_order

Graph = tuple[Edges, np.ndarray]
"""Edges, and whether each variable's mechanism varies between domains."""

STEADY = 0.9


def resampled_graphs(model: Model, resamples: int, rng: np.random.Generator) -> Iterator[Graph]:
    """Searches each resample from the full fit, or from a rival ordering that suits it better."""
    table, size = model.scaled.table, len(model.chosen)
    draws = draw(len(table.domain), resamples, rng)
    families = TypedFamilies(table, model.families.terms, draws=draws)
    starts = [(topological_order(model.edges, range(size)), model.chosen)]
    starts += [(order, Ordering(families, order).terms) for order in model.other_orders]
    for families.resample in range(1, resamples + 1):
        found = min((Ordering(families, *start) for start in starts), key=lambda one: one.cost)
        chosen = found.improve(rng, patience=1).terms
        yield as_edges(chosen), np.array([families.fit(*each).varies for each in enumerate(chosen)])


def tally(
    graphs: Iterable[Graph], edges: Edges, settled: Edges, known: Edges
) -> tuple[Floats, Edges]:
    """Returns the confidence, and those settled edges whose direction the resamples keep."""
    either, possible, firmly, count = *(np.zeros(edges.shape) for _ in range(3)), 0
    for found, varies in graphs:
        firm = settled_edges(found, known, varies)
        either += found | found.T
        possible += found | (found & ~firm).T
        firmly += firm
        count += 1
    settled = settled & (known | (firmly >= STEADY * either))
    return np.where(edges & ~settled, either, possible) / count, settled


def within_rate(confidence: Floats, edges: Edges, rate: float, doubted: np.ndarray) -> Edges:
    """Keeps the edges that each have at most `rate` as their chance of being false.

    An average over the edges would let the sure ones pay for many that stand in for an error of
    the model. At the `doubted` variables such an error shows, and resamples all repeat it.
    """
    return edges & (confidence >= 1 - rate - 1e-12) & ~(doubted | doubted[:, None])
