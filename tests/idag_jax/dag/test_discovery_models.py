"""Kinds, scales, curves and effects, each against an independent truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, log_softmax

from idag_bench.speed import simulations
from idag_jax import dag, learn_dag
from idag_jax.dag.discovery.model import likelihoods


def skeleton(graph):
    return {frozenset(edge) for edge in graph.to_networkx().edges}


def scipy_losses(kind, X, y, parameters):
    if kind == "binary":
        return -stats.bernoulli.logpmf(y, expit(parameters[:2] @ X + parameters[2]))
    if kind == "count":
        mean, r = np.exp(parameters[:2] @ X + parameters[2]), np.exp(parameters[3])
        return -stats.nbinom.logpmf(y, r, r / (r + mean))
    if kind == "ordinal":
        slopes = np.outer([-1, 0, 1], parameters[:2])
    else:
        slopes = np.vstack([[0, 0], parameters[:4].reshape(2, 2)])
    logits = slopes @ X + np.append(0, parameters[-2:])[:, None]
    return -log_softmax(logits, axis=0)[y, np.arange(len(y))]


@pytest.mark.parametrize("kind", ["binary", "categorical", "ordinal", "count"])
def test_each_likelihood_is_scipys_and_is_maximised(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 600))
    latent = X[0] - 0.5 * X[1] + rng.logistic(size=600)
    y = np.digitize(latent, [0] if kind == "binary" else [-1, 1])
    y = rng.poisson(np.exp(latent / 3)) if kind == "count" else y
    fit = likelihoods.fit(kind, X, y, y.max() + 1)
    np.testing.assert_allclose(
        fit.optimum.losses, scipy_losses(kind, X, y, fit.parameters), atol=1e-9
    )
    best = optimize.minimize(lambda p: scipy_losses(kind, X, y, p).sum(), 0 * fit.parameters)
    assert fit.loss == pytest.approx(best.fun, abs=0.01)


def test_the_kernel_densitys_gain_is_the_divergence_from_a_gaussian():
    rng = np.random.default_rng(0)
    divergence = stats.norm.entropy() - stats.laplace(scale=0.5**0.5).entropy()
    gains = likelihoods.density_gains(rng.laplace(0, 0.5**0.5, 100_000))
    assert gains.mean() == pytest.approx(divergence, abs=0.005)
    assert likelihoods.density_gains(rng.normal(size=2000)).sum() < likelihoods.DENSITY_PENALTY


@pytest.fixture(scope="module")
def clinic():
    rng = np.random.default_rng(0)
    age, ward = rng.normal(size=2000), rng.choice(4, 2000)
    grade = np.digitize(age + rng.normal(size=2000), [-1, 0, 1])
    visits = rng.poisson(np.exp(0.5 + np.array([0, 1, -1, 0.5])[ward]))
    return pd.DataFrame(
        {
            "age": age,
            "ward": np.array([*"wxyz"])[ward],
            "grade": pd.Categorical.from_codes(grade, ["none", "mild", "bad", "dire"], True),
            "visits": visits,
            "died": rng.random(2000) < expit(grade + 0.4 * visits - 3),
        }
    )


CLINIC = [("age", "grade"), ("ward", "visits"), ("grade", "died"), ("visits", "died")]


def test_a_frame_of_every_kind_gives_one_node_for_each_column(clinic):
    before = clinic.copy()
    graph = learn_dag(clinic, bootstrap=5)
    assert list(graph.kinds.values()) == ["continuous", "categorical", "ordinal", "count", "binary"]
    assert skeleton(graph) == set(map(frozenset, CLINIC))
    assert graph.levels["grade"] == ("none", "mild", "bad", "dire")
    network = graph.to_networkx()
    assert network.nodes["ward"] == {"kind": "categorical"}
    assert network.edges["visits", "died"] == {
        "weight": graph.adjacency[4, 3],
        "settled": True,
        "confidence": pytest.approx(1, abs=0.01),
    }
    pd.testing.assert_frame_equal(clinic, before)


def test_numbered_categories_are_recognised_and_a_given_kind_is_kept(clinic):
    numbered = clinic.assign(ward=pd.factorize(clinic.ward, sort=True)[0])
    assert learn_dag(numbered).kinds["ward"] == "categorical"
    assert learn_dag(numbered, kinds={"visits": "continuous"}).kinds["visits"] == "continuous"


def test_curves_are_chosen_only_where_they_help():
    x, e, f = np.random.default_rng(0).normal(size=(3, 1000))
    curved = np.column_stack([x, np.cos(2 * x) + 0.5 * e, f])
    graph = learn_dag(curved)
    assert (graph.mechanisms, np.argwhere(graph.adjacency).tolist()) == ("curves", [[1, 0]])
    assert not learn_dag(curved, mechanisms="linear").adjacency.any()
    assert learn_dag(np.column_stack([x, x + e, f])).mechanisms == "linear"


@pytest.mark.slow
@pytest.mark.parametrize("change", [np.exp, np.sinh, expit])
def test_a_monotone_change_of_the_columns_keeps_the_skeleton(change):
    X, truth = simulations.simulate("linear Gaussian", 20, 2000, 102)  # Plain ranks fail here.
    plain, changed = skeleton(learn_dag(X)), skeleton(learn_dag(change(X)))
    assert len(plain ^ changed) <= 1
    assert len(plain) >= truth.sum() - 1


@pytest.mark.parametrize("setting", ["outliers", "heavy tails", "additive non-linear"])
def test_small_graphs_outside_the_linear_gaussian_model(setting):
    X, truth = simulations.simulate(setting, 8, 2000, 0)
    found = learn_dag(X).adjacency
    assert simulations.skeleton_f1(found != 0, truth) >= 0.9
    assert dag.is_acyclic(found)


@pytest.mark.slow
def test_unrelated_skewed_columns_get_no_edges():
    graphs = [learn_dag(simulations.unrelated(6, 300, seed).X) for seed in range(20)]
    assert sum(graph.adjacency.any() for graph in graphs) <= 2


def test_effects_are_least_squares_with_whites_intervals():
    rng = np.random.default_rng(0)
    a, e, f = rng.normal(size=(3, 2000))
    b = 2 * a + e
    y = 3 * b - a + f
    X = pd.DataFrame({"a": a, "b": b, "y": y})
    graph = learn_dag(X, target="y", required=[("a", "b"), ("b", "y"), ("a", "y")])
    of_a, of_b = graph.effects
    design = np.column_stack([a, b, np.ones(2000)])
    weights = np.linalg.lstsq(design, y)[0]
    influence = np.linalg.pinv(design) * (y - design @ weights)
    half_width = stats.t.ppf(0.975, 1997) * np.sqrt(np.sum(influence[0] ** 2) * 2000 / 1997)
    assert of_a.direct == pytest.approx(weights[0] + half_width * np.array([0, -1, 1]))
    assert of_a.total.value == pytest.approx(np.polyfit(a, y, 1)[0])
    assert of_a.total.low < 5 < of_a.total.high
    assert of_b.total == pytest.approx(of_b.direct)


@pytest.mark.parametrize("seed", range(12))
def test_degenerate_small_tables_give_a_finite_dag(seed):
    rng = np.random.default_rng(seed)
    rows = [9, 30, 120, 600][seed % 4]
    z = rng.normal(size=rows)
    columns = {
        "spike": (np.arange(rows) == 0) * 1.0,
        "mostly zero": np.maximum(z - 1, 0) + (np.arange(rows) == 1),
        "huge": np.exp(10 * z),
        "sign": z > np.median(z),
        "rare": np.where(np.arange(rows) < 2, [*"ab"] * (rows // 2) + ["a"] * (rows % 2), "c"),
        "count": rng.poisson(np.exp(z)) + np.arange(rows) % 2,
        "z": z,
    }
    sites = np.arange(rows) * 3 // rows if seed % 3 else None
    graph = learn_dag(pd.DataFrame(columns), sites, target=seed % 7, bootstrap=2)
    assert dag.is_acyclic(graph.adjacency)
    assert np.isfinite(graph.adjacency).all()
    assert ((graph.confidence >= 0) & (graph.confidence <= 1)).all()
    assert 0 <= graph.test.p_value <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"age": "count"}}, "age is not a count"),
        ({"kinds": {"age": "ordinal"}}, "2,000 values, and as ordinal it may have 20"),
        ({"kinds": {"ward": "continuous"}}, "ward is text"),
        ({"kinds": {"age": "real"}}, "A kind is one of"),
        ({"mechanisms": "trees"}, "one of auto, linear, curves"),
        ({"mechanisms": "curves", "search": False}, "need the search"),
        ({"false_discovery_rate": 10}, "between 0 and 1"),
        ({"intervened": {0: "age"}}, "at least two domains"),
        ({"intervened": {2: "age"}, "domains": np.arange(2000) % 2}, "Unknown domain 2"),
    ],
)
def test_invalid_kinds_and_interventions_are_explained(clinic, options, message):
    with pytest.raises(ValueError, match=message):
        learn_dag(clinic, **options)
