"""The best linear DAG over columns of numbers: the paper's solver, and a search from there."""

from collections.abc import Iterator

import numpy as np

from idag_jax.dag.discovery.model import scores
from idag_jax.dag.discovery.model.families import Families
from idag_jax.dag.discovery.model.problem import Edges, Floats, Problem, Score
from idag_jax.dag.discovery.model.table import Table, as_numbers
from idag_jax.dag.discovery.search.continuous import Solution, solve
from idag_jax.dag.discovery.search.orderings import search, topological_order
from idag_jax.dag.graph import prune

_SOLVER_DUST = 0.05  # Weights that the penalty has all but removed, in the problem's own scale.


def linear_problem(table: Table, score: Score) -> Problem:
    X = as_numbers(table)
    X -= X.mean(0)
    varies = np.array([column.varies for column in table.columns])
    spreads = np.where(varies & (X.std(0) > 0), X.std(0), 1)
    # Least squares compares the columns' variances, so it may only rescale all alike.
    X /= min(spreads[varies], default=1) if score == "least-squares" else spreads
    domain = np.unique(table.domain, return_inverse=True)[1]
    return Problem(X, domain, score, table.target, table.allowed, table.required)


def solved(problem: Problem, sparsity: float, roughly: bool) -> tuple[Edges, Solution]:
    """Runs the continuous solver. An ordering is there long before the weights have converged."""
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
    iterations, tolerance = (30, 1e-2) if roughly else (1000, 1e-8)
    weights = sparsity * ~problem.required
    found = solve(loss, data, problem.allowed, weights, iterations=iterations, tolerance=tolerance)
    return prune(np.where(problem.required, np.inf, found.adjacency), _SOLVER_DUST) != 0, found


def _quietest_first(covariance: Floats) -> tuple[list[int], float]:
    """Orders the nodes for equal noise: next is the one with the least unexplained variance."""
    left, order, noise = covariance.copy(), list[int](), []
    for _ in range(len(left)):
        node = min(set(range(len(left))) - set(order), key=lambda node: left[node, node])
        order.append(node)
        noise.append(max(left[node, node], 1e-10))
        left -= np.outer(left[node], left[node]) / noise[-1]
    return order, float(np.mean(noise))


def searched(problem: Problem, start: Edges, restarts: int, rng: np.random.Generator) -> Edges:
    families, size = Families(problem), len(start)
    starts = [topological_order(start, range(size))]
    if problem.score == "least-squares":
        order, families.noise = _quietest_first(problem.moments.pooled)
        starts, restarts = [*starts, order], 0
    starts += [rng.permutation(size).tolist() for _ in range(restarts)]
    return search(families, starts, rng)


def resampled(
    problem: Problem, start: Edges | None, sparsity: float, count: int, rng: np.random.Generator
) -> Iterator[Edges]:
    """Yields the graphs of resamples: by a search from `start`, or else by the solver alone."""
    for _ in range(count):
        drawn = problem.resampled(rng)
        yield solved(drawn, sparsity, False)[0] if start is None else searched(drawn, start, 2, rng)
