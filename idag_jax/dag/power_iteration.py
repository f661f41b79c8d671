"""The spectral constraint: the largest eigenvalue of A∘A, from products with vectors alone.

Plain power iteration fails where it matters: on a DAG it has no limit, and on a single cycle it
oscillates. So the nodes that lie on no path between cycles are dropped first, which leaves none of
a DAG, and the iteration is shifted by a share of its estimate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Scalar, ScalarLike

from idag_jax.dag.matrices import Vector, as_floats, as_matrix, exact_matmul, saturate

_SHIFT = 0.5
_FLOOR = 1e-10  # A warm start gives every node this much weight, so that it finds a new cycle.
_BOUND_SLACK = 30  # The bound on the eigenvalue may be this many tolerances above the estimate.

Product = Callable[[Vector], Vector]


class Eigenvectors(NamedTuple):
    """Holds the leading eigenvectors of A∘A, from which `spectral` can start warm.

    Attributes:
        left: [n], non-negative and of sum 1. It is zero for a DAG.
        right: [n], likewise.
    """

    left: Vector
    right: Vector


def _products(A: Any) -> tuple[Product, Product, Vector]:
    """Returns the products of M = A∘A and of Mᵀ with a vector, and a vector of ones."""
    if not hasattr(A, "indices"):
        M = saturate(as_matrix(A) ** 2)
        return lambda x: exact_matmul(M, x), lambda y: exact_matmul(y, M), jnp.ones_like(M[0])
    if A.indices.shape != (*A.data.shape[:1], 2) or A.shape != A.shape[:1] * 2:
        raise ValueError(f"A sparse adjacency matrix is a square BCOO, not {A!r}.")
    weights, (effects, causes), size = saturate(as_floats(A.data) ** 2), A.indices.T, A.shape[0]
    return (
        lambda x: jax.ops.segment_sum(weights * x[causes], effects, size),
        lambda y: jax.ops.segment_sum(weights * y[effects], causes, size),
        jnp.ones_like(weights, shape=size),
    )


def _near_cycles(times_M: Product, times_Mt: Product, ones: Vector) -> Bool[Array, " n"]:
    """Drops the nodes without a parent or without a child, until all that are left have both."""

    def drop(carried: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = carried[0] & (times_M(carried[0] * ones) > 0)
        kept &= times_Mt(kept * ones) > 0
        return kept, (kept != carried[0]).any()

    return lax.while_loop(lambda carried: carried[1], drop, (ones > 0, ones[0] > 0))[0]


def _divided(numerator: Array, denominator: Array) -> Array:
    return numerator / jnp.where(denominator > 0, denominator, 1)


def _eigenvectors(A: Any, start: Eigenvectors | None, tolerance: Any, limit: Any) -> Eigenvectors:
    times_M, times_Mt, ones = _products(A)
    kept = _near_cycles(times_M, times_Mt, ones)

    def normalised(left: Vector, right: Vector) -> Eigenvectors:
        return Eigenvectors(*(_divided(vector, vector.sum()) for vector in (left, right)))

    def iterate(carried: tuple[Eigenvectors, Array, Array]) -> tuple[Eigenvectors, Array, Array]:
        (y, x), count, _ = carried
        Mx, yM = saturate(kept * times_M(x)), saturate(kept * times_Mt(y))
        radius = _divided(jnp.sum(y * Mx), jnp.sum(y * x))
        residual = jnp.sum(y * jnp.abs(Mx - radius * x) + x * jnp.abs(yM - radius * y))
        # If Mx ≤ r·x in every entry, then no eigenvalue is above r (Collatz and Wielandt).
        ceiling = (1 + _BOUND_SLACK * tolerance) * radius * x + jnp.finfo(x.dtype).tiny
        goes_on = (residual > tolerance * jnp.sum(y * Mx)) | (Mx > ceiling).any()
        return normalised(yM + _SHIFT * radius * y, Mx + _SHIFT * radius * x), count + 1, goes_on

    first = (ones, ones) if start is None else (v.astype(ones.dtype) + _FLOOR for v in start)
    carried = normalised(*(kept * vector for vector in first)), jnp.int32(0), kept.any()
    return lax.while_loop(lambda now: now[2] & (now[1] < limit), iterate, carried)[0]


@jax.jit
def spectral_and_state(
    A: Any,
    start: Eigenvectors | None = None,
    *,
    tolerance: ScalarLike = 1e-3,
    max_iterations: ScalarLike = 1000,
) -> tuple[Scalar, Eigenvectors]:
    """Computes `spectral`, and the state from which the next call can start warm.

    Args:
        A: As for `spectral`.
        start: The state that the last call returned, or None.
        tolerance: As for `spectral`.
        max_iterations: As for `spectral`.

    Returns:
        The scalar h, and the `Eigenvectors`. No gradient flows through those.

    Example:
        >>> step = jax.value_and_grad(idag_jax.dag.spectral_and_state, has_aux=True)
        >>> A, state = jnp.array([[0.0, 0.5], [1.0, 0.0]]), None
        >>> for _ in range(3):
        ...     (h, state), gradient = step(A, state)
        ...     A -= 0.1 * gradient
        >>> round(float(h), 2)
        0.28
    """
    y, x = vectors = _eigenvectors(*lax.stop_gradient((A, start, tolerance)), max_iterations)
    # With the eigenvectors held fixed, this quotient has the eigenvalue's derivative too.
    return _divided(jnp.sum(y * _products(A)[0](x)), jnp.sum(y * x)), vectors


def spectral(
    A: Any,
    start: Eigenvectors | None = None,
    *,
    tolerance: ScalarLike = 1e-3,
    max_iterations: ScalarLike = 1000,
) -> Scalar:
    """Measures how far a graph is from having no cycle, by the largest eigenvalue of `A∘A`.

    It is exactly zero for a DAG. Power iteration needs only products with vectors, so a sparse
    graph may have millions of edges. It has a first derivative, but no second.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i. It may be a
            `jax.experimental.sparse.BCOO` that lists no entry twice.
        start: `Eigenvectors` from `spectral_and_state` on a similar graph, to save iterations.
        tolerance: The relative residual at which the iteration stops. The gradient's error is about
            that, and the value's about its square.
        max_iterations: It stops here in any case. A single cycle of L edges needs about 2L².

    Returns:
        A non-negative scalar.

    Example:
        >>> round(float(idag_jax.dag.spectral(jnp.array([[0.0, 0.5], [1.0, 0.0]]))), 3)
        0.5
    """
    return spectral_and_state(A, start, tolerance=tolerance, max_iterations=max_iterations)[0]
