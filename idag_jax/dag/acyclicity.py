"""What iDAG reads off ``exp(A∘A)``: the acyclicity, the total effects and the label's mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Scalar

from idag_jax.dag.expm import Matrix, Vector, expm1, last_row_tangent, saturate, trace, unsaturate


def _as_matrix(adjacency: ArrayLike) -> Matrix:
    A = jnp.asarray(adjacency)
    if A.ndim != 2 or A.shape[0] != A.shape[1] or not A.size:
        raise ValueError(
            f"An adjacency matrix is square, not of shape {A.shape}. For a stack, use jax.vmap."
        )
    if jnp.iscomplexobj(A):
        raise ValueError("An adjacency matrix is real, not complex.")
    return A if A.dtype == jnp.float64 else A.astype(jnp.float32)


def _trace(F: Matrix) -> Scalar:
    return unsaturate(trace(F))


def _trace_tangent(A: Matrix, F: Matrix, dA: Matrix) -> Scalar:
    """``∇h = 2A ∘ exp(A∘A)ᵀ``, which costs no further product."""
    return jnp.sum(2 * A * (F.T + jnp.eye(len(A), dtype=A.dtype)) * dA)


@jax.custom_jvp
def _acyclicity(A: Matrix) -> Scalar:
    return _trace(expm1(saturate(A * A)))


@_acyclicity.defjvp
def _(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Scalar, Scalar]:
    (A,), (dA,) = primals, tangents
    F = expm1(saturate(A * A))
    return _trace(F), _trace_tangent(A, F, dA)


@jax.custom_jvp
def _acyclicity_and_row(A: Matrix) -> tuple[Scalar, Vector]:
    F = expm1(saturate(A * A))
    return _trace(F), unsaturate(F[-1])


@_acyclicity_and_row.defjvp
def _(
    primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[tuple[Scalar, Vector], tuple[Scalar, Vector]]:
    (A,), (dA,) = primals, tangents
    M = saturate(A * A)
    F = expm1(M)
    derivatives = _trace_tangent(A, F, dA), last_row_tangent(M, 2 * A * dA)
    return (_trace(F), unsaturate(F[-1])), derivatives


@jax.jit
def acyclicity(A: Float[ArrayLike, "n n"]) -> Scalar:
    """``h(A) = tr(exp(A∘A)) − n`` (iDAG Eq. 69): zero on a DAG, positive on a cycle.

    Nothing cancels, so a DAG gives exactly 0 and h = 1e-8 keeps its digits in float32. Past the
    type's range it is +inf, never NaN. Float64 stays float64; any other type becomes float32.
    """
    return _acyclicity(_as_matrix(A))


@jax.jit
def total_effects(A: Float[ArrayLike, "n n"]) -> Matrix:
    """``exp(A∘A)`` (Algorithm 1, line 4): at [i, j], the unsigned strength of all paths j → i."""
    A = _as_matrix(A)
    return unsaturate(expm1(saturate(A * A))) + jnp.eye(len(A), dtype=A.dtype)


@jax.jit
def acyclicity_and_mask(A: Float[ArrayLike, "n n"]) -> tuple[Scalar, Float[Array, " n-1"]]:
    """``acyclicity(A)`` and ``total_effects(A)[-1, :-1]``, from one exponential.

    The last node is the label, so the mask is each feature's total effect on it (line 6). Both
    results are differentiable; the mask's derivative takes matrix-vector products.
    """
    h, row = _acyclicity_and_row(_as_matrix(A))
    return h, row[:-1]
