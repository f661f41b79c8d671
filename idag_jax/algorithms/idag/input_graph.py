"""Builds the DAG of `idag-inputs` around the label's children, in NumPy and float64.

The label's parents are the other nodes with a non-zero slope. docs/shortcuts.md has the steps.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from idag_jax.dag.discovery.model import problem
from idag_jax.dag.discovery.model.families import LinearFamilies, as_set
from idag_jax.dag.discovery.search.equivalence import representative, settled_edges
from idag_jax.dag.discovery.search.orderings import search
from idag_jax.invariance import Children
from idag_jax.invariance.covariances import RIDGE, Covariances, Flags
from idag_jax.invariance.moments import Floats, Moments, whitening
from idag_jax.invariance.parents import child_columns, stepwise_parents
from idag_jax.invariance.refinement import split_space

MOST_SEARCHED = 40  # With more inputs, the search for edges among them takes many seconds.
_ROWS_TO_AN_INPUT = 50  # With fewer, the slopes are too noisy to stand in for the inputs.


class Verdict(enum.IntEnum):
    """What the data showed. With any but the last two, the network sees every input."""

    UNSOLVED = 0
    STEADY = 1
    SLIGHT = 2  # Only in stored runs, where it means that the slopes varied too little.
    MINOR = 3
    NOTHING_ELSE = 4
    COLUMNS = 5
    BASIS = 6


class InputGraph(NamedTuple):
    """Holds a DAG whose nodes are `(x − centre) @ basis`, and then the label."""

    adjacency: Floats
    mask: Floats
    """1 for a node that the network sees, and otherwise 0."""
    centre: Floats
    basis: Floats
    verdict: int
    variation: float
    """The variance of the children's strengths between domains, summed."""
    reliance: float
    """The share of the signal that lies in the children."""
    varying: Floats
    """Each input's squared correlation with the children, given the label."""


def unsolved(width: int) -> InputGraph:
    zeros, A = np.zeros(width), np.zeros((width + 1, width + 1))
    return InputGraph(A, zeros + 1, zeros, np.eye(width), Verdict.UNSOLVED, 0.0, 0.0, zeros)


def _edges_among(by_domain: Moments, order: Any, scales: Floats) -> problem.Edges:
    """Searches for a DAG on some inputs. Where the data leave it open, earlier ones are causes."""
    present, size = by_domain.counts > 0, len(order)
    counts, scatter = by_domain.counts[present], by_domain.scatter()[present][:, order][..., order]
    within = scatter * np.outer(scales[order], scales[order]) / counts[:, None, None]
    within, none = within + RIDGE * np.eye(size), np.zeros((size, size), bool)
    rows = np.empty((int(counts.sum()), 0))  # The search only counts them.
    search_problem = problem.LinearProblem(
        rows, np.zeros(0, int), "invariance", None, np.eye(size) == 0, none
    )
    vars(search_problem)["moments"] = problem.DomainCovariances(
        counts, within, np.average(within, 0, counts)
    )
    families = LinearFamilies(search_problem)
    edges = search(families, [range(size)], np.random.default_rng(0))
    varies = np.array([families.fit(node, as_set(row)).varies for node, row in enumerate(edges)])
    return representative(edges, settled_edges(edges, none, varies), None)


def _weight(slopes: Floats) -> Floats:
    """Returns one weight for each edge to or from the label: with over two classes, a norm."""
    return slopes[:, 0] if slopes.shape[1] == 1 else np.linalg.norm(slopes, axis=1)


def _adjacency(
    nodes: Covariances, parents: Flags, children: Flags, by_domain: Moments | None
) -> Floats:
    """Fits the weights, in standard deviations. With `by_domain` it also links the other nodes."""
    size, searched = len(parents), (nodes.scales > 0) & ~children
    edges, A = np.zeros((size, size), bool), np.zeros((size + 1, size + 1))
    if by_domain and 1 < searched.sum() <= MOST_SEARCHED:
        order = np.concatenate([np.flatnonzero(searched & group) for group in (~parents, parents)])
        edges[np.ix_(order, order)] = _edges_among(by_domain, order, nodes.scales)
    covariance = nodes.features + RIDGE * np.eye(size)
    for node in np.flatnonzero(edges.any(1)):
        causes = np.flatnonzero(edges[node])
        A[node, causes] = np.linalg.solve(
            covariance[np.ix_(causes, causes)], covariance[causes, node]
        )
    causes = np.flatnonzero(parents)
    A[-1, causes] = _weight(
        np.linalg.solve(covariance[np.ix_(causes, causes)], nodes.with_label[causes])
    )
    A[:-1, -1] = children * _weight(nodes.with_label)
    return A


def _directions(
    inputs: Covariances, children: Children, by_slope: bool
) -> tuple[Floats, Covariances]:
    """Returns a basis and its nodes' covariances: the children, then the directions left over."""
    alive, width = inputs.scales > 0, len(inputs.scales)
    varying, scales = inputs.only(alive), inputs.scales[alive, None]
    rest = split_space(scales * children.write[alive])[1]
    if by_slope:
        rest = rest @ whitening(rest.T @ varying.features @ rest)
        rest = rest @ np.linalg.svd(rest.T @ varying.with_label)[0]
    basis = np.zeros((width, width))  # So that there are as many nodes as inputs.
    basis[alive, : children.count + rest.shape[1]] = np.hstack(
        [children.read[alive] / scales, rest]
    )
    covariance = basis.T @ inputs.features @ basis
    is_real = np.diag(covariance) > RIDGE
    units = is_real / np.sqrt(np.where(is_real, np.diag(covariance), 1))
    basis, covariance = basis * units, covariance * np.outer(units, units)
    nodes = Covariances(inputs.rows, covariance, basis.T @ inputs.with_label, units)
    return inputs.scales[:, None] * basis, nodes


def _without_children(
    graph: InputGraph,
    inputs: Covariances,
    children: Children,
    by_domain: Moments | None,
    slope_margin: float,
) -> InputGraph | None:
    """Chooses columns or a basis as the nodes. Returns None if the label would have no parent."""
    from scipy.sparse.csgraph import breadth_first_order  # Slow to import.

    if by_domain and (effects := child_columns(children, by_domain, inputs)).any():
        nodes, graph = inputs, graph._replace(verdict=Verdict.COLUMNS)
        candidates = ~effects
    else:
        slope_margin *= inputs.rows >= _ROWS_TO_AN_INPUT * np.count_nonzero(inputs.scales)
        basis, nodes = _directions(inputs, children, by_slope=bool(slope_margin))
        places, by_domain = np.arange(len(basis)) - children.count, None
        sloped = nodes.with_label.shape[1] if slope_margin else len(basis)
        effects, candidates = places < 0, (places >= 0) & (places < sloped)
        graph = graph._replace(verdict=Verdict.BASIS, centre=children.centre, basis=basis)
    parents = stepwise_parents(nodes, candidates & (nodes.scales > 0), slope_margin)
    A = _adjacency(nodes, parents, effects, by_domain)
    ancestors = breadth_first_order(A != 0, len(parents), return_predecessors=False)
    mask = np.isin(np.arange(len(parents)), ancestors).astype(float)
    return graph._replace(adjacency=A, mask=mask) if parents.any() else None


def solve_graph(
    inputs: Covariances,
    children: Children,
    by_domain: Moments | None,
    least_reliance: float,
    slope_margin: float,
) -> InputGraph:
    """Solves for the DAG. `by_domain` has each domain's moments of the inputs, if they are few."""
    graph, alive = unsolved(len(inputs.scales))._replace(verdict=Verdict.STEADY), inputs.scales > 0
    if not inputs.with_label.size:
        return graph
    if children.count:
        left = inputs.signal(children.write) / max(inputs.signal(), 1e-12)
        graph = graph._replace(
            verdict=Verdict.MINOR,
            variation=float(children.strengths.var(0).sum()),
            reliance=float(np.clip(1 - left, 0, 1)),
            varying=np.sum(children.loadings**2, 1),
        )
        if graph.reliance >= least_reliance:
            if solved := _without_children(graph, inputs, children, by_domain, slope_margin):
                return solved
            graph = graph._replace(verdict=Verdict.NOTHING_ELSE)
    return graph._replace(adjacency=_adjacency(inputs, alive, np.zeros_like(alive), by_domain))
