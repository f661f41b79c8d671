"""The graphs that `idag bench dag` times, and their constraints' true values in float64."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from numpy.typing import NDArray

Floats = NDArray[np.floating]

DENSE_CONSTRAINTS = ("exponential", "log_det", "polynomial", "spectral")
LARGE_CONSTRAINTS = ("sparse", "low_rank")
"""`spectral` on a sparse graph, and `low_rank`. Neither forms an n×n matrix."""

OURS = "idag_jax"
NEAR_DAG = "near a DAG"
MOST_NODES_BY_AUTODIFF = 2049  # Beyond, one call takes minutes and many gigabytes.

_EDGES_PER_NODE = 10
_RANK = 32


@dataclass(frozen=True)
class Workload:
    """One constraint at one size, with the graphs to time it on."""

    constraint: str
    """A built-in name, or a user's function as FILE.py:NAME."""
    nodes: int
    graphs: dict[str, Floats]
    """By name: a matrix or a stack of them, a sparse graph's weights, or the factors [U, V]."""
    edges: NDArray[np.int32] | None = None
    """A sparse graph's (effect, cause) pairs, in order."""


class Timing(NamedTuple):
    """Holds the measurements of one method on one graph."""

    method: str
    graph: str
    device: str
    times_ms: list[float]
    product_ms: float
    """One product in the same library: of two matrices, of VᵀU, or of a sparse one and a vector."""
    h: Floats
    gradient: Floats | None
    compile_ms: float | None = None
    matrices_held: float | None = None
    """The compiled program's scratch space and results, in units of its input."""


def _dense_graphs(constraint: str, nodes: int, count: int, near_dags: bool) -> dict[str, Floats]:
    """Builds three graphs whose norms call for different amounts of work, or stacks of them.

    "initial" is iDAG's start. "mid-training" imitates a trained graph: label parents around 1 and
    every other edge around 0.005. In "dense", A∘A has spectral radius 8, or 0.5 for `log_det`.
    The `near_dags` are iDAG's start with one weak edge back from the label.
    """
    rng = np.random.default_rng(nodes)
    initial = np.zeros((nodes, nodes) if count == 1 else (count, nodes, nodes))
    initial[..., -1, :-1] = 1
    noise = rng.standard_normal(initial.shape) * (1 - np.eye(nodes))
    graphs = {
        "initial": initial,
        "mid-training": initial * rng.uniform(0, 1.5, nodes) + 0.005 * noise,
        "dense": noise * np.sqrt((0.5 if constraint == "log_det" else 8) / nodes),
    }
    for power in range(-8, 0) if near_dags else ():
        graphs[name := f"{NEAR_DAG}, 1e{power}"] = initial.copy()
        graphs[name][..., 0, -1] = 10 ** (power / 2)
    return graphs


def workload(constraint: str, nodes: int, count: int = 1, near_dags: bool = False) -> Workload:
    """Builds the seeded graphs for a constraint. `count` dense graphs make a stack."""
    rng, edges = np.random.default_rng(nodes), None
    graphs: dict[str, Floats]
    if constraint == "sparse":
        pairs = rng.integers(nodes, size=(_EDGES_PER_NODE * nodes, 2), dtype=np.int32)
        edges = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
        graphs = {f"{_EDGES_PER_NODE} edges a node": rng.uniform(0.1, 0.5, len(edges))}
    elif constraint == "low_rank":
        graphs = {f"rank {_RANK}": rng.uniform(0, 2, (2, nodes, _RANK)) / np.sqrt(nodes * _RANK)}
    else:
        graphs = _dense_graphs(constraint, nodes, count, near_dags)
    return Workload(constraint, nodes, {k: A.astype(np.float32) for k, A in graphs.items()}, edges)


def _leading_eigenvectors(M: Any) -> tuple[float, Floats, Floats]:
    """Returns the spectral radius, and left and right eigenvectors whose inner product is 1."""
    start = np.ones(M.shape[0])
    (radius, right), (_, left) = (
        scipy.sparse.linalg.eigs(matrix, 1, which="LR", v0=start) for matrix in (M, M.T)
    )
    return radius[0].real, (left / np.sum(left * right)).real[:, 0], right.real[:, 0]


def _dense_truth(constraint: str, A: Floats) -> tuple[float, Floats]:
    """Returns h and its gradient by A∘A."""
    M, identity = A * A, np.eye(len(A))
    if constraint == "log_det":
        return -np.linalg.slogdet(identity - M)[1], np.linalg.inv(identity - M).T
    if constraint == "polynomial":
        power = np.linalg.matrix_power(identity + M / len(M), len(M) - 1)
        return np.sum(np.diag(power) - 1) + np.sum(power * M.T) / len(M), power.T
    if constraint == "exponential":
        return np.sum(np.diag(E := scipy.linalg.expm(M)) - 1), E.T
    if not (M @ (M @ M.sum(1))).any():  # iDAG's start, which is a DAG.
        return 0.0, 0 * M
    radius, left, right = _leading_eigenvectors(M)
    return radius, np.outer(left, right)


def truth(work: Workload, name: str) -> tuple[Any, Floats]:
    """Computes a built-in constraint and its gradient on one graph, by SciPy in float64."""
    A = work.graphs[name].astype(np.float64)
    if work.edges is not None:
        effects, causes = work.edges.T
        M = scipy.sparse.csr_array((A * A, (effects, causes)), shape=(work.nodes, work.nodes))
        radius, left, right = _leading_eigenvectors(M)
        return radius, 2 * A * left[effects] * right[causes]
    if work.constraint == "low_rank":
        E = scipy.linalg.expm(A[1].T @ A[0])
        return np.sum(np.diag(E) - 1), np.stack([A[1] @ E.T, A[0] @ E])
    stack = [_dense_truth(work.constraint, one) for one in A.reshape(-1, *A.shape[-2:])]
    h, by_square = map(np.array, zip(*stack, strict=True))
    return h.reshape(A.shape[:-2]), 2 * A * by_square.reshape(A.shape)
