"""The other constraints, each against a float64 sum in which nothing cancels."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads

from idag_jax import dag
from idag_jax.dag.acyclicity import label_mask
from idag_jax.dag.constraints import constraint_function
from tests.support import assert_portable, lowered

NODES = 45  # Not a multiple of log_det's blocks.


def power_series(M, coefficients):
    """Gives h = Σ cₖ tr Mᵏ and its gradient by M."""
    power, h, gradient = np.eye(len(M)), 0.0, 0.0
    for k, coefficient in enumerate(coefficients, 1):
        gradient = gradient + k * coefficient * power.T
        power = power @ M
        h += coefficient * np.trace(power)
    return h, gradient


SERIES = {
    "log_det": lambda n: [1 / k for k in range(1, 700)],
    "polynomial": lambda n: [math.comb(n, k) / n**k for k in range(1, n + 1)],
    "acyclicity": lambda n: [1 / math.factorial(k) for k in range(1, 150)],
}
COMPILED = {name: jax.jit(jax.value_and_grad(getattr(dag, name))) for name in (*SERIES, "spectral")}


def truth(name, A):
    A = np.asarray(A, np.float64)
    if name == "spectral":
        values, right = np.linalg.eig(A * A)
        top = values.real.argmax()
        h, by_M = values[top].real, np.outer(np.linalg.inv(right)[top], right[:, top]).real
    else:
        h, by_M = power_series(A * A, SERIES[name](len(A)))
    return h, 2 * A * by_M


def relative(value, expected):
    return np.linalg.norm(np.asarray(value, np.float64) - expected) / np.linalg.norm(expected)


def dense(n, radius, seed=0):
    A = np.random.default_rng(seed).normal(size=(n, n)) * (1 - np.eye(n))
    return (A * np.sqrt(radius / np.abs(np.linalg.eigvals(A * A)).max())).astype(np.float32)


def dag_with_a_cycle(rng, length, weight):
    """A shuffled DAG, in which one weak edge closes a chain of `length` nodes."""
    A = np.tril(rng.uniform(0.3, 1, (NODES, NODES)) * (rng.random((NODES, NODES)) < 0.08), -1)
    A[:length, :length] = weight * np.eye(length, k=-1)
    A[0, length - 1] = 1
    order = rng.permutation(NODES)
    closing = np.zeros(A.shape, bool)
    closing[0, length - 1] = True
    return (A * rng.choice([-1, 1], A.shape))[order][:, order], closing[order][:, order]


def test_a_two_cycle_by_hand():
    A = jnp.array([[0, 2.0], [0.25, 0]])  # The cycle's weight in A∘A is 1/4.
    assert dag.log_det(A) == pytest.approx(-math.log(3 / 4))
    assert dag.log_det(A, 2.0) == pytest.approx(-math.log(15 / 16))
    assert dag.polynomial(A) == pytest.approx(2 / 16)
    assert dag.spectral(A) == pytest.approx(1 / 2, rel=1e-5)
    assert dag.low_rank(A * A, jnp.eye(2)) == pytest.approx(2 * math.cosh(1 / 2) - 2, rel=1e-5)


@pytest.mark.parametrize("name", ["log_det", "polynomial"])
@given(st.integers(0, 999), st.integers(2, NODES), st.floats(-8, -2))
def test_a_weak_cycle_of_any_length_keeps_its_digits(name, seed, length, power):
    weight = 1.0 if name == "log_det" else 1 + length**0.5 / 2
    A, closing = dag_with_a_cycle(np.random.default_rng(seed), length, weight)
    A[closing] = 1e-9
    A[closing] *= np.sqrt(10**power / truth(name, A)[0])
    A = A.astype(np.float32)
    (h, gradient), (true_h, true_gradient) = COMPILED[name](A), truth(name, A)
    assert true_h == pytest.approx(10**power, rel=0.1)
    assert relative(h, true_h) < 1e-4 and relative(gradient, true_gradient) < 1e-4


@given(st.integers(0, 999), st.integers(1, 12), st.floats(-8, 0))
def test_a_weak_cycle_through_any_number_of_factors_keeps_its_digits(seed, length, power):
    rng = np.random.default_rng(seed)
    level = np.append(np.arange(13), rng.integers(13, size=NODES - 13))[:, None]
    U, V = ((level == np.arange(12) + step) * rng.uniform(0.8, 2, (NODES, 12)) for step in (1, 0))
    U[0, length - 1] = 1e-20
    U[0, length - 1] *= 10**power / power_series(U @ V.T, SERIES["acyclicity"](NODES))[0]
    U, V = (factor.astype(np.float32) for factor in (U, V))
    true_h, by_M = power_series(U.astype(float) @ V.T, SERIES["acyclicity"](NODES))
    h, (by_U, by_V) = jax.value_and_grad(dag.low_rank, (0, 1))(U, V)
    assert max(relative(h, true_h), relative(by_U, by_M @ V), relative(by_V, by_M.T @ U)) < 1e-4


@pytest.mark.parametrize("name", ["log_det", "polynomial", "spectral"])
@pytest.mark.parametrize(("nodes", "radius"), [(3, 0.5), (NODES, 1e-3), (NODES, 0.9), (131, 0.7)])
def test_dense_graphs_match_float64(name, nodes, radius):
    A = dense(nodes, radius)
    (h, gradient), (true_h, true_gradient) = COMPILED[name](A), truth(name, A)
    assert relative(h, true_h) < 2e-5
    assert relative(gradient, true_gradient) < (3e-3 if name == "spectral" else 2e-5)


@pytest.mark.parametrize("name", ["log_det", "polynomial", "spectral"])
@pytest.mark.parametrize("weight", [0.1, 1, 1e4])
def test_a_dag_of_any_depth_and_weight_gives_exactly_zero(name, weight):
    A, closing = dag_with_a_cycle(np.random.default_rng(0), NODES, weight)
    h, gradient = COMPILED[name](np.where(closing, 0, A))
    assert h == 0 and not gradient.any()


@pytest.mark.parametrize("radius", [1.001, 2, 50, 1e30])
def test_log_det_is_infinite_outside_its_domain(radius):
    A = dense(NODES, radius)
    h, gradient = COMPILED["log_det"](A)
    assert h == np.inf and not gradient.any()
    assert dag.log_det(A, 2 * radius) == pytest.approx(truth("log_det", dense(NODES, 0.5))[0], 1e-4)
    assert dag.log_det(A, -1.0) == np.inf
    in_training, gradient = jax.value_and_grad(constraint_function("log_det"))(A)
    assert 0 < in_training < np.inf and np.vdot(gradient, A) > 0


def test_two_strong_cycles_do_not_cancel_in_the_determinant():
    A = np.kron(np.eye(2), [[0, 2.0], [2, 0]])
    assert np.linalg.det(np.eye(4) - A * A) > 0 and dag.log_det(A) == np.inf


def test_overflow_is_infinite():
    A = dense(NODES, 1e30)
    assert dag.polynomial(A) == dag.low_rank(A, A) == np.inf


@pytest.mark.parametrize("name", ["log_det", "polynomial", "low_rank", "label_mask"])
def test_derivatives_match_finite_differences_to_second_order(x64, name):
    function = label_mask if name == "label_mask" else getattr(dag, name)
    A = dense(23, 0.5).astype(float)
    arguments = {"log_det": (A, 1.5), "low_rank": (abs(A[:, :3]) + 0.1, abs(A[:, 3:6]) + 0.1)}
    check_grads(function, arguments.get(name, (A,)), order=2, eps=1e-6)


@pytest.mark.parametrize("radius", [0.01, 3, 40, 75])
def test_the_mask_alone_is_the_exponentials_last_row(radius):
    A = dense(NODES, radius)
    assert relative(label_mask(A), scipy.linalg.expm(A.astype(float) ** 2)[-1, :-1]) < 1e-4


@pytest.mark.parametrize("name", COMPILED)
def test_vmap_and_jvp_agree_with_grad(name):
    stack = np.stack([dense(NODES, 0.5), np.tril(dense(NODES, 5)), dense(NODES, 1e-3, seed=1)])
    function = jax.vmap(getattr(dag, name))
    values, slopes = jax.jvp(function, (stack,), (stack[::-1],))
    for A, direction, value, slope in zip(stack, stack[::-1], values, slopes, strict=True):
        h, gradient = COMPILED[name](A)
        np.testing.assert_allclose([value, slope], [h, np.vdot(gradient, direction)], 2e-3)


@pytest.mark.parametrize("length", [2, 3, 7, 20])
@pytest.mark.parametrize("closing_weight", [1e-4, 1])
def test_spectral_converges_on_a_single_cycle(length, closing_weight):
    A, closing = dag_with_a_cycle(np.random.default_rng(length), length, 1.0)
    A[closing] = closing_weight
    h, gradient = COMPILED["spectral"](A)
    radius = closing_weight ** (2 / length)
    assert h == pytest.approx(radius, rel=1e-3)
    assert gradient[closing] * closing_weight == pytest.approx(2 * radius / length, rel=1e-2)


def test_a_sparse_graph_gives_what_the_dense_one_gives():
    A = dense(NODES, 3) * (np.random.default_rng(0).random((NODES, NODES)) < 0.15)
    sparse = BCOO.fromdense(A, nse=np.count_nonzero(A) + 5)  # With padding.

    def of_weights(weights):
        return dag.spectral(BCOO((weights, sparse.indices), shape=A.shape))

    h, by_weight = jax.value_and_grad(of_weights)(sparse.data)
    true_h, true_gradient = truth("spectral", A)
    assert relative(h, true_h) < 1e-4 and relative(by_weight[:-5], true_gradient[A != 0]) < 3e-3


def test_a_warm_start_saves_iterations_and_finds_a_new_cycle():
    A = np.pad(dense(NODES - 2, 1), (0, 2))
    h, state = dag.spectral_and_state(A)
    cold, warm = (dag.spectral(A, start, max_iterations=0) for start in (None, state))
    assert abs(warm - h) < 1e-5 < abs(cold - h)
    A[-1, -2] = A[-2, -1] = 1.5
    assert dag.spectral(A, state) == pytest.approx(1.5**2, rel=1e-4)


@pytest.mark.parametrize("name", SERIES)
def test_a_lower_precision_costs_what_its_mantissa_says(name):
    A = dense(NODES, 0.5)
    for precision, bits in (("tensorfloat32", 10), ("bfloat16", 7)):
        gradient = jax.grad(functools.partial(getattr(dag, name), precision=precision))(A)
        assert 2.0 ** -(bits + 8) < relative(gradient, truth(name, A)[1]) < 2.0**-bits
    with pytest.raises(ValueError, match="Unknown precision 'half'"):
        getattr(dag, name)(A, precision="half")


@pytest.mark.parametrize("name", ["log_det", "polynomial", "spectral", "low_rank", "sparse"])
def test_it_lowers_for_accelerators(name):
    indices = np.argwhere(np.ones((NODES, NODES))).astype(np.int32)
    others = {
        "low_rank": lambda A: dag.low_rank(A, A),
        "sparse": lambda A: dag.spectral(BCOO((A.ravel(), indices), shape=A.shape)),
    }
    function = others.get(name) or constraint_function(name)
    text = lowered(jax.value_and_grad(function), dense(NODES, 0.5))
    assert_portable(text)
    assert all("HIGHEST" in line for line in text.splitlines() if "hlo.dot_general" in line)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dag.log_det(np.ones((2, 3))), "square"),
        (lambda: dag.spectral(BCOO.fromdense(np.ones((2, 3)))), "square"),
        (lambda: dag.low_rank(np.ones((4, 2)), np.ones((2, 4))), r"both \[n, rank\]"),
        (lambda: constraint_function("low_rank"), "takes two factors"),
        (lambda: constraint_function("notears"), "one of exponential, log_det"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
