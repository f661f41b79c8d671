"""``exp(M) − I`` of a non-negative matrix, without a single subtraction.

A Taylor polynomial of ``M / 2ˢ`` is squared s times by ``F ← 2F + F²``. Every term is
non-negative, so each entry keeps its relative precision however small it is, and an entry that no
walk reaches stays exactly zero.

The work is chosen from ``Mᵏ·1``, the weight of the walks of length k, at one matrix-vector product
each. That bounds the error far more tightly than ``‖M‖ᵏ`` does on the near-DAGs that training
meets: a label with 512 unit parents has norm 512 and needs no squaring at all.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

Matrix = Float[Array, "n n"]
Vector = Float[Array, " n"]
Count = Int[Array, ""]

_DEGREE = 8
_MAX_SQUARINGS = 16  # A matrix that asks for more overflows.
_SMALLEST_TRACE = 1e-8  # Long cycles lighter than this are not worth another squaring.
_ROW_TERMS = 2 * _DEGREE + 1
_ROW_SQUARINGS = 2  # _ROW_TERMS terms converge on any matrix that needs no more than this.

# Float32 products would otherwise run in TF32 on GPUs and in bfloat16 on TPUs.
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _ceiling(values: Array) -> float:
    return float(jnp.finfo(values.dtype).max) / 16


def saturate(values: Array) -> Array:
    """Holds overflowing values at a finite ceiling, because ``inf × 0`` would be NaN."""
    return jnp.minimum(values, _ceiling(values))


def unsaturate(values: Array) -> Array:
    """Shows values that reached the ceiling as the +inf that they stand for."""
    return jnp.where(values >= _ceiling(values), jnp.inf, values)


def _product(left: Array, right: Array) -> Array:
    return saturate(_matmul(left, right))


@jax.custom_batching.custom_vmap
def _largest_in_batch(count: Count) -> Count:
    """The identity, but under `vmap` the batch's maximum, so that branches stay branches."""
    return count


@_largest_in_batch.def_vmap
def _(size: int, batched: list[bool], count: Array) -> tuple[Count, bool]:
    return _largest_in_batch(jnp.max(count, axis=0, initial=0)), False


def _series(M: Matrix, first: Vector, terms: int) -> Float[Array, "terms n"]:
    """``Mᵏ·first / k!`` for k from 0."""

    def extend(term: Vector, k: Array) -> tuple[Vector, Vector]:
        return _product(M, term / k), term

    last, others = lax.scan(extend, first, jnp.arange(1, terms, dtype=M.dtype))
    return jnp.vstack([others, last])


def _walks(M: Matrix) -> Float[Array, "terms n"]:
    """The weight of the walks into each node, by length, up to one past the highest degree."""
    return _series(M, jnp.ones_like(M[0]), _DEGREE + 2)


def _tolerance(M: Matrix) -> float:
    return 64 * float(jnp.finfo(M.dtype).eps)


def _squarings_until(error: Array, allowed: Array | float) -> Count:
    """After s squarings the error is at most ``M⁹ exp(M) / (9! 2⁸ˢ)``, entry by entry."""
    gains = np.ldexp(1.0, _DEGREE * np.arange(_MAX_SQUARINGS)).astype(error.dtype)
    return jnp.sum(error > allowed * gains, dtype=jnp.int32)


def _squarings_for_norm(M: Matrix, walks: Array) -> Count:
    return _squarings_until(jnp.max(walks[-1]), _tolerance(M))


class _Plan(NamedTuple):
    polynomial: Count  # An index into _POLYNOMIALS.
    squarings: Count


def _plan(M: Matrix, M2: Matrix) -> _Plan:
    """The cheapest evaluation that is accurate in norm and, relatively, in its trace."""
    M, M2 = lax.stop_gradient((M, M2))
    walks = _walks(M)
    least_trace = jnp.trace(M) + jnp.trace(M2) / 2
    allowed = _tolerance(M) * jnp.minimum(least_trace, 1)
    polynomial = jnp.where(walks[3].sum() <= allowed, 0, jnp.where(walks[5].sum() <= allowed, 1, 2))

    # A near-DAG's trace can lie wholly in cycles longer than the degree. Three squarings weigh
    # every cycle of up to 14 edges to 1e-4; float64 is given more.
    for_trace = _squarings_until(
        walks[-1].sum(), _tolerance(M) * jnp.maximum(least_trace, _SMALLEST_TRACE)
    )
    for_trace = jnp.minimum(for_trace, 3 if M.dtype == jnp.float32 else 7)
    squarings = jnp.maximum(_squarings_for_norm(M, walks), for_trace)
    return _Plan(_largest_in_batch(polynomial), _largest_in_batch(squarings))


def _degree_2(X: Matrix, X2: Matrix) -> Matrix:
    return X + X2 / 2


def _degree_4(X: Matrix, X2: Matrix) -> Matrix:
    return X + X2 / 2 + _product(X2, X / 6 + X2 / 24)


def _degree_8_coefficients() -> tuple[float, ...]:
    """Matches the powers 8 down to 3 of `_degree_8` with 1/k!. All six come out positive."""
    a = math.sqrt(1 / 40320)
    b = 1 / 5040 / (2 * a)
    c_plus_e = (1 / 720 - b * b) / a
    d = (1 / 120 - b * c_plus_e) / a
    half_slope = (c_plus_e - a * d / b) / 2
    e = half_slope + math.sqrt(half_slope**2 + b * d + a / (6 * b) - 1 / 24)
    return a, b, c_plus_e - e, d, e, (1 / 6 - d * e) / b


def _degree_8(X: Matrix, X2: Matrix) -> Matrix:
    """Sastre's factoring, which needs one product fewer than Paterson and Stockmeyer's."""
    a, b, c, d, e, f = _degree_8_coefficients()
    Y = _product(X2, a * X2 + b * X)
    return X + X2 / 2 + f * Y + _product(Y + c * X2 + d * X, Y + e * X2)


_POLYNOMIALS = (_degree_2, _degree_4, _degree_8)


def _scaled(M: Matrix, M2: Matrix, squarings: Count) -> tuple[Matrix, Matrix]:
    scale = 1 / jnp.left_shift(1, squarings).astype(M.dtype)  # Exact, unlike exp2.
    return M * scale, M2 * (scale * scale)


def _square(F: Matrix) -> Matrix:
    return saturate(2 * F + _matmul(F, F))


@jax.custom_jvp
def expm1(M: Matrix) -> Matrix:
    """``exp(M) − I`` for a saturated ``M ≥ 0``, in one to three products plus the squarings."""
    M2 = _product(M, M)
    plan = _plan(M, M2)
    F = saturate(lax.switch(plan.polynomial, _POLYNOMIALS, *_scaled(M, M2, plan.squarings)))
    return lax.fori_loop(0, plan.squarings, lambda _, F: _square(F), F)


def _expm1_fixed_length(M: Matrix) -> Matrix:
    """The same function through a loop of fixed length, which reverse mode can transpose."""
    M2 = _product(M, M)
    squarings = _plan(M, M2).squarings

    def square_if_due(F: Matrix, done: Count) -> tuple[Matrix, None]:
        return lax.cond(done < squarings, _square, lambda F: F, F), None

    F = saturate(_degree_8(*_scaled(M, M2, squarings)))
    return lax.scan(square_if_due, F, jnp.arange(_MAX_SQUARINGS))[0]


def _tangent(M: Matrix, dM: Matrix) -> Matrix:
    return jax.jvp(_expm1_fixed_length, (M,), (dM,))[1]


expm1.defjvps(lambda dM, _, M: _tangent(M, dM))


def _last_row_series(M: Matrix, dM: Matrix) -> Vector:
    terms = _series(M.T, jnp.zeros_like(M[0]).at[-1].set(1), _ROW_TERMS)
    # One thin product, so that the gradient is one thin product too and not a sum of outer ones.
    pushes = _matmul(terms, dM)

    def extend(term: Vector, inputs: tuple[Vector, Array]) -> tuple[Vector, Vector]:
        push, k = inputs
        term = (_matmul(term, M) + push) / k
        return term, term

    lengths = jnp.arange(2, _ROW_TERMS + 1, dtype=M.dtype)
    return pushes[0] + lax.scan(extend, pushes[0], (pushes[1:], lengths))[1].sum(0)


def last_row_tangent(M: Matrix, dM: Matrix) -> Vector:
    """The derivative of ``exp(M)``'s last row along ``dM``.

    It takes matrix-vector products alone, unless the graph is so far from a DAG (in float32, h
    above about 50) or so deep and strong that their series would not converge.
    """
    plain = lax.stop_gradient(M)
    converges = _largest_in_batch(_squarings_for_norm(plain, _walks(plain))) <= _ROW_SQUARINGS
    # Without the checkpoint, the branch not taken would still fill its residuals with zeros.
    in_full = jax.checkpoint(lambda M, dM: _tangent(M, dM)[-1])
    return lax.cond(converges, _last_row_series, in_full, M, dM)
