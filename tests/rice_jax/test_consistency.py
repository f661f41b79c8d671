import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.special import softmax

from rice_jax import consistency_loss

OUTPUTS = np.array([[0.0, 0], [1, 1]])
VIEWS = np.array([[[3.0, 4], [1, 0]], [[1, 1], [1, 3]]])  # Distances: [[5, 1], [0, 2]].


def test_eq_7_by_hand():
    assert consistency_loss(OUTPUTS, VIEWS) == (5 + 2) / 2
    assert consistency_loss(OUTPUTS, VIEWS, squared=True) == (25 + 4) / 2


def test_appendix_c1_by_hand():
    means = np.array([25 / 2, 5 / 2])
    loss = consistency_loss(OUTPUTS, VIEWS, squared=True, maximum="batch")
    assert loss == pytest.approx(softmax(0.2 * means) @ means)
    assert consistency_loss(OUTPUTS, VIEWS, maximum="batch", sharpness=1e3) == pytest.approx(2.5)


@pytest.mark.parametrize(("maximum", "expected"), [("example", 1.5), ("batch", 1.5)])
def test_missing_views_are_ignored_whatever_they_hold(maximum, expected):
    views = VIEWS.copy()
    views[:, 0] = np.nan
    loss = lambda o: consistency_loss(o, views, view_mask=[[0, 1], [0, 1]], maximum=maximum)  # noqa: E731
    value, gradient = jax.value_and_grad(loss)(OUTPUTS)
    assert value == expected
    assert np.isfinite(gradient).all()


def test_padding_is_not_averaged_over():
    assert consistency_loss(OUTPUTS, VIEWS, mask=[True, False]) == 5


@pytest.mark.parametrize("maximum", ["example", "batch"])
def test_equal_outputs_have_zero_loss_and_zero_gradient(maximum):
    with jax.debug_nans():
        value, gradients = jax.value_and_grad(consistency_loss, (0, 1))(
            OUTPUTS, OUTPUTS[:, None], maximum=maximum
        )
    assert value == 0
    assert not any(np.any(gradient) for gradient in gradients)


def test_gradients_match_finite_differences(x64):
    rng = np.random.default_rng(0)
    check_grads(consistency_loss, (rng.normal(size=(4, 3)), rng.normal(size=(4, 2, 3))), order=1)


@given(st.integers(0, 10**6))
def test_adding_a_view_never_lowers_the_loss(seed):
    rng = np.random.default_rng(seed)
    outputs, views = rng.normal(size=(4, 3)), rng.normal(size=(4, 3, 3))
    assert consistency_loss(outputs, views) >= consistency_loss(outputs, views[:, :2]) > 0


def test_a_missing_view_axis_is_refused():
    with pytest.raises(ValueError, match=r"\[batch, views, k\]"):
        consistency_loss(OUTPUTS, OUTPUTS)
