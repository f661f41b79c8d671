import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest, norm
from sklearn import metrics

from idag_jax import Classification, Regression
from idag_jax.training.scores import intervals, scores


@given(seed=st.integers(0, 10**6), classes=st.integers(2, 5))
def test_classification_equals_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    y = np.append(np.arange(classes), rng.integers(classes, size=40))
    logits = (rng.normal(size=(8, classes)) * 2)[rng.integers(8, size=len(y))]  # With ties.
    chances = softmax(logits, 1)
    expected = {
        "loss": metrics.log_loss(y, chances),
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "majority_rate": np.bincount(y).max() / len(y),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, logits.argmax(1)),
        "auc": metrics.roc_auc_score(
            y, chances if classes > 2 else chances[:, 1], multi_class="ovr"
        ),
    }
    found = scores(Classification(classes), logits, y)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_calibration_error_by_hand():
    chances = np.array([[0.95, 0.05]] * 2 + [[0.35, 0.65]] * 2)
    found = scores(Classification(2), np.log(chances), np.array([0, 1, 1, 1]))
    assert found["calibration_error"] == pytest.approx((0.45 + 0.35) / 2)


def test_regression_equals_scikit_learn():
    y, guess = np.random.default_rng(0).normal(size=(2, 30))
    found = scores(Regression(), guess[:, None], y)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, guess))
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, guess))
    assert found["r2"] == pytest.approx(metrics.r2_score(y, guess))


def test_one_class_has_no_auc_and_a_perfect_score_is_not_certain():
    logits, task = np.array([[1.0, 0]] * 5 + [[0, 1.0]] * 5), Classification(2)
    assert np.isnan(scores(task, logits, np.zeros(10, int))["auc"])
    found = intervals(task, logits, logits.argmax(1))
    assert found["accuracy"] == pytest.approx(
        tuple(binomtest(10, 10).proportion_ci(method="wilson"))
    )
    assert max(found["auc"][0], found["balanced_accuracy"][0]) < 0.8


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng, covered = np.random.default_rng(0), []
    truth = {
        "auc": norm.cdf(2**-0.5),
        "balanced_accuracy": norm.cdf(0.5),
        "accuracy": norm.cdf(0.5),
    }
    for _ in range(150):
        y = (rng.random(150) < 0.25).astype(int)
        logits = np.column_stack([np.zeros(150), y - 0.5 + rng.normal(size=150)])
        found = intervals(Classification(2), logits, y)
        covered.append([found[name][0] < value < found[name][1] for name, value in truth.items()])
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.04)


def test_class_weights_scale_the_training_loss_only():
    task, logits, y = Classification(2, [1, 3]), np.zeros((2, 2), "f"), np.array([0, 1])
    np.testing.assert_allclose(task.loss(logits, y), np.log(2) * np.array([1, 3]))
    assert scores(task, logits, y)["loss"] == pytest.approx(np.log(2))
