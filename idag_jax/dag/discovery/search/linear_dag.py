"""The best linear DAG over numeric columns: the paper's solver, and a search from its result."""

from collections.abc import Iterator

import numpy as np

from idag_jax.dag.constraints import Constraint
from idag_jax.dag.discovery.model import scores
from idag_jax.dag.discovery.model.families import LinearFamilies
from idag_jax.dag.discovery.model.problem import Edges, Floats, LinearProblem, Score
from idag_jax.dag.discovery.model.table import TypedTable, standardised
from idag_jax.dag.discovery.search.continuous import Solution, solve
from idag_jax.dag.discovery.search.orderings import search, topological_order
from idag_jax.dag.graph import prune

_MIN_WEIGHT = 0.05  # On the problem's scale. The ℓ1 penalty has all but removed smaller weights.


def _as_numbers(table: TypedTable) -> Floats:
    """Returns [rows, variables]. Categories get the numbers that the other columns predict best."""
    X = np.column_stack([column.values for column in table.columns])
    others = standardised(X.T)
    for node, column in enumerate(table.columns):
        if column.kind == "categorical" and len(table.columns) > 1 and not column.is_constant:
            codes, counts = column.response, np.bincount(column.response)
            sums = np.array([np.bincount(codes, row) for row in np.delete(others, node, 0)])
            numbers = np.linalg.svd(sums / np.sqrt(counts), full_matrices=False)[2][0]
            X[:, node] = (numbers / np.sqrt(counts))[codes]
    return X


def linear_problem(table: TypedTable, score: Score) -> LinearProblem:
    X = _as_numbers(table)
    X -= X.mean(0)
    varies = np.array([not column.is_constant for column in table.columns])
    deviations = np.where(varies & (X.std(0) > 0), X.std(0), 1)
    # Least squares compares the columns' variances, so it may only rescale all alike.
    X /= min(deviations[varies], default=1) if score == "least-squares" else deviations
    domain = np.unique(table.domain, return_inverse=True)[1]
    return LinearProblem(X, domain, score, table.target, table.allowed, table.required)


def solve_continuous(
    problem: LinearProblem, sparsity: float, constraint: Constraint, roughly: bool
) -> tuple[Edges, Solution]:
    """Runs the continuous solver. `roughly` stops early, when the ordering is already clear."""
    (counts, within, pooled), size = problem.moments, len(problem.allowed)
    shared = (np.arange(size) == problem.target) | (problem.score != "invariance")
    ridge = np.eye(size) * 1e-4  # With few rows, the likelihood is otherwise unbounded.
    loss, data = (
        (scores.least_squares, (pooled,))
        if problem.score == "least-squares"
        else (scores.likelihood, (pooled + ridge, within + ridge, counts / counts.sum(), shared))
    )
    iterations, tolerance = (30, 1e-2) if roughly else (1000, 1e-8)
    l1 = sparsity * ~problem.required
    solution = solve(
        loss,
        data,
        problem.allowed,
        l1,
        iterations=iterations,
        tolerance=tolerance,
        constraint=constraint,
    )
    return prune(np.where(problem.required, np.inf, solution.adjacency), _MIN_WEIGHT) != 0, solution


def _equal_variance_order(covariance: Floats) -> tuple[list[int], float]:
    """Returns the order that equal noise variances imply, and that variance.

    The next node is always the one with the least variance given those before it.
    """
    residual, order, variances = covariance.copy(), list[int](), []
    for _ in range(len(residual)):
        node = min(set(range(len(residual))) - set(order), key=lambda node: residual[node, node])
        order.append(node)
        variances.append(max(residual[node, node], 1e-10))
        residual -= np.outer(residual[node], residual[node]) / variances[-1]
    return order, float(np.mean(variances))


def search_from(
    problem: LinearProblem, start: Edges, restarts: int, rng: np.random.Generator
) -> Edges:
    """Searches over orderings from a DAG's, and from random ones or the equal-variance one."""
    if problem.score == "least-squares":
        order, noise = _equal_variance_order(problem.moments.pooled)
        return search(LinearFamilies(problem, noise), [topological_order(start), order], rng)
    random_orders = [rng.permutation(len(start)).tolist() for _ in range(restarts)]
    return search(LinearFamilies(problem), [topological_order(start), *random_orders], rng)


def bootstrap_graphs(
    problem: LinearProblem,
    start: Edges | None,
    sparsity: float,
    constraint: Constraint,
    count: int,
    rng: np.random.Generator,
) -> Iterator[Edges]:
    """Yields the graphs of resamples: by a search from `start`, or else by the solver alone."""
    for _ in range(count):
        resample = problem.resampled(rng)
        if start is None:
            yield solve_continuous(resample, sparsity, constraint, roughly=False)[0]
        else:
            yield search_from(resample, start, 2, rng)
