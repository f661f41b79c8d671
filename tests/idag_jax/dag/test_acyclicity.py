import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import assume, given
from hypothesis import strategies as st
from jax.test_util import check_grads

from idag_jax import acyclicity, total_effects
from idag_jax.dag import acyclicity_and_mask

SCHEDULES = {
    name: jax.jit(jax.value_and_grad(functools.partial(acyclicity, schedule=name)))
    for name in ("auto", "fixed")
}
value_and_grad = SCHEDULES["auto"]
on_both_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


def series(A):
    """exp(A∘A) − I term by term in float64. SciPy's own trace loses h = 1e-8 to cancellation."""
    M = np.square(np.asarray(A, np.float64))
    total = term = M
    for k in range(2, 200):
        term = term @ M / k
        total = total + term
    return total


def relative(value, truth):
    return np.linalg.norm(np.asarray(value, np.float64) - truth) / np.linalg.norm(truth)


def dense(n, radius, seed=0):
    return np.random.default_rng(seed).normal(size=(n, n)) * np.sqrt(radius / n) * (1 - np.eye(n))


def random_dag(n, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    lower = np.tril(rng.uniform(0.5, 1.5, (n, n)) * (rng.random((n, n)) < 4 / n), -1)
    order = rng.permutation(n)
    return (scale * lower * rng.choice([-1, 1], (n, n)))[order][:, order]


def test_a_two_cycle_by_hand():
    h, gradient = value_and_grad(jnp.array([[0, 2.0], [0.5, 0]]))
    assert h == pytest.approx(2 * math.cosh(1) - 2, rel=1e-5)
    np.testing.assert_allclose(gradient, math.sinh(1) * np.array([[0, 1], [4, 0]]), rtol=1e-5)


@pytest.mark.parametrize("radius", [1e-3, 0.05, 0.5, 1, 3, 10, 60])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@on_both_schedules
def test_random_graphs_match_scipy(schedule, x64, radius, dtype, tolerance):
    A = dense(65, radius).astype(dtype)
    E = series(A) + np.eye(65)
    assert relative(scipy.linalg.expm(np.square(A, dtype=np.float64)), E) < 1e-10
    h, gradient = SCHEDULES[schedule](A)
    assert h.dtype == gradient.dtype == dtype
    assert relative(h, np.trace(series(A))) < tolerance
    assert relative(gradient, 2 * A * E.T) < tolerance
    assert relative(total_effects(A, schedule=schedule), E) < tolerance


@pytest.mark.parametrize("target", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("length", [2, 3, 4, 5, 8, 9, 12, 14, 15, 18, 30, 60])
@pytest.mark.parametrize("background", [0.0, 0.1, 1.0])
@on_both_schedules
def test_near_dags_keep_their_digits(schedule, target, length, background):
    A = np.zeros((64, 64))
    A[length:, length:] = random_dag(64 - length, length, background)
    ring = np.arange(length)
    A[ring, ring - 1 + length * (ring == 0)] = (target * math.factorial(length - 1)) ** (
        0.5 / length
    )
    A = A.astype(np.float32)
    F = series(A)
    h, gradient = SCHEDULES[schedule](A)
    assert np.trace(F) == pytest.approx(target, rel=0.01)
    assert relative(h, np.trace(F)) < 1e-4
    assert relative(gradient, 2 * A * F.T) < 1e-4


@given(
    seed=st.integers(0, 10**6),
    length=st.integers(2, 64),
    power=st.floats(-8, 4),
    short=st.sampled_from([0, 1e-4, 0.1]),
)
@on_both_schedules
def test_a_cycle_of_any_length_has_its_whole_weight(schedule, seed, length, power, short):
    """Its edges are uneven, and it may lie beside a DAG and a cycle of two."""
    rng, ring = np.random.default_rng(seed), np.arange(length)
    A, logs = np.zeros((72, 72)), rng.normal(0, 0.3, length)
    logs += (power * math.log(10) + math.lgamma(length)) / (2 * length) - logs.mean()
    A[ring, np.roll(ring, 1)], A[length:70, length:70] = np.exp(logs), random_dag(70 - length, seed)
    A[70, 71], A[71, 70] = 1, short
    A = A.astype(np.float32)
    F = series(A)
    h, gradient = SCHEDULES[schedule](A)
    if np.trace(F) > np.finfo(np.float32).max:  # A strong cycle of two.
        assert h == np.inf
        return
    assume(np.trace(F) < 1e30)  # Near the largest float32, the gradient overflows first.
    assert relative(h, np.trace(F)) < 1e-4
    assert relative(gradient, 2 * A * F.T) < 1e-4


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0.05, 0.5, 1, 2]), weak=st.floats(-5, -1))
def test_one_weak_edge_against_a_dag(seed, scale, weak):
    A = random_dag(64, seed, scale)
    effect, cause = np.unravel_index(np.abs(A).argmax(), A.shape)
    A[cause, effect] = 10**weak
    A = A.astype(np.float32)
    F = series(A)
    h, gradient = value_and_grad(A)
    assert relative(h, np.trace(F)) < 1e-4
    assert relative(gradient, 2 * A * F.T) < 1e-4


@pytest.mark.parametrize("weight", [1.0, 2.0])
def test_a_chain_shows_every_coefficient_of_the_series(x64, weight):
    effects = total_effects(weight * np.eye(15, k=-1))[:, 0]
    expected = [weight ** (2 * k) / math.factorial(k) for k in range(15)]
    np.testing.assert_allclose(effects, expected, rtol=1e-14)


def test_a_weak_cycle_at_513_nodes():
    A = np.zeros((513, 513), np.float32)
    A[-1, :-1], A[7, -1] = 1, 1e-4
    assert acyclicity(A) == pytest.approx(1e-8, rel=1e-5, abs=0)


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0, 1e-3, 1, 30, 1e3, 1e12, 1e25]))
@on_both_schedules
def test_a_dag_gives_exactly_zero_at_any_norm(schedule, seed, scale):
    h, gradient = SCHEDULES[schedule](random_dag(64, seed, scale).astype(np.float32))
    assert h == 0
    assert not np.any(gradient)


def test_one_strong_edge():
    A = jnp.array([[0, 1000.0], [0, 0]])
    h, gradient = value_and_grad(A)
    assert h == 0
    assert np.isfinite(gradient).all()
    np.testing.assert_array_equal(total_effects(A), [[1, 1e6], [0, 1]])


def test_a_lopsided_cycle_is_not_lost_to_scaling():
    assert acyclicity([[0, 1e8], [1e-8, 0]]) == pytest.approx(2 * math.cosh(1) - 2, rel=1e-4)


@pytest.mark.parametrize("weight", [1.0, 1e4, 1e30])
@on_both_schedules
def test_overflow_is_inf_and_spares_an_isolated_node(schedule, weight):
    A = np.zeros((401, 401), np.float32)
    A[:400, :400] = weight * (1 - np.eye(400))
    h, gradient = SCHEDULES[schedule](A)
    assert h == np.inf
    assert not np.isnan(gradient).any()
    np.testing.assert_array_equal(total_effects(A, schedule=schedule)[-1], np.eye(401)[-1])


def test_nan_is_passed_on():
    assert np.isnan(acyclicity([[0, np.nan], [1, 0]]))


def everything(A):
    h, mask = acyclicity_and_mask(A)
    return acyclicity(A) + h + jnp.sum(jnp.sin(mask)) + jnp.sum(total_effects(A)[0])


@pytest.mark.slow
def test_vmap_over_small_and_large_norms_is_clean():
    graphs = [dense(8, 0), dense(8, 1e-6), dense(8, 2), dense(8, 8), random_dag(8, 0, 3)]
    stack = jnp.asarray(np.stack(graphs), jnp.float32)
    with jax.debug_nans():
        values, gradients = jax.vmap(jax.value_and_grad(everything))(stack)
        summed = jax.grad(lambda stack: jax.vmap(everything)(stack).sum())(stack)
    for A, value, gradient in zip(stack, values, gradients, strict=True):
        alone = jax.value_and_grad(everything)(A)
        np.testing.assert_allclose(value, alone[0], rtol=1e-4)
        np.testing.assert_allclose(gradient, alone[1], atol=1e-3 * np.abs(alone[1]).max())
    np.testing.assert_allclose(summed, gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("function", [acyclicity, total_effects, acyclicity_and_mask])
@pytest.mark.slow
def test_derivatives_match_finite_differences_to_second_order(x64, function):
    for radius in (0.02, 4):
        A = jnp.asarray(dense(5, radius) + 0.1 * np.eye(5))
        check_grads(function, (A,), order=2, modes=("fwd", "rev"), eps=1e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("radius", [0.01, 1, 3, 20])
@on_both_schedules
def test_the_mask_and_its_gradient_match_scipys_frechet_derivative(schedule, radius):
    A = dense(33, radius).astype(np.float32)
    weights = np.zeros((33, 33))
    weights[-1, :-1] = np.random.default_rng(1).normal(size=32)
    E, adjoint = scipy.linalg.expm_frechet(np.square(A, dtype=np.float64).T, weights)
    assert relative(acyclicity_and_mask(A, schedule=schedule)[1], E.T[-1, :-1]) < 2e-5
    by_mask = jax.grad(lambda A: acyclicity_and_mask(A, schedule=schedule)[1] @ weights[-1, :-1])(A)
    by_matrix = jax.grad(lambda A: jnp.sum(total_effects(A, schedule=schedule) * weights))(A)
    assert relative(by_mask, 2 * A * adjoint) < 1e-4
    assert relative(by_matrix, 2 * A * adjoint) < 1e-4


def test_the_mask_holds_ancestors_and_not_children():
    A = np.zeros((4, 4))
    A[1, 0], A[3, 1], A[2, 3] = 2, 3, 5  # z0 → z1 → label → z2
    np.testing.assert_allclose(acyclicity_and_mask(A)[1], [4 * 9 / 2, 9, 0], rtol=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, jnp.bfloat16])
def test_any_real_type_is_computed_in_float32(dtype):
    h = acyclicity(np.array([[0, 1], [1, 0]]).astype(dtype))
    assert h.dtype == np.float32
    assert h == pytest.approx(2 * math.cosh(1) - 2, rel=1e-5)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 2, 2), (0, 0)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="square"):
        acyclicity(np.zeros(shape))


def test_every_product_asks_for_full_precision():
    with jax.default_matmul_precision(None):
        text = jax.jit(jax.grad(everything)).lower(jnp.zeros((8, 8))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("depth", [3, 4, 5, 7])
def test_the_masks_gradient_follows_an_edge_that_would_join_two_chains(depth):
    """No walk is longer than `depth`, but the derivative's are twice as long."""
    A = np.float32(2 * np.eye(2 * depth + 2, k=-1))
    A[depth + 1, depth] = 1e-6
    weights = np.zeros_like(A)
    weights[-1, 0] = 1
    adjoint = scipy.linalg.expm_frechet(np.square(A, dtype=np.float64).T, weights)[1]
    gradient = jax.grad(lambda A: acyclicity_and_mask(A)[1][0])(A)
    assert relative(gradient, 2 * A * adjoint) < 1e-4


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ValueError, match="Choices: auto, adaptive, fixed"):
        acyclicity(np.eye(2), schedule="quick")
