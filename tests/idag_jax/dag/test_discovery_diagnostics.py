"""Discovery's diagnostics: private edges, interventions, hidden causes and confidence."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from idag_bench.speed import simulations
from idag_jax import learn_dag
from idag_jax.dag.discovery.diagnostics.confidence import within_rate


def test_a_treatment_that_one_site_never_gives_stays_a_parent():
    rng, site = np.random.default_rng(3), np.repeat([0, 1, 2], 400)
    treated = (rng.random(1200) < 0.4) & (site > 0)
    age = rng.normal(site, 1)
    y = 2 * treated + age + rng.normal(size=1200)
    graph = learn_dag(np.column_stack([treated, age, y]), site, target=2)
    np.testing.assert_allclose(graph.adjacency[2], [2, 1, 0], atol=0.15)
    assert graph.invariance.passing == ("x0", "x1")


@pytest.mark.parametrize("target", [1, None])
@pytest.mark.parametrize("shifted", ["cause", "intercept"])
@pytest.mark.slow
def test_a_rare_outcome_keeps_its_cause_where_its_rate_differs(shifted, target):
    site, kept = np.repeat([0, 1, 2], 1000), 0
    shift = np.array([-2.5, -1, 1])[site]
    for seed in range(20):
        rng = np.random.default_rng(seed)
        cause = rng.normal(size=3000) + shift * (shifted == "cause")
        y = rng.random(3000) < expit(cause - 3.5 + shift * (shifted == "intercept"))
        adjacency = learn_dag(np.column_stack([cause, y]), site, target=target).adjacency
        kept += adjacency[1, 0] > 0
    assert kept >= 19


@pytest.mark.parametrize("score", ["invariance", "likelihood"])
@pytest.mark.parametrize("flipped", [False, True])
def test_an_experiment_orients_what_observation_cannot(flipped, score):
    rng, site = np.random.default_rng(0), np.repeat(["observed", "trial"], 600)
    a, e, f, dose = rng.normal(size=(4, 1200))
    b = np.where(site == "trial", 2**0.5 * dose, a + e)  # The trial keeps b's mean and variance.
    X = pd.DataFrame({"a": a, "b": b, "c": b + f}).iloc[:, :: -1 if flipped else 1]
    assert not learn_dag(X[site == "observed"]).settled.any()
    graph = learn_dag(X, site, intervened={"trial": "b"}, score=score)
    edges = graph.to_networkx().edges
    assert set(edges) == {("a", "b"), ("b", "c")}
    assert edges["a", "b"] == {"weight": pytest.approx(1, abs=0.1), "settled": True}
    assert edges["b", "c"]["settled"]


@pytest.mark.parametrize("seed", range(3))
def test_a_hidden_common_cause_fails_the_test_and_settles_nothing(seed):
    x, y, hidden, e, f = np.random.default_rng(seed).normal(size=(5, 3000))
    X = pd.DataFrame({"x": x, "a": x + hidden + e, "b": y + hidden + f, "y": y})
    graph = learn_dag(X, bootstrap=10)
    assert graph.test.p_value < 0.01
    assert [set(pair) for pair in graph.test.hidden_causes] == [{"a", "b"}]
    assert not (graph.settled[1, 2] or graph.settled[2, 1])
    assert graph.confidence[1:3, 1:3][graph.adjacency[1:3, 1:3] != 0].tolist() == [0.5]
    assert learn_dag(X.assign(hidden=hidden)).test.p_value >= 0.01


def test_interacting_causes_are_named_and_make_no_confident_edge_between_their_effects():
    a, b, e, f = np.random.default_rng(0).normal(size=(4, 3000))
    shared = a + b + 2 * np.tanh(a) * np.tanh(b)
    X = pd.DataFrame({"a": a, "b": b, "c": shared + e, "d": shared + f})
    graph = learn_dag(X, required=[(i, j) for i in "ab" for j in "cd"], bootstrap=5)
    assert graph.test.not_additive == ("c", "d")
    assert {"c", "d"} in map(set, graph.test.explained_away)
    assert graph.adjacency[2, 3] == graph.adjacency[3, 2] == 0


@pytest.mark.slow
@pytest.mark.parametrize("setting", simulations.OUTSIDE_ASSUMPTIONS)
def test_confident_edges_are_real_outside_the_assumptions(setting):
    confident = real = 0
    for seed in range(2):
        X, truth = simulations.simulate(setting, 8, 1000, seed)
        graph = learn_dag(X, bootstrap=10)
        edges = (graph.adjacency != 0) & (graph.confidence >= 0.9)
        confident, real = confident + edges.sum(), real + np.sum(edges & (truth | truth.T))
    assert real >= 0.85 * confident > 0


@pytest.mark.parametrize(("rate", "kept"), [(0.01, 1), (0.1, 2), (0.4, 2), (0.5, 3)])
def test_within_rate_keeps_confident_edges_between_well_specified_variables(rate, kept):
    confidence, misspecified = np.zeros((5, 5)), np.arange(5) == 4
    confidence[0, 1:] = 1, 0.9, 0.5, 1
    found = within_rate(confidence, confidence > 0, rate, misspecified)
    assert np.flatnonzero(found).tolist() == list(range(1, kept + 1))


def test_a_false_discovery_rate_drops_edges_where_the_model_fails_its_test():
    a, b, e, g, h = np.random.default_rng(0).normal(size=(5, 3000))
    X = pd.DataFrame(
        {"a": a, "b": b, "c": a + b + 2 * np.tanh(a) * np.tanh(b) + e, "g": g, "h": g + h}
    )
    with pytest.warns(UserWarning, match="fails its own test at c"):
        graph = learn_dag(
            X, false_discovery_rate=0.1, bootstrap=10, forbidden=[("c", "a"), ("c", "b")]
        )
    assert [set(edge) for edge in graph.to_networkx().edges] == [{"g", "h"}]


@pytest.mark.parametrize("seed", [0, 2, 7])
@pytest.mark.parametrize("curve", [np.square, np.cos])
def test_a_curve_that_no_line_fits_points_from_its_cause(curve, seed):
    cause, noise, other = np.random.default_rng(seed).normal(size=(3, 1500))
    X = np.column_stack([curve(cause) + 0.3 * noise, cause, other])
    assert np.argwhere(learn_dag(X).adjacency).tolist() == [[0, 1]]


def test_a_false_discovery_rate_drops_the_weak_edge():
    X = np.random.default_rng(0).normal(size=(400, 4))
    X[:, 1] += X[:, 0]
    X[:, 3] += 0.2 * X[:, 2]
    assert np.count_nonzero(learn_dag(X).adjacency) == 2
    assert np.argwhere(learn_dag(X, false_discovery_rate=0.01).adjacency).tolist() == [[1, 0]]
