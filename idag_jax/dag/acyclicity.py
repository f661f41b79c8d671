"""What iDAG reads off ``exp(A∘A)``: the acyclicity, the total effects and the label's mask."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Scalar

from idag_jax.dag.expm import ScheduleName, expm1, last_row, last_row_tangent
from idag_jax.dag.matrices import (
    Matrix,
    Precision,
    Vector,
    as_matrix,
    identity_plus_transpose,
    saturate,
    trace,
    unsaturate,
)

_with_own_derivative = functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))


@_with_own_derivative
def trace_of_expm1(schedule: ScheduleName, precision: Precision, M: Matrix) -> Scalar:
    """Computes ``tr exp(M) − n`` for M ≥ 0. Its gradient, ``exp(M)ᵀ``, takes no further product."""
    return unsaturate(trace(expm1(schedule, precision, saturate(M))))


@trace_of_expm1.defjvp
def _(
    schedule: ScheduleName, precision: Precision, primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[Scalar, Scalar]:
    F = expm1(schedule, precision, saturate(*primals))
    return unsaturate(trace(F)), jnp.sum(identity_plus_transpose(F) * tangents[0])


@_with_own_derivative
def _trace_and_row(
    schedule: ScheduleName, precision: Precision, M: Matrix
) -> tuple[Scalar, Vector]:
    F = expm1(schedule, precision, saturate(M))
    return unsaturate(trace(F)), unsaturate(F[-1])


@_trace_and_row.defjvp
def _(
    schedule: ScheduleName, precision: Precision, primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[tuple[Scalar, Vector], tuple[Scalar, Vector]]:
    M, (dM,) = saturate(*primals), tangents
    F = expm1(schedule, precision, M)
    dh, drow = (
        jnp.sum(identity_plus_transpose(F) * dM),
        last_row_tangent(schedule, precision, M, dM),
    )
    return (unsaturate(trace(F)), unsaturate(F[-1])), (dh, drow)


@jax.jit(static_argnames=("schedule", "precision"))
def acyclicity(
    A: Float[ArrayLike, "n n"], *, schedule: ScheduleName = "auto", precision: Precision = "float32"
) -> Scalar:
    """Measures how far a weighted graph is from having no cycle.

    Computes `h(A) = tr(exp(A∘A)) − n` (iDAG Eq. 69), which is zero exactly for a DAG. Nothing
    cancels in the computation, so h = 1e-8 keeps its digits in float32.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i. Float64 stays float64, and
            any other type becomes float32.
        schedule: "adaptive" looks at A and takes as few matrix products as it can. "fixed" takes
            16 and never branches, which would stall a GPU. "auto" is "fixed" on a GPU for up to
            600 nodes, and "adaptive" otherwise.
        precision: What the matrix products round their inputs to: "float32", "tensorfloat32" or
            "bfloat16". The last two are faster on a GPU or a TPU. A CPU only imitates their error.

    Returns:
        A non-negative scalar. On overflow it is +inf, never NaN.

    Example:
        >>> float(idag_jax.acyclicity(jnp.array([[0.0, 2.0], [0.0, 0.0]])))
        0.0
    """
    return trace_of_expm1(schedule, precision, as_matrix(A) ** 2)


@jax.jit(static_argnames=("schedule", "precision"))
def total_effects(
    A: Float[ArrayLike, "n n"], *, schedule: ScheduleName = "auto", precision: Precision = "float32"
) -> Matrix:
    """Measures how strongly each node affects each other node, through all paths.

    Computes `exp(A∘A)` (Algorithm 1, line 4).

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i.
        schedule: As for `acyclicity`.
        precision: As for `acyclicity`.

    Returns:
        An [n, n] matrix whose entry [i, j] is the unsigned strength of the paths from j to i.

    Example:
        >>> chain = jnp.array([[0.0, 0.0, 0.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])  # 0 → 1 → 2
        >>> round(float(idag_jax.total_effects(chain)[2, 0]), 3)
        0.5
    """
    A = as_matrix(A)
    F = expm1(schedule, precision, saturate(A * A))
    return unsaturate(F) + jnp.eye(len(A), dtype=A.dtype)


@jax.jit(static_argnames=("schedule", "precision"))
def acyclicity_and_mask(
    A: Float[ArrayLike, "n n"], *, schedule: ScheduleName = "auto", precision: Precision = "float32"
) -> tuple[Scalar, Float[Array, " n-1"]]:
    """Computes the acyclicity and each feature's total effect on the label, with one exponential.

    Both results are differentiable. On the adaptive schedule, the mask's derivative takes only
    matrix-vector products.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i. The last node is the label.
        schedule: As for `acyclicity`.
        precision: As for `acyclicity`.

    Returns:
        The scalar `acyclicity(A)`, and the mask, [n − 1], which is the label's row of
        `total_effects(A)` without its own entry.

    Example:
        >>> A = jnp.array([[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0]])  # 0 → label → 1
        >>> h, mask = idag_jax.dag.acyclicity_and_mask(A)
        >>> float(h), (mask > 0).tolist()
        (0.0, [True, False])
    """
    h, row = _trace_and_row(schedule, precision, as_matrix(A) ** 2)
    return h, row[:-1]


@jax.jit
def label_mask(A: Matrix) -> Float[Array, " n-1"]:
    """Computes the mask of `acyclicity_and_mask` alone, with no product of two matrices."""
    return unsaturate(last_row(saturate(as_matrix(A) ** 2)))[:-1]
