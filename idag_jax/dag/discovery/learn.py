"""`learn_dag`: the causal graph of a table's columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from idag_jax.dag.discovery import scores
from idag_jax.dag.discovery.equivalence import representative, settled_edges
from idag_jax.dag.discovery.families import Families, as_set
from idag_jax.dag.discovery.inputs import Pairs, Variable, state_problem, variable_names
from idag_jax.dag.discovery.invariance import InvarianceTest, check_invariance, private_edges
from idag_jax.dag.discovery.problem import Edges, Floats, Problem, Score
from idag_jax.dag.discovery.regression import linear
from idag_jax.dag.discovery.search import search as search_orderings
from idag_jax.dag.discovery.search import topological_order
from idag_jax.dag.discovery.solver import Solution, solve
from idag_jax.dag.graph import prune

_SOLVER_DUST = 0.05  # Weights that the penalty has all but removed, in the problem's own scale.


@dataclass(frozen=True)
class LearnedDag:
    """Holds the graph that `learn_dag` found, and how far to trust it.

    Every matrix is [variables, variables], and its entry [i, j] is about the edge from j to i.

    Attributes:
        names: The variables' names, in the order of the matrices.
        score: The score that was minimised.
        adjacency: Regression weights in the columns' own units. It is always acyclic.
        settled: True for an edge whose direction the data determine.
        confidence: The share of bootstrap resamples that have the edge, in either direction if it
            is unsettled. None without a bootstrap.
        private: True for an edge that was dropped because some domain lacks it.
        invariance: The test of whether the target's mechanism is the same in all domains. None
            without a target and domains.
        converged: Whether the continuous solver brought h to 1e-8, or to the 0.01 that the search
            needs.
        history: The solver's `score`, `h`, `multiplier`, `penalty` and `iterations` at each outer
            update.

    Example:
        >>> graph = idag_jax.learn_dag(patients[["age", "dose"]], required=[("age", "dose")])
        >>> graph.names, graph.parents("dose")
        (('age', 'dose'), ('age',))
    """

    names: tuple[str, ...]
    score: Score
    adjacency: Floats
    settled: Edges
    confidence: Floats | None
    private: Edges
    invariance: InvarianceTest | None
    converged: bool
    history: list[dict[str, float]]

    def parents(self, variable: Variable) -> tuple[str, ...]:
        """Returns the names of the direct causes of a variable, given by name or position."""
        row = self.names.index(variable) if isinstance(variable, str) else variable
        return tuple(self.names[cause] for cause in np.flatnonzero(self.adjacency[row]))


def _solve(problem: Problem, sparsity: float, search: bool) -> Solution:
    moments, size = problem.moments, len(problem.allowed)
    shared = (
        np.arange(size) == problem.target if problem.score == "invariance" else np.ones(size, bool)
    )
    ridge = np.eye(size) * 1e-4  # With few rows, the likelihood is otherwise unbounded.
    shares = moments.counts / moments.counts.sum()
    loss, data = (
        (scores.least_squares, (moments.pooled,))
        if problem.score == "least-squares"
        else (scores.likelihood, (moments.pooled + ridge, moments.within + ridge, shares, shared))
    )
    weights = sparsity * ~problem.required
    if search:  # It needs only an ordering, which is there long before the weights have converged.
        return solve(loss, data, problem.allowed, weights, iterations=30, tolerance=1e-2)
    return solve(loss, data, problem.allowed, weights, iterations=1000, tolerance=1e-8)


def _pruned(problem: Problem, weights: Floats) -> Edges:
    return prune(np.where(problem.required, np.inf, weights), _SOLVER_DUST) != 0


def _quietest_first(covariance: Floats) -> tuple[list[int], float]:
    """Orders the nodes for equal noise: next is the one with the least unexplained variance."""
    left, order, noise = covariance.copy(), list[int](), []
    for _ in range(len(left)):
        node = min(set(range(len(left))) - set(order), key=lambda node: left[node, node])
        order.append(node)
        noise.append(max(left[node, node], 1e-10))
        left -= np.outer(left[node], left[node]) / noise[-1]
    return order, float(np.mean(noise))


def _structure(
    problem: Problem, start: Edges, search: bool, restarts: int, rng: np.random.Generator
) -> tuple[Edges, Edges, Edges]:
    """Returns the edges, the settled edges, and the edges that only some domains have."""
    families, edges, size = Families(problem), start, len(start)
    if search:
        starts = [topological_order(start, range(size))]
        if problem.score == "least-squares":
            order, families.noise = _quietest_first(problem.moments.pooled)
            starts, restarts = [*starts, order], 0
        starts += [rng.permutation(size).tolist() for _ in range(restarts)]
        edges = search_orderings(families, starts, rng)
    varies = np.array([families.fit(node, as_set(row)).varies for node, row in enumerate(edges)])
    settled = settled_edges(edges, ~problem.allowed.T, varies)
    if search and problem.score != "least-squares":
        edges = representative(edges, settled, problem.target if varies.any() else None)
    if problem.score != "invariance":
        return edges, settled, np.zeros_like(edges)
    return edges, settled, private_edges(problem, edges)


def _weights(problem: Problem, edges: Edges) -> Floats:
    """Fits the edges' weights. For the invariance score, all but the target's are domain means."""
    weights, moments = np.zeros(edges.shape), problem.moments
    for node, row in enumerate(edges):
        parents = np.flatnonzero(row).tolist()
        weights[node, parents] = linear(moments.pooled, node, parents).weights
        if problem.score == "invariance" and node != problem.target and parents:
            own = linear(moments.within, node, parents)
            weights[node, parents] = np.average(
                own.weights, 0, moments.counts[:, None] / own.inflation
            )
    return weights


def learn_dag(
    X: Any,
    domains: Any = None,
    *,
    target: Variable | None = None,
    names: Sequence[str] | None = None,
    score: Score | None = None,
    forbidden: Pairs = (),
    required: Pairs = (),
    threshold: float = 0.0,
    bootstrap: int = 0,
    search: bool = True,
    sparsity: float = 0.02,
    seed: int = 0,
    progress: Callable[[int], None] | None = None,
) -> LearnedDag:
    """Learns which columns of a table cause which, as a linear DAG.

    It minimises `score(A) + sparsity · ‖A‖₁` subject to `h(A) = 0`, and then improves the result by
    a search over orderings of the variables.

    Args:
        X: [rows, variables]: an array of any numeric type, or a data frame. It is not changed.
        domains: [rows], each row's domain.
        target: The variable whose mechanism is the same in all domains, by name or by position.
            If it takes two values, its mechanism is logistic.
        names: By default a data frame's columns, or x0, x1, ….
        score: By default "invariance" given domains and otherwise "likelihood" (Eq. 37), neither of
            which depends on units. "least-squares" (Eq. 30) assumes equal noise variances.
        forbidden: (cause, effect) pairs that must not be edges.
        required: (cause, effect) pairs that must be edges.
        threshold: Other edges whose weight is no larger than this are dropped.
        bootstrap: How many resamples `confidence` is estimated from.
        search: Whether a search over orderings polishes the continuous solver's result.
        sparsity: The weight of the ℓ1 norm in the continuous solver.
        seed: For the search and the bootstrap.
        progress: Called with the number of resamples done.

    Returns:
        A `LearnedDag`.

    Example:
        >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 500))
        >>> X = np.column_stack([a, b, a + b + noise])
        >>> idag_jax.learn_dag(X, names=["a", "b", "total"]).parents("total")
        ('a', 'b')
    """
    if not min(threshold, bootstrap, sparsity) >= 0:
        raise ValueError("threshold, bootstrap and sparsity must not be negative.")
    names = variable_names(X, names)
    problem, scales = state_problem(X, domains, names, score, target, forbidden, required)
    rng, restarts = np.random.default_rng(seed), min(200 // len(names), 10)

    def finish(problem: Problem, start: Edges, restarts: int) -> tuple[Floats, Edges, Edges]:
        edges, settled, private = _structure(problem, start, search, restarts, rng)
        weights = _weights(problem, edges) * scales[:, None] / scales
        kept = edges & ~private & ((np.abs(weights) > threshold) | problem.required)
        return np.where(kept, weights, 0), settled & kept, private

    solution = _solve(problem, sparsity, search)
    with threadpool_limits(1, "blas"):  # The matrices are tiny, and threads only slow them.
        adjacency, settled, private = finish(
            problem, _pruned(problem, solution.adjacency), restarts
        )
        votes = np.zeros_like(adjacency)
        for done in range(bootstrap):
            drawn = problem.resampled(rng)
            start = adjacency != 0
            if not search:
                start = _pruned(drawn, _solve(drawn, sparsity, search).adjacency)
            weights, firm, _ = finish(drawn, start, restarts // 4)
            found = weights != 0
            votes += found | (found & ~firm).T | (found.T & (adjacency != 0) & ~settled)
            if progress:
                progress(done + 1)
        testable = problem.target is not None and problem.domain.any()
        test = check_invariance(problem, adjacency != 0, names) if testable else None
    confidence = votes / bootstrap if bootstrap else None
    return LearnedDag(
        names, problem.score, adjacency, settled, confidence, private, test, *solution[1:]
    )
