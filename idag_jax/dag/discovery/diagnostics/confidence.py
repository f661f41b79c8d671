"""Each edge's bootstrap frequency, and the edges that a false discovery rate allows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.discovery.search.equivalence import settled_edges
from idag_jax.dag.discovery.search.fitted_dag import FittedDag
from idag_jax.dag.discovery.search.orderings import Ordering, as_edges, topological_order

Graph = tuple[Edges, np.ndarray]
"""Edges, and whether each variable's mechanism varies between domains."""

HIGH_CONFIDENCE = 0.9


def bootstrap_graphs(model: FittedDag, resamples: int, rng: np.random.Generator) -> Iterator[Graph]:
    """Searches each resample from the full fit, or from another optimum that suits it better."""
    families = model.families.with_bootstrap(resamples, rng)
    starts = [(topological_order(model.edges), model.chosen)]
    starts += [(order, Ordering(families, order).parent_sets) for order in model.other_orders]
    for families.resample in range(1, resamples + 1):
        best = min((Ordering(families, *start) for start in starts), key=lambda o: o.cost)
        chosen = best.improve(rng, patience=1).parent_sets
        varies = [families.fit(node, terms).varies for node, terms in enumerate(chosen)]
        yield as_edges(chosen), np.array(varies)


def edge_frequencies(
    graphs: Iterable[Graph],
    edges: Edges,
    settled: Edges,
    known: Edges,
    progress: Callable[[int], None] | None,
) -> tuple[Floats, Edges]:
    """Returns each edge's bootstrap frequency, and the settled edges that the resamples confirm.

    An unsettled edge counts in either direction. Any other counts where a resample's CPDAG has it
    in that direction or undirected.
    """
    adjacent, compatible, directed = np.zeros((3, *edges.shape))
    for count, (graph, varies) in enumerate(graphs, 1):
        compelled = settled_edges(graph, known, varies)
        adjacent += graph | graph.T
        compatible += graph | (graph & ~compelled).T
        directed += compelled
        if progress:
            progress(count)
    settled = settled & (known | (directed >= HIGH_CONFIDENCE * adjacent))
    return np.where(edges & ~settled, adjacent, compatible) / count, settled


def within_rate(confidence: Floats, edges: Edges, rate: float, misspecified: np.ndarray) -> Edges:
    """Keeps the edges that each have a probability of at most `rate` of being false.

    Bounding only the average would let certain edges make room for many that come from an error
    of the model. Edges at `misspecified` variables are dropped: resamples all repeat that error.
    """
    return edges & (confidence >= 1 - rate - 1e-12) & ~(misspecified | misspecified[:, None])
