"""``exp(M) − I`` of a non-negative matrix, without a single subtraction.

A Taylor polynomial of ``M / 2ˢ`` is squared s times by ``F ← 2F + F²``. Every term is
non-negative, so each entry keeps its relative precision however small it is, and an entry that no
walk reaches stays exactly zero.

The work is chosen from ``Mᵏ·1``, the weight of the walks of length k, at one matrix-vector product
each. That bounds the error far more tightly than ``‖M‖ᵏ`` does on the near-DAGs that training
meets: a label with 512 unit parents has norm 512 and needs no squaring at all.

A GPU must stop and tell the host which branch to take, so there is a fixed schedule as well.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from idag_jax.dag.matrices import (
    Matmul,
    Matrix,
    Precision,
    Vector,
    exact_matmul,
    matmul_in,
    saturate,
    trace,
)

Count = Int[Array, ""]
ScheduleName = Literal["auto", "adaptive", "fixed"]

_ORDERS = (2, 4, 8, 14)  # The polynomials' orders, which take 1, 2, 3 and 4 products.
_SHORTFALL = (0.22, 0.65, 1.0)  # The share of the terms 15, 16 and 17 that the last one lacks.
_TERMS = _ORDERS[-1] + len(_SHORTFALL) + 1
_SHORT_SERIES = 8
_MAX_SQUARINGS = 12  # A matrix that asks for more overflows.
_MOST_FOR_TRACE = 4
_LEAST_TRACE = 1e-8  # A smaller h need not keep its digits.
_MOST_NODES_FIXED = 600  # Up to here a product should cost a GPU no more than a stall does.


def _product(left: Array, right: Array) -> Array:
    return saturate(exact_matmul(left, right))


@jax.custom_batching.custom_vmap
def _largest_in_batch(count: Count) -> Count:
    """Returns `count`, or under `vmap` the batch's maximum, so that only one branch runs."""
    return count


@_largest_in_batch.def_vmap
def _(size: int, batched: list[bool], count: Array) -> tuple[Count, bool]:
    return _largest_in_batch(jnp.max(count, axis=0, initial=0)), False


def _series(
    times_M: Callable[[Vector], Vector], first: Vector, count: int = _TERMS
) -> Float[Array, "terms n"]:
    """Computes the terms ``Mᵏ·first / k!`` for k from 0."""

    def extend(term: Vector, k: Array) -> tuple[Vector, Vector]:
        return times_M(term / k), term

    last, others = lax.scan(extend, first, jnp.arange(1, count, dtype=first.dtype))
    return jnp.vstack([others, last])


def _walks(M: Matrix) -> Float[Array, "terms n"]:
    """Computes the weight of the walks into each node, by length."""
    return _series(functools.partial(_product, lax.stop_gradient(M)), jnp.ones_like(M[0]))


def _tolerance(values: Array) -> float:
    return 128 * float(jnp.finfo(values.dtype).eps)


def _errors(walks: Array) -> Float[Array, "squarings n"]:
    """Gives the error in ``exp(X)·1`` for each X = M / 2ˢ, times the 2ˢ of the squarings."""
    s, powers = np.arange(_MAX_SQUARINGS)[:, None], np.arange(_TERMS)[-len(_SHORTFALL) :]
    lacking = np.ldexp(_SHORTFALL, s - s * powers)
    return exact_matmul(lacking.astype(walks.dtype), walks[-len(_SHORTFALL) :])


def _squarings(walks: Array) -> Count:
    """Counts the squarings needed to bring every row's sum within the tolerance."""
    scales = np.ldexp(1.0, -np.arange(_MAX_SQUARINGS)[:, None] * np.arange(_TERMS))
    sums = exact_matmul((scales * _tolerance(walks)).astype(walks.dtype), walks)
    return _largest_in_batch(jnp.sum(jnp.any(_errors(walks) > sums, axis=1), dtype=jnp.int32))


def _squarings_for_trace(M2: Matrix, walks: Array, least_trace: Array) -> Count:
    """Counts those that also bring the trace within it, which may be far smaller than a row's sum.

    All of the error may lie on long cycles, and grow on the way round as fast as the longest walks
    do. But a few more squarings than the rows need are enough for any cycle that does not overflow.
    """
    growth = jnp.max((_TERMS - 1) * walks[-1] / jnp.where(walks[-2] > 0, walks[-2], 1))
    allowed = _tolerance(walks) * jnp.maximum(least_trace, _LEAST_TRACE) * jnp.exp(-growth)
    # A cycle is a walk, and also a walk two edges shorter that one entry of M² closes.
    totals, lengths = walks.sum(1, keepdims=True), np.arange(2, _TERMS)[:, None]
    closed = totals[:-2] * lax.stop_gradient(M2).max() / (lengths * (lengths - 1)).astype(M2.dtype)
    errors, for_rows = _errors(saturate(jnp.minimum(totals[2:], closed))), _squarings(walks)
    needed = jnp.sum(errors > 2 * allowed, dtype=jnp.int32)
    most = jnp.minimum(for_rows + _MOST_FOR_TRACE, _MAX_SQUARINGS)
    return _largest_in_batch(jnp.clip(needed, for_rows, most))


def _polynomial(walks: Array, least_trace: Array) -> Count:
    """Picks the cheapest polynomial whose missing terms are negligible beside the trace."""
    missing = jnp.stack([walks[order + 1 :].sum() for order in _ORDERS[:-1]])
    too_low = missing > _tolerance(walks) * jnp.minimum(least_trace, 1)
    return _largest_in_batch(jnp.sum(too_low, dtype=jnp.int32))


def _saturated(matmul: Matmul, left: Matrix, right: Matrix) -> Matrix:
    return saturate(matmul(left, right))


def _degree_2(matmul: Matmul, X: Matrix, X2: Matrix) -> Matrix:
    return X + X2 / 2


def _degree_4(matmul: Matmul, X: Matrix, X2: Matrix) -> Matrix:
    return X + X2 / 2 + _saturated(matmul, X2, X / 6 + X2 / 24)


def _degree_8_coefficients() -> tuple[float, ...]:
    """Matches the powers 8 down to 3 of `_degree_8` with 1/k!. All six come out positive."""
    a = math.sqrt(1 / 40320)
    b = 1 / 5040 / (2 * a)
    c_plus_e = (1 / 720 - b * b) / a
    d = (1 / 120 - b * c_plus_e) / a
    half_slope = (c_plus_e - a * d / b) / 2
    e = half_slope + math.sqrt(half_slope**2 + b * d + a / (6 * b) - 1 / 24)
    return a, b, c_plus_e - e, d, e, (1 / 6 - d * e) / b


def _degree_8(matmul: Matmul, X: Matrix, X2: Matrix) -> Matrix:
    """Evaluates the series to degree 8 by Sastre's factoring.

    That needs one product fewer than Paterson and Stockmeyer's.
    """
    a, b, c, d, e, f = _degree_8_coefficients()
    Y = _saturated(matmul, X2, a * X2 + b * X)
    return X + X2 / 2 + f * Y + _saturated(matmul, Y + c * X2 + d * X, Y + e * X2)


def _degree_16(matmul: Matmul, X: Matrix, X2: Matrix) -> Matrix:
    """Evaluates a polynomial that matches the series to the power 14, with one more product.

    The thirteen conditions leave two constants free. These are the numerical solution that comes
    closest to the powers 15 and 16 with no constant negative.
    """
    Y = _saturated(matmul, X2, 0.0003614962639585962 * X2 + 0.00316344446110999 * X)
    Z = _saturated(
        matmul,
        Y + 0.009158297433261908 * X2 + 0.2003855079026162 * X,
        Y + 0.029200853301221758 * X2 + 0.007787764961406206 * X,
    )
    W = _saturated(
        matmul,
        Z + 6.822700601763711 * Y + 0.2525921689786007 * X2 + 1.948700977465955 * X,
        Z + 1.1447207468562 * Y + 0.044310704297763445 * X2,
    )
    return W + 10.35152216143058 * Z + 5.047604166390878 * Y + 0.48384587787780564 * X2 + X


def _scaled(M: Matrix, M2: Matrix, squarings: Count) -> tuple[Matrix, Matrix]:
    scale = 1 / jnp.left_shift(1, squarings).astype(M.dtype)  # Exact, unlike exp2.
    return M * scale, M2 * (scale * scale)


def _square(matmul: Matmul, F: Matrix) -> Matrix:
    return saturate(2 * F + matmul(F, F))


def _by_schedule(schedule: ScheduleName, adaptive: Any, fixed: Any, *matrices: Matrix) -> Array:
    if schedule not in get_args(ScheduleName):
        raise ValueError(
            f"Unknown schedule {schedule!r}. Choices: {', '.join(get_args(ScheduleName))}."
        )
    if schedule == "auto" and len(matrices[0]) <= _MOST_NODES_FIXED:
        return lax.platform_dependent(*matrices, cuda=fixed, rocm=fixed, default=adaptive)
    return (fixed if schedule == "fixed" else adaptive)(*matrices)


def _expm1_fixed(matmul: Matmul, M: Matrix) -> Matrix:
    """Computes `expm1` with every squaring that any matrix may need, and so with no branch."""
    X = M * 2.0**-_MAX_SQUARINGS
    F = saturate(_degree_16(matmul, X, _saturated(matmul, X, X)))
    return lax.fori_loop(0, _MAX_SQUARINGS, lambda _, F: _square(matmul, F), F, unroll=True)


def _expm1_adaptive(matmul: Matmul, M: Matrix) -> Matrix:
    """Computes `expm1` in 1 to 4 products plus squarings.

    On a CPU a pass over a matrix costs a sixth of a product. So each branch saturates and scales
    for itself, where those passes fuse with others.
    """
    M2, walks = matmul(M, M), _walks(M)

    def unscaled(polynomial: Callable[..., Matrix]) -> Callable[[], Matrix]:
        return lambda: saturate(polynomial(matmul, M, saturate(M2)))

    def scaled_and_squared() -> Matrix:
        squarings = _squarings_for_trace(saturate(M2), walks, least_trace)
        F = saturate(_degree_16(matmul, *_scaled(M, saturate(M2), squarings)))
        return lax.fori_loop(0, squarings, lambda _, F: _square(matmul, F), F)

    least_trace = lax.stop_gradient(trace(M) + trace(M2) / 2)
    branches = [*map(unscaled, (_degree_2, _degree_4, _degree_8)), scaled_and_squared]
    return lax.switch(_polynomial(walks, least_trace), branches)


def _expm1_transposable(matmul: Matmul, M: Matrix) -> Matrix:
    """Computes `_expm1_adaptive` in a loop of fixed length, which reverse mode can transpose."""
    squarings = _squarings(_walks(M))

    @jax.checkpoint  # Reverse mode then keeps one matrix for each turn.
    def square_if_due(F: Matrix, done: Count) -> tuple[Matrix, None]:
        return lax.cond(done < squarings, lambda F: _square(matmul, F), lambda F: F, F), None

    F = saturate(_degree_16(matmul, *_scaled(M, _saturated(matmul, M, M), squarings)))
    return lax.scan(square_if_due, F, jnp.arange(_MAX_SQUARINGS))[0]


def _tangent(exponential: Callable[[Matrix], Matrix], M: Matrix, dM: Matrix) -> Matrix:
    return jax.jvp(exponential, (M,), (dM,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def expm1(schedule: ScheduleName, precision: Precision, M: Matrix) -> Matrix:
    """Computes ``exp(M) − I`` for a saturated ``M ≥ 0``."""
    adaptive, fixed = (
        functools.partial(f, matmul_in(precision)) for f in (_expm1_adaptive, _expm1_fixed)
    )
    return _by_schedule(schedule, adaptive, fixed, M)


@expm1.defjvp
def _(
    schedule: ScheduleName, precision: Precision, primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[Matrix, Matrix]:
    adaptive, fixed = (
        functools.partial(_tangent, functools.partial(f, matmul_in(precision)))
        for f in (_expm1_transposable, _expm1_fixed)
    )
    tangent = _by_schedule(schedule, adaptive, fixed, *primals, *tangents)
    return expm1(schedule, precision, *primals), tangent


def _last_row_terms(count: int, M: Matrix) -> Float[Array, "terms n"]:
    return _series(lambda term: _product(term, M), jnp.zeros_like(M[0]).at[-1].set(1), count)


def _last_row_series(count: int, M: Matrix, dM: Matrix) -> Vector:
    terms = _last_row_terms(count, M)
    # One thin product, so that the gradient is one thin product too and not a sum of outer ones.
    pushes = exact_matmul(terms, dM)

    def extend(term: Vector, inputs: tuple[Vector, Array]) -> tuple[Vector, Vector]:
        push, k = inputs
        term = (exact_matmul(term, M) + push) / k
        return term, term

    lengths = jnp.arange(2, count + 1, dtype=M.dtype)
    return pushes[0] + lax.scan(extend, pushes[0], (pushes[1:], lengths))[1].sum(0)


def _short_series_suffices(walks: Array) -> Array:
    """Tests whether a short series gives the derivative within the tolerance.

    The derivative of ``Mᵏ`` sums ``Mᵃ·dM·Mᵇ`` over a + b = k − 1, which the walks bound.
    """
    a, b = np.indices((_TERMS, _TERMS))
    factorial = np.cumprod([1.0, *range(1, 2 * _TERMS)])
    shares = factorial[a] * factorial[b] / factorial[a + b + 1] * (a + b >= _SHORT_SERIES)
    heaviest = walks.max(1)
    return _product(_product(heaviest, shares.astype(walks.dtype)), heaviest) <= _tolerance(walks)


def _by_long_enough_series(function: Callable[..., Vector], M: Matrix, *others: Matrix) -> Vector:
    """Calls `function(count, M, *others)` with enough terms for exp(M)'s last row.

    Each squaring that the exponential needs doubles the length. The longest series reaches as far
    as the largest number does: to a spectral radius of 88 in float32, and 709 in float64.
    """
    longest = (64 if M.dtype == jnp.float64 else 16) * _TERMS
    counts, walks = (_SHORT_SERIES, _TERMS, 2 * _TERMS, 4 * _TERMS, longest), _walks(M)
    longer = _largest_in_batch(jnp.int32(~_short_series_suffices(walks)))
    branches = [functools.partial(function, count) for count in counts]
    return lax.switch(longer * (1 + _squarings(walks)), branches, M, *others)


def last_row_tangent(schedule: ScheduleName, precision: Precision, M: Matrix, dM: Matrix) -> Vector:
    """Computes the derivative of ``exp(M)``'s last row along ``dM``."""

    def fixed(M: Matrix, dM: Matrix) -> Vector:
        return _tangent(functools.partial(_expm1_fixed, matmul_in(precision)), M, dM)[-1]

    adaptive = functools.partial(_by_long_enough_series, _last_row_series)
    return _by_schedule(schedule, adaptive, fixed, M, dM)


@jax.custom_jvp
def last_row(M: Matrix) -> Vector:
    """Computes the last row of ``exp(M) − I``, by products with vectors alone."""
    return _by_long_enough_series(lambda n, M: saturate(_last_row_terms(n, M)[1:].sum(0)), M)


@last_row.defjvp
def _(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Vector, Vector]:
    return last_row(*primals), _by_long_enough_series(_last_row_series, *primals, *tangents)
