"""`auto` on tables: its parts against scikit-learn and closed forms, then the whole."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import idag_jax
from idag_jax import Classification, Regression
from idag_jax.solvers.blending import blend_near_prior
from idag_jax.solvers.conformal import fit_conformal
from idag_jax.solvers.folds import assign_folds
from idag_jax.solvers.objective import Objective, Penalties
from idag_jax.solvers.shortcuts import find_table_shortcuts
from idag_jax.solvers.tables import linear
from idag_jax.solvers.tables.portfolio import NAMES, Portfolio
from idag_jax.solvers.tables.ramps import fit_ramps
from idag_jax.solvers.training_set import TrainingSet


def sites(count=600, classes=0, seed=0, domains=3):
    """The label follows x0 and x1. Each domain moves and stretches the inputs."""
    rng = np.random.default_rng(seed)
    domain = np.arange(count) % domains
    x = rng.normal(size=(count, 3)) * (1 + domain[:, None] / 4) + domain[:, None] / 3
    y = x[:, 0] - x[:, 1] + rng.logistic(size=count) / 2
    y = np.searchsorted(np.linspace(-3, 3, classes + 1)[1:-1], y) if classes else y / y.std()
    return TrainingSet(x.astype("f"), y, domain)


def solved(rows, classes=0, **config):
    task = Classification(classes) if classes else Regression()
    columns = range(rows.x.shape[1])
    algorithm = idag_jax.auto(task=task, columns=columns, config=idag_jax.AutoConfig(**config))
    batch = {"x": rows.x[:, None], "y": rows.y[:, None], "domain": rows.domain[:, None]}
    state = algorithm.solve(algorithm.init(jax.random.key(0), batch), batch)
    return state, lambda x: np.asarray(jax.jit(algorithm.predict)(state, x))


def test_the_ridge_is_scikit_learns():
    rows = sites(classes=3)
    head, _ = linear.fit_table_head(rows, Penalties(20), 3)
    theirs = LogisticRegression(C=1 / 20, tol=1e-8).fit(rows.x, rows.y)
    ours = softmax(rows.x @ head[:-1] + head[-1], axis=1)
    np.testing.assert_allclose(ours, theirs.predict_proba(rows.x), atol=3e-3)


@pytest.mark.parametrize("gamma", [0, 5])
def test_the_anchor_penalty_is_anchor_regression(gamma):
    """It is least squares after each domain's means are stretched by √γ."""
    rows = sites()
    y = rows.y + rows.domain
    table = np.column_stack([rows.x, np.ones(len(y)), y])
    means = np.stack([table[rows.domain == each].mean(0) for each in range(3)])[rows.domain]
    table += (np.sqrt(gamma) - 1) * means
    expected = np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
    head, _ = linear.fit_table_head(rows._replace(y=y), Penalties(0, anchor=gamma - 1), 1)
    np.testing.assert_allclose(head[:3, 0], expected[:3], atol=5e-3)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("anchor", [-1, 2])
def test_the_linear_gradient_matches_finite_differences(classes, anchor):
    rows = sites(60, classes).map_features(np.float64)
    penalties = Penalties(0.05, drift=2, anchor=anchor, intercept_ridge=0.01)
    objective = Objective(rows, np.full(60, 1 / 60), penalties)
    head = np.random.default_rng(0).normal(size=(4 + 3 * (anchor < 0), classes or 1))
    slopes = approx_fprime(head.ravel(), lambda h: objective(h.reshape(head.shape))[0])
    np.testing.assert_allclose(objective(head)[1].ravel(), slopes, atol=1e-5)


@given(st.integers(0, 99), st.floats(1e3, 1e30), st.integers(1, 6))
def test_no_outlier_gets_through_the_ramps(seed, outlier, levels):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.lognormal(size=300), rng.integers(levels, size=300)]).astype("f")
    x[0, 0] = outlier
    ramps = fit_ramps(x)
    assert np.abs(ramps(np.vstack([x, -x]))).max() < 40
    assert 0.3 < ramps(x)[1:, 0].std() <= 1.01


@pytest.mark.parametrize(("present", "outputs"), [(0, 1), (2, 2), (3, 4)])
@pytest.mark.slow
def test_the_stored_arrays_give_the_candidates_weighted_sum(present, outputs):
    """For the trees, `outputs` is scikit-learn's own prediction. One case lacks a class."""
    rows, new = sites(300, present), sites(50, seed=1).x
    portfolio, rng = Portfolio(rows, outputs, 0), np.random.default_rng(0)
    weights, bias = rng.random(len(NAMES)) / 5, rng.normal(size=outputs)
    x = np.vstack([new, rows.x])
    expected = np.tensordot(weights, portfolio.outputs(x), 1) + bias
    blend = jax.jit(lambda blend, x: blend(x))(portfolio.blend(weights, bias), x)
    np.testing.assert_allclose(blend, expected, atol=3e-5)


def test_the_blend_finds_the_good_candidate_and_calibrates_it():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, 6000)
    y, domain = (rng.random(6000) < expit(odds)).astype(int), np.arange(6000) % 3
    outputs = np.stack([2 * odds, rng.normal(0, 2, 6000), -odds])[..., None] * [0, 1]
    found = blend_near_prior(outputs, TrainingSet(odds[:, None], y, domain), np.ones(3))
    blended = softmax(np.tensordot(found.weights, outputs, 1) + found.bias, axis=1)[:, 1]
    assert found.shares[0] > 0.6 and np.abs(blended - expit(odds)).mean() < 0.03


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(3, 5))
def test_leaving_out_a_fold_keeps_the_other_folds(sizes, most):
    domain = np.repeat(np.arange(len(sizes)), np.multiply(sizes, 6))
    y = np.random.default_rng(0).integers(3, size=len(domain))
    fold = assign_folds(domain, y, most)
    for kept in (fold != each for each in range(fold.max() + 1) if fold.max() > 1):
        inner = assign_folds(domain[kept], y[kept], fold.max())
        assert len({*zip(fold[kept], inner, strict=True)}) == fold.max() == inner.max() + 1


def with_column(rows, column):
    return TrainingSet(np.column_stack([rows.x, column]).astype("f"), rows.y, rows.domain)


def echo(rows, strengths, seed=1):
    noise = np.random.default_rng(seed).normal(size=len(rows.y))
    return np.array(strengths)[rows.domain] * (rows.y - rows.y.mean()) / rows.y.std() + noise


@pytest.mark.parametrize("classes", [0, 2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_only_an_effect_of_differing_strength_is_a_shortcut(classes, seed):
    rows = sites(1500, classes, seed)

    def found(column):
        return find_table_shortcuts(with_column(rows, column), np.arange(4))[0].tolist()

    assert found(echo(rows, [1, 2, 3], seed + 9)) == [False, False, False, True]
    assert found(echo(rows, [2, -1, 1], seed + 9)) == [False, False, False, True]
    assert not any(found(echo(rows, [2, 2, 2], seed + 9)))
    assert not any(found(echo(rows, [0, 0.1, 0.2], seed + 9)))


def test_a_cause_is_kept_though_its_effect_differs_by_domain():
    rows = sites(3000)
    cause = np.random.default_rng(1).normal(size=3000)
    rows = TrainingSet(rows.x, rows.y + (1 + rows.domain) * cause, rows.domain)
    assert not find_table_shortcuts(with_column(rows, cause), np.arange(4))[0].any()


def test_a_category_that_echoes_the_label_goes_as_a_whole():
    rows = sites(3000, 2)
    agrees = np.random.default_rng(1).random(3000) < np.array([0.75, 0.85, 0.95])[rows.domain]
    colour = np.eye(2)[(rows.y == agrees).astype(int)]
    found, _ = find_table_shortcuts(with_column(rows, colour), np.array([0, 1, 2, 3, 3]))
    assert found.tolist() == [False, False, False, True, True]


@pytest.mark.slow
def test_auto_survives_a_shortcut_that_reverses_unless_told_to_keep_it():
    rows, new = sites(), sites(seed=5)
    trained, x = with_column(rows, echo(rows, [1, 2, 3])), with_column(new, echo(new, [-2] * 3)).x
    for keep, (least, most) in ((False, (0.4, 0.55)), (True, (0.8, 9))):
        state, predict = solved(trained, keep_shortcuts=keep)
        assert state.extra["notes"]["shortcuts"].tolist() == [False, False, False, True]
        assert least < np.sqrt(np.mean((predict(x)[:, 0] - new.y) ** 2)) < most


@pytest.mark.slow
def test_auto_learns_a_product_that_no_linear_model_can():
    def product(rows):
        return rows.x[:, 0] * (rows.x[:, 1] > 0.3) - rows.x[:, 0] / 2.0

    rows, new = sites(), sites(seed=5)
    _, predict = solved(TrainingSet(rows.x, product(rows).astype(float), rows.domain))
    assert np.mean((predict(new.x)[:, 0] - product(new)) ** 2) < 0.15 * product(new).var()


@pytest.mark.parametrize(
    ("y", "domain"),
    [([0, 1], [0, 0]), ([0, 0, 1, 1], [0, 0, 1, 1]), ([0, 1, 0, 1, 2, 2], [0, 0, 1, 1, 2, 2])],
    ids=["two rows", "a class to a domain", "a class in one domain"],
)
def test_the_least_data_gives_finite_outputs(y, domain):
    x = np.column_stack([y, np.ones(len(y))]).astype("f")
    _, predict = solved(TrainingSet(x, np.array(y), np.array(domain)), max(y) + 1)
    assert np.isfinite(predict(x)).all()


def test_the_conformal_limit_is_the_usual_order_statistic():
    errors = np.arange(1.0, 100)
    found = fit_conformal(np.zeros((99, 1)), errors, np.zeros(99, int))
    (low, high), (_, beyond) = (found.intervals(np.zeros((1, 1)), p)[0] for p in (0.895, 0.995))
    assert (low, high, beyond) == (pytest.approx(-90), pytest.approx(90), np.inf)


def test_sets_and_intervals_cover_and_domains_count_equally():
    rng = np.random.default_rng(0)
    domain, logits = (np.arange(20_000) < 2000).astype(int), rng.normal(0, 1.5, (20_000, 5))
    y = (logits + rng.gumbel(size=logits.shape) * (1 + domain[:, None])).argmax(1)
    inside = fit_conformal(logits, y, domain).sets(logits, 0.9)[np.arange(len(y)), y]
    assert np.mean([inside[domain == d].mean() for d in (0, 1)]) == pytest.approx(0.9, abs=0.005)

    said = rng.uniform(1, 10, (20_000, 1))
    y = said[:, 0] * rng.normal(1, 0.2, 20_000)
    low, high = fit_conformal(said, y, 0 * domain).intervals(said, 0.9).T
    for part in (said[:, 0] < 4, said[:, 0] > 7):  # The width follows the noise.
        assert ((low <= y) & (y <= high))[part].mean() == pytest.approx(0.9, abs=0.03)


def test_a_few_parents_are_found_among_very_many_columns():
    rows = sites(300)
    wide = with_column(rows, np.random.default_rng(1).normal(size=(300, 1000)))
    assert linear._parents(wide.map_features(lambda x: (x - x.mean(0)) / x.std(0)), 1).tolist() == [
        0,
        1,
    ]
