"""DAGMA's constraint, ``−log det(I − M)``, by an elimination in which nothing cancels.

``G = M + M² + … = (I − M)⁻¹ − I`` weighs all the walks between two nodes. Kleene's algorithm finds
it by letting the walks pass through one block K of nodes after another:
``G ← G + G[:, K] (I − G[K, K])⁻¹ G[K, :]``. The pivot blocks are Schur complements, so their
determinants multiply to the whole. Only ``1 − p``, for a single node's pivot p, is a subtraction.
The arithmetic is that of one matrix product, and there is no branch.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Scalar, ScalarLike

from idag_jax.dag.matrices import (
    Matrix,
    Precision,
    Vector,
    as_matrix,
    exact_matmul,
    identity_plus_transpose,
    matmul_in,
    saturate,
)

_MOST_SINGLE_PIVOTS = 20
_BLOCKS = 9  # More blocks take more passes over the matrix, and fewer take more arithmetic.
_BOUND_POWER = 16
_LARGEST_RADIUS = 0.9  # As a share of s.


def _by_single_pivots(M: Matrix) -> tuple[Matrix, Vector]:
    def through(G: Matrix, node: Array) -> tuple[Matrix, Scalar]:
        row = lax.dynamic_slice_in_dim(G, node, 1, 0)
        column = lax.dynamic_slice_in_dim(G, node, 1, 1)
        pivot = lax.dynamic_slice_in_dim(row, node, 1, 1)
        return saturate(G + column * row / jnp.where(pivot < 1, 1 - pivot, 1)), pivot[0, 0]

    return lax.scan(through, M, jnp.arange(len(M)))


def _closure(M: Matrix, precision: Precision) -> tuple[Matrix, Vector]:
    """Returns ``(I − M)⁻¹ − I`` and the pivots p, for which ``det(I − M) = Π(1 − p)``.

    A pivot of 1 or more means that M's spectral radius is not below 1.
    """
    if (size := len(M)) <= _MOST_SINGLE_PIVOTS:
        return _by_single_pivots(M)
    blocks = min(_BLOCKS, math.ceil(size / _MOST_SINGLE_PIVOTS))
    width, matmul = math.ceil(size / blocks), matmul_in(precision)

    def through(G: Matrix, start: Array) -> tuple[Matrix, Vector]:
        rows = lax.dynamic_slice_in_dim(G, start, width, 0)
        columns = lax.dynamic_slice_in_dim(G, start, width, 1)
        inner, pivots = _closure(lax.dynamic_slice_in_dim(rows, start, width, 1), precision)
        return saturate(G + matmul(columns, saturate(rows + matmul(inner, rows)))), pivots

    G, pivots = lax.scan(
        through, jnp.pad(M, (0, blocks * width - size)), width * jnp.arange(blocks)
    )
    return G[:size, :size], pivots.ravel()[:size]


def _from_pivots(pivots: Vector) -> Scalar:
    return jnp.where(pivots < 1, -jnp.log1p(-jnp.where(pivots < 1, pivots, 0)), jnp.inf).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_det(precision: Precision, M: Matrix) -> Scalar:
    return _from_pivots(_closure(saturate(M), precision)[1])


@_log_det.defjvp
def _(
    precision: Precision, primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[Scalar, Scalar]:
    G, pivots = _closure(saturate(*primals), precision)
    h = _from_pivots(pivots)
    return h, jnp.sum(jnp.where(h < jnp.inf, identity_plus_transpose(G), 0) * tangents[0])


@jax.jit(static_argnames="precision")
def log_det(
    A: Float[ArrayLike, "n n"], s: ScalarLike = 1.0, *, precision: Precision = "float32"
) -> Scalar:
    """Measures how far a graph is from having no cycle, by a log-determinant.

    Computes `h(A) = −log det(sI − A∘A) + n log s` (DAGMA: Bello, Aragam and Ravikumar, 2022). It
    weighs long cycles more than `acyclicity` does. h = 1e-8 keeps its digits in float32.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i.
        s: A positive number. h is defined where the spectral radius of `A∘A` is below it.
        precision: As for `acyclicity`.

    Returns:
        A non-negative scalar. Outside the domain it is +inf, and its gradient is zero.

    Example:
        >>> cycle = jnp.array([[0.0, 0.5], [1.0, 0.0]])
        >>> round(float(idag_jax.dag.log_det(cycle)), 4), float(idag_jax.dag.log_det(2 * cycle))
        (0.2877, inf)
    """
    A, _ = as_matrix(A), matmul_in(precision)
    s = jnp.asarray(s, A.dtype)
    return _log_det(precision, A * A / jnp.where(s > 0, s, 1)) + jnp.where(s > 0, 0, jnp.inf)


def log_det_for_training(A: Matrix, *, precision: Precision = "float32") -> Scalar:
    """Computes `log_det` with s = 1, or with a larger s that keeps A inside the domain.

    The spectral radius of M is at most ``‖Mᵏ‖^(1/k)``, which takes k products with a vector.
    """
    M = saturate(lax.stop_gradient(as_matrix(A)) ** 2)

    def extend(walks: Vector, _: None) -> tuple[Vector, Scalar]:
        longer = saturate(exact_matmul(M, walks))
        return longer / jnp.where(longer.max() > 0, longer.max(), 1), jnp.log(longer.max())

    bound = jnp.exp(lax.scan(extend, jnp.ones_like(M[0]), length=_BOUND_POWER)[1].mean())
    return log_det(A, jnp.maximum(bound / _LARGEST_RADIUS, 1), precision=precision)
