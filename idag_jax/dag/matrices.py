"""Arithmetic on non-negative matrices that the constraints share: it overflows to +inf, not NaN."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Scalar

Matrix = Float[Array, "n n"]
Vector = Float[Array, " n"]
Precision = Literal["float32", "tensorfloat32", "bfloat16"]
Matmul = Callable[..., Array]

_MANTISSA_BITS = {"tensorfloat32": 10, "bfloat16": 7}

# Float32 products would otherwise run in TF32 on GPUs and in bfloat16 on TPUs.
exact_matmul: Matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def matmul_in(precision: Precision) -> Matmul:
    """Returns the matrix product that rounds its inputs to `precision`, and sums in float32.

    A CPU has no such product. It rounds the inputs itself, so that it shows the same error.
    """
    if precision not in get_args(Precision):
        choices = ", ".join(get_args(Precision))
        raise ValueError(f"Unknown precision {precision!r}. Choices: {choices}.")
    if precision == "float32":
        return exact_matmul

    def matmul(left: Array, right: Array) -> Array:
        if left.dtype == jnp.float64:
            return exact_matmul(left, right)
        rounded = (lax.reduce_precision(x, 8, _MANTISSA_BITS[precision]) for x in (left, right))
        return jnp.matmul(*rounded, precision=precision)

    return matmul


def as_floats(values: ArrayLike) -> Array:
    """Keeps float64, and converts any other real type to float32."""
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise ValueError("An adjacency matrix is real, not complex.")
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def as_matrix(adjacency: ArrayLike) -> Matrix:
    A = as_floats(adjacency)
    if A.ndim != 2 or A.shape[0] != A.shape[1] or not A.size:
        raise ValueError(
            f"An adjacency matrix is square, not of shape {A.shape}. For a stack, use jax.vmap."
        )
    return A


def _ceiling(values: Array) -> float:
    return float(jnp.finfo(values.dtype).max) / 32


def saturate(values: Array) -> Array:
    """Holds overflowing values at a finite ceiling, because ``inf × 0`` would be NaN."""
    return jnp.minimum(values, _ceiling(values))


def unsaturate(values: Array) -> Array:
    """Shows values that reached the ceiling as the +inf that they stand for."""
    return jnp.where(values >= _ceiling(values), jnp.inf, values)


def trace(M: Matrix) -> Scalar:
    """Sums the diagonal. Unlike `jnp.trace`, it makes no pass over the whole matrix."""
    return M[np.diag_indices(len(M))].sum()


def identity_plus_transpose(F: Matrix) -> Matrix:
    """Returns ``(I + F)ᵀ``, which is the gradient of each constraint by A∘A, for some F."""
    return F.T + jnp.eye(len(F), dtype=F.dtype)
