"""The polynomial and low-rank constraints, and every constraint by its name."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float, Scalar

from idag_jax.dag.acyclicity import acyclicity, trace_of_expm1
from idag_jax.dag.determinant import log_det_for_training
from idag_jax.dag.matrices import (
    Matrix,
    Precision,
    as_floats,
    as_matrix,
    identity_plus_transpose,
    matmul_in,
    saturate,
    trace,
    unsaturate,
)
from idag_jax.dag.power_iteration import spectral

ConstraintName = Literal["exponential", "log_det", "polynomial", "spectral"]
Constraint = ConstraintName | Callable[[Matrix], Scalar]
"""A name, or any differentiable function from A to a scalar that is zero exactly for a DAG."""


def _power_and_trace(precision: Precision, M: Matrix) -> tuple[Matrix, Scalar]:
    """Returns ``(I + M/n)ⁿ⁻¹ − I`` and ``tr (I + M/n)ⁿ − n``. Each I is left out of the sums."""
    X, matmul = saturate(M) / len(M), matmul_in(precision)
    F = X * (len(M) > 1)
    for bit in f"{len(M) - 1:b}"[1:]:
        F = saturate(2 * F + matmul(F, F))
        F = saturate(F + X + matmul(F, X)) if bit == "1" else F
    return F, unsaturate(trace(F) + trace(X) + jnp.sum(F * X.T))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _polynomial(precision: Precision, M: Matrix) -> Scalar:
    return _power_and_trace(precision, M)[1]


@_polynomial.defjvp
def _(
    precision: Precision, primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[Scalar, Scalar]:
    F, h = _power_and_trace(precision, *primals)
    return h, jnp.sum(identity_plus_transpose(F) * tangents[0])


@jax.jit(static_argnames="precision")
def polynomial(A: Float[ArrayLike, "n n"], *, precision: Precision = "float32") -> Scalar:
    """Measures how far a graph is from having no cycle, by a matrix power.

    Computes `h(A) = tr (I + A∘A/n)ⁿ − n` (DAG-GNN: Yu, Chen, Gao and Yu, 2019), in log₂ n to
    2 log₂ n matrix products. h = 1e-8 keeps its digits in float32.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i.
        precision: As for `acyclicity`.

    Returns:
        A non-negative scalar. On overflow it is +inf, never NaN.

    Example:
        >>> float(idag_jax.dag.polynomial(jnp.array([[0.0, 0.5], [1.0, 0.0]])))
        0.125
    """
    return _polynomial(precision, as_matrix(A) ** 2)


@jax.jit(static_argnames="precision")
def low_rank(
    U: Float[ArrayLike, "n rank"],
    V: Float[ArrayLike, "n rank"],
    *,
    precision: Precision = "float32",
) -> Scalar:
    """Measures how far a graph given as two factors is from having no cycle.

    The edges' strengths are `M = U Vᵀ`, which takes the place of `A∘A`. It computes
    `h = tr exp(M) − n` as `tr exp(VᵀU) − rank`, and so never forms an n×n matrix. M's diagonal
    counts as self-loops. h = 1e-8 keeps its digits in float32.

    Args:
        U: [n, rank], each factor's effect on each node. It is non-negative; signs are ignored.
        V: [n, rank], each node's effect on each factor, likewise.
        precision: As for `acyclicity`.

    Returns:
        A non-negative scalar. On overflow it is +inf, never NaN.

    Example:
        >>> U, V = jnp.array([[0.0], [0.0], [1.0]]), jnp.array([[1.0], [2.0], [0.0]])  # 0, 1 → 2
        >>> float(idag_jax.dag.low_rank(U, V))
        0.0
    """
    U, V = as_floats(U), as_floats(V)
    if U.ndim != 2 or U.shape != V.shape or not U.size:
        raise ValueError(f"The factors are both [n, rank], not {U.shape} and {V.shape}.")
    return trace_of_expm1("auto", precision, matmul_in(precision)(jnp.abs(V).T, jnp.abs(U)))


def constraint_function(
    constraint: Constraint, precision: Precision = "float32"
) -> Callable[[Matrix], Scalar]:
    """Returns the function that a constraint's name stands for, or a user's function as it is.

    Under "log_det", s rises above 1 where needed, so that training never leaves the domain.
    """
    if callable(constraint):
        return constraint
    if constraint == "spectral":
        return spectral
    by_name: dict[str, Callable[..., Scalar]] = {
        "exponential": acyclicity,
        "log_det": log_det_for_training,
        "polynomial": polynomial,
    }
    if constraint not in by_name:
        note = " low_rank takes two factors, and this graph is a whole matrix."
        raise ValueError(
            f"The constraint is a function or one of {', '.join(get_args(ConstraintName))}, "
            f"not {constraint!r}.{note * (constraint == 'low_rank')}"
        )
    return functools.partial(by_name[constraint], precision=precision)
