"""The solved heads, against scikit-learn, finite differences and RICE's own loss."""

import jax
import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.linear_model import LogisticRegression, Ridge

import idag_jax
import rice_jax
from idag_jax import Classification, ProbeConfig, Regression, fit
from idag_jax.solvers.auto import SPEC as AUTO
from idag_jax.solvers.linear.heads import LINEAR_PROBE
from idag_jax.solvers.objective import Objective, Penalties, balanced_weights, fit_head
from idag_jax.solvers.training_set import TrainingSet
from tests.support import assert_trees_equal

TASK = Classification(3)


def batch_of(size=60, seed=0):
    """Features 0 to 2 show the class; 3 shows it too, with a sign that depends on the domain."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=(size, 3))
    x = rng.normal(size=(size, 3, 6)) + 2 * np.eye(6)[y]
    x[..., 3] += (y - 1) * np.array([3, 1, -1])
    views = x[:, :, None] + rng.normal(size=(size, 3, 2, 6)) * [0, 0, 0, 3, 1, 1]
    mask = rng.random((size, 3, 2)) < 0.7
    return {"x": x.astype("f"), "y": y, "views": views.astype("f"), "view_mask": mask}


def rows_of(batch):
    x, views = batch["x"].reshape(-1, 6).astype(float), batch["views"].reshape(-1, 2, 6)
    having = [np.flatnonzero(each) for each in batch["view_mask"].reshape(-1, 2).T]
    own = tuple((rows, views[rows, at].astype(float)) for at, rows in enumerate(having))
    return TrainingSet(x, batch["y"].ravel(), np.tile(np.arange(3), len(batch["y"])), own)


def test_the_optimum_is_scikit_learns():
    rows, zero = rows_of(batch_of()), np.zeros((7, 3))
    weights = balanced_weights(rows)
    np.testing.assert_allclose(np.bincount(3 * rows.domain + rows.y, weights), 1 / 9)
    truth = LogisticRegression(C=100, tol=1e-10).fit(rows.x, rows.y, weights)
    head, _ = fit_head(rows, Penalties(0.01), zero, tolerance=1e-14)
    np.testing.assert_allclose(head[:-1], truth.coef_.T, atol=1e-4)

    rows = rows._replace(y=rows.x[:, 0] ** 2)
    truth = Ridge(0.05).fit(rows.x, rows.y, balanced_weights(rows))
    head, _ = fit_head(rows, Penalties(0.1), zero[:, :1], tolerance=1e-14)
    np.testing.assert_allclose(head[:, 0], [*truth.coef_, truth.intercept_], atol=1e-4)


def test_the_gradient_is_right_and_the_consistency_is_eq_7():
    batch, rng = batch_of(10), np.random.default_rng(0)
    rows, head, prior = rows_of(batch), rng.normal(size=(7, 3)), rng.normal(size=(6, 3))
    even = np.full(30, 1 / 30)

    def at(flat, *weights):
        return Objective(rows, even, Penalties(*weights), prior)(flat.reshape(7, 3))

    numeric = approx_fprime(head.ravel(), lambda flat: at(flat, 0.1, 2, 0.3, 0.4)[0])
    np.testing.assert_allclose(at(head, 0.1, 2, 0.3, 0.4)[1].ravel(), numeric, atol=1e-4)
    present = batch["view_mask"].reshape(-1, 2)
    outputs = rows.x @ head[:-1], batch["views"].reshape(-1, 2, 6) @ head[:-1]
    eq_7 = rice_jax.consistency_loss(*outputs, mask=present.any(1), view_mask=present)
    assert at(head, 0, 0, 1)[0] - at(head, 0)[0] == pytest.approx(float(eq_7), rel=1e-4)


def test_drift_and_consistency_each_take_weight_off_the_shifting_feature():
    rows = rows_of(batch_of(200))

    def reliance(*weights):
        head, _ = fit_head(rows, Penalties(1e-3, *weights), np.zeros((7, 3)))
        return np.linalg.norm(head[3]) / np.linalg.norm(head[0])

    assert max(reliance(100), reliance(0, 0.3)) < reliance() / 2


def test_the_settings_fix_the_path_and_the_ridge_pulls_toward_the_class_names():
    config = ProbeConfig(ridge=1e4, consistency_weight=0.25, drift_weight=2, from_class_names=True)
    names = np.eye(3, 6)[::-1]
    algorithm = idag_jax.linear_probe(task=TASK, config=config, class_embeddings=names)
    state = fit(algorithm, [batch_of()]).state
    (only,) = LINEAR_PROBE.report(state, [])["candidates"]
    assert only["head"] == "from class names, ridge 1e+04, drift 2, RICE 0.25"
    kernel = np.asarray(state.extra["heads"][0, :-1])
    np.testing.assert_allclose(kernel / kernel.max(), names.T, atol=1e-2)


def test_folds_groups_the_domains():
    def left_out_loss(folds):
        algorithm = idag_jax.linear_probe(task=TASK, config=ProbeConfig(folds=folds))
        return fit(algorithm, [batch_of()]).state.extra["left_out_loss"]

    assert left_out_loss(2) != left_out_loss(3) == left_out_loss(4)


def test_a_view_that_changes_the_label_gets_no_share():
    batch = batch_of(200)
    batch["views"] = batch["views"][..., [1, 2, 0, 3, 4, 5]]
    heads = AUTO.report(fit(idag_jax.auto(task=TASK), [batch]).state, [])["candidates"]
    assert sum(each["share"] for each in heads) == pytest.approx(1)
    assert [each["share"] for each in heads if "RICE" in each["head"]] == [0, 0, 0]


@pytest.mark.slow
def test_auto_trusts_good_class_names_and_not_bad_ones():
    few = [{name: batch_of(2, seed)[name] for name in "xy"} for seed in range(100, 110)]
    new = batch_of(200, seed=1)

    def accuracy(batches, names):
        algorithm = idag_jax.auto(task=TASK, class_embeddings=names)
        states = (algorithm.solve(algorithm.init(jax.random.key(0), b), b) for b in batches)
        predict = jax.jit(algorithm.predict)
        predicted = [np.argmax(predict(state, new["x"][:, 1]), 1) for state in states]
        return np.mean(np.array(predicted) == new["y"][:, 1])

    assert accuracy(few, 10 * np.eye(3, 6)) > accuracy(few, None) + 0.1
    assert accuracy([batch_of(100)], 10 * np.eye(3, 6)[::-1]) > 0.8


def test_regression_one_domain_and_resuming(tmp_path):
    x = batch_of(300)["x"][:, :1] + 5
    batch = {"x": x, "y": x[..., 0] / np.linalg.norm(x, axis=-1) * 10}
    algorithm = idag_jax.auto(task=Regression())
    first = fit(algorithm, [batch], checkpoint_dir=tmp_path)
    assert first.history[0]["loss"] < batch["y"].var() / 50
    again = fit(algorithm, [batch] * 3, checkpoint_dir=tmp_path)
    assert_trees_equal(again.state.extra, first.state.extra)
