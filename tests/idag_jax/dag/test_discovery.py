import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression

from idag_bench import synthetic
from idag_bench.synthetic import CAUSE, EFFECT, LABEL
from idag_jax import dag, learn_dag
from idag_jax.dag.discovery.model import families, likelihoods, scores
from idag_jax.dag.discovery.search import equivalence


def linear_data(nodes=8, rows=1000, seed=0, kind="random"):
    rng = np.random.default_rng(seed)
    A = synthetic.random_dag(kind, nodes, rng)
    return synthetic.sample(A, rng.standard_normal((rows, nodes))), A


def three_nodes(setting, seed=0, rows=500):
    return synthetic.cause_label_effect(setting, rows, np.random.default_rng(seed))


def test_the_scores_are_the_papers_equations(x64):
    X, _ = linear_data(5, 50)
    X -= X.mean(0)
    A, covariance = 0.2 * np.random.default_rng(1).normal(size=(5, 5)), X.T @ X / 50
    residuals = X - X @ A.T
    assert scores.least_squares(A, covariance) == pytest.approx(np.sum(residuals**2) / 100)
    mixing = np.linalg.inv(np.eye(5) - A)
    density = multivariate_normal(cov=mixing * residuals.var(0) @ mixing.T).logpdf(X).mean()
    value = scores.likelihood(A, covariance, covariance[None], np.ones(1), np.ones(5, bool))
    assert value == pytest.approx(-density - 2.5 * (1 + np.log(2 * np.pi)))


def test_regressions_equal_numpy_and_scikit_learn():
    X, _ = linear_data(5, 300)
    X = (X - X.mean(0)) / X.std(0)
    weights, variances = families.linear_regression(X.T @ X / 300, 0, [1, 3])
    np.testing.assert_allclose(weights, np.linalg.lstsq(X[:, [1, 3]], X[:, 0])[0])
    assert variances[4] == pytest.approx(np.linalg.lstsq(X[:, [1, 3, 4]], X[:, 0])[1][0] / 300)
    y = (X[:, 0] + np.random.default_rng(0).normal(size=300) > 0.5) * 1
    peer = LogisticRegression(C=1e9, tol=1e-9).fit(X[:, :1], y)
    expected = [*peer.coef_[0], *peer.intercept_]
    fit = likelihoods.fit("binary", X[:, :1].T, y, tolerance=1e-11)
    np.testing.assert_allclose(fit.parameters, expected, rtol=2e-3)


@pytest.mark.parametrize("search", [True, False])
def test_least_squares_recovers_eq_26_where_regression_is_biased(search):
    X, domains = three_nodes("equal noise", rows=5000)
    X = X[domains == 1]
    graph = learn_dag(X, score="least-squares", search=search)
    np.testing.assert_allclose(graph.adjacency, [[0, 0, 0], [0, 0, 1], [1, 0, 0]], atol=0.05)
    np.testing.assert_allclose(np.linalg.lstsq(X[:, :2], X[:, 2])[0], [0.5, 0.5], atol=0.05)
    assert graph.converged
    assert graph.history[-1]["h"] <= (1e-2 if search else 1e-8) < graph.history[0]["h"]
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize("setting", synthetic.LABEL_SETTINGS)
@pytest.mark.slow
def test_the_invariance_score_finds_the_true_parent(setting, standardised):
    found = 0
    for seed in range(20):
        X, domains = three_nodes(setting, seed)
        graph = learn_dag(X / X.std(0) if standardised else X, domains, target=LABEL)
        found += graph.parents(LABEL) == ("x0",)
    assert found >= 19
    assert graph.invariance.passing == ("x0",)
    assert graph.settled[EFFECT, LABEL]
    cause_shifts = setting != "equal noise"
    assert graph.settled[LABEL, CAUSE] == cause_shifts


@pytest.mark.slow
def test_the_targets_parents_are_found_in_random_graphs_with_shifted_domains():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        A = synthetic.random_dag("random", 10, rng)
        target = int(np.argmax(A.any(0) & A.any(1)))
        graph = learn_dag(*synthetic.shifted_domains(A, target, 1000, rng), target=target)
        np.testing.assert_allclose(graph.adjacency[target], A[target], atol=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_a_binary_targets_parent_and_child_are_found(seed):
    rng, domains = np.random.default_rng(seed), np.repeat([0, 1, 2], 1000)
    cause = rng.normal(size=3000) * 2.0 ** (domains - 1)
    y = rng.random(3000) < expit(2 * cause)
    X = np.column_stack([cause, y * (1 + domains) + 0.3 * rng.normal(size=3000), y])
    graph = learn_dag(X, domains, target=2)
    assert (graph.parents(2), graph.parents(1)) == (("x0",), ("x2",))
    assert graph.invariance.passing == ("x0",)


def test_a_shifted_label_leaves_no_passing_set():
    X, domains = three_nodes("quiet child")
    X[:, LABEL] += domains
    test = learn_dag(X, domains, target=LABEL).invariance
    assert (test.passing, test.sets_tried) == (None, 4)
    assert test.p_value < 1e-6


def test_an_edge_private_to_one_domain_drops_out():
    X, domains = three_nodes("quiet child", rows=1000)
    private = np.random.default_rng(1).normal(size=len(X))
    X[:, EFFECT] += private * (domains == 0)
    X = np.column_stack([X, private])
    assert learn_dag(X, mechanisms="linear").adjacency[EFFECT, 3] != 0
    graph = learn_dag(X, domains, target=LABEL)
    assert np.argwhere(graph.adjacency).tolist() == [[EFFECT, LABEL], [LABEL, CAUSE]]
    assert graph.private[EFFECT, 3]


@pytest.mark.parametrize("kind", ["random", "scale-free"])
@pytest.mark.slow
def test_thirty_nodes_are_recovered_from_raw_and_standardised_data(kind):
    X, A = linear_data(30, kind=kind)
    assert dag.compare(learn_dag(X, score="least-squares").adjacency, A).hamming_distance <= 1
    assert dag.compare(learn_dag(X / X.std(0)).adjacency, A).hamming_distance <= 15


@pytest.mark.parametrize("seed", range(3))
def test_units_do_not_change_the_default_graph(seed):
    X, _ = linear_data(seed=seed)
    units = 10.0 ** np.random.default_rng(seed).integers(-6, 6, 8)
    rescaled = learn_dag(X * units + 100 * units).adjacency
    np.testing.assert_allclose(rescaled / units[:, None] * units, learn_dag(X).adjacency, rtol=1e-6)


@pytest.mark.parametrize("search", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_graph_is_acyclic_and_the_input_untouched(search):
    X = np.round(10 * linear_data(rows=60)[0]).astype(np.int16)
    X.flags.writeable = False
    counts = []
    for threshold in (0, 0.8, 1e9):
        A = learn_dag(X, threshold=threshold, search=search).adjacency
        assert dag.is_acyclic(A)
        assert (np.abs(A[A != 0]) > threshold).all()
        counts.append(np.count_nonzero(A))
    assert counts[0] > counts[1] > counts[2]


@pytest.mark.parametrize("score", ["likelihood", "least-squares"])
def test_more_variables_than_rows_gives_a_dag_and_a_warning(score):
    with pytest.warns(UserWarning, match=r"more variables \(30\) than rows \(12\)"):
        A = learn_dag(linear_data(30, 12)[0], score=score).adjacency
    assert dag.is_acyclic(A)
    assert np.isfinite(A).all()


def test_a_constant_column_gets_no_edge_and_a_duplicate_gets_one():
    X, _ = three_nodes("equal noise")
    with pytest.warns(UserWarning, match="Constant variables get no edges: x3"):
        A = learn_dag(np.column_stack([X, np.ones(len(X)), 2 * X[:, 0]])).adjacency
    assert not (A[3].any() or A[:, 3].any())
    assert A[4, 0] == pytest.approx(2) or A[0, 4] == pytest.approx(0.5)


@pytest.mark.parametrize("search", [True, False])
@pytest.mark.parametrize("container", [list, set, iter, lambda pairs: np.array(pairs)])
def test_forbidden_and_required_edges_are_respected(container, search):
    frame = pd.DataFrame(three_nodes("equal noise")[0], columns=["cause", "effect", "label"])
    frame["noise"] = np.random.default_rng(1).normal(size=len(frame))
    graph = learn_dag(
        frame,
        forbidden=container([("cause", "label"), ("label", "effect")]),
        required=container([("noise", "cause")]),
        threshold=0.2,
        search=search,
    )
    assert "cause" not in graph.parents("label")
    assert "label" not in graph.parents("effect")
    assert "noise" in graph.parents("cause")
    assert graph.settled[CAUSE, 3]


def test_confidence_separates_strong_edges_from_weak_ones():
    X = np.random.default_rng(0).normal(size=(400, 4))
    X[:, 1] += X[:, 0]
    X[:, 3] += 0.17 * X[:, 2]
    graph = learn_dag(X, bootstrap=40)
    assert graph.confidence[1, 0] == 1
    assert 0.1 < graph.confidence[3, 2] < 0.9
    assert not graph.settled.any()


def colliders(edges):
    adjacent = edges | edges.T
    pairs = itertools.combinations(range(len(edges)), 2)
    return {
        (a, b, c)
        for a, b in pairs
        if not adjacent[a, b]
        for c in np.flatnonzero(edges[:, a] & edges[:, b])
    }


@pytest.mark.parametrize("seed", range(25))
def test_settled_edges_are_those_that_all_equivalent_dags_share(seed):
    rng = np.random.default_rng(seed)
    edges = np.tril(rng.random((6, 6)) < 0.5, -1)
    known = edges & (rng.random((6, 6)) < 0.15)
    ranks = np.array(list(itertools.permutations(range(6))))
    oriented = np.unique((edges | edges.T) & (ranks[:, :, None] > ranks[:, None]), axis=0)
    equivalent = [g for g in oriented if colliders(g) == colliders(edges) and g[known].all()]
    settled = equivalence.settled_edges(edges, known, np.zeros(6, bool))
    np.testing.assert_array_equal(settled, np.all(equivalent, axis=0))
    chosen = {equivalence.representative(g, settled, 2).tobytes() for g in equivalent}
    assert len(chosen) == 1
    assert chosen <= {g.tobytes() for g in equivalent}


def test_compare_gives_hamming_distance_precision_and_recall():
    true = [[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    found = [[0, 0, 0, 0], [5, 0, -1, 0], [0, 0, 0, 0], [1, 1, 0, 0]]
    assert dag.compare(found, true) == (4, 1 / 4, 1 / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forbidden": [("x0", "x11")]}, "Unknown variable 'x11'. Did you mean x1"),
        ({"forbidden": ("x0", "x1")}, r"sequence of \(cause, effect\)"),
        ({"required": [(0, 1), (1, 0)]}, "form a cycle"),
        ({"required": [(0, 1)], "forbidden": [(0, 1)]}, "must not be forbidden"),
        ({"score": "invariance"}, "at least two domains"),
        ({"score": "bic"}, "one of least-squares"),
        ({"domains": [0, 1]}, "one entry for each"),
        ({"X": [[1, np.nan]] * 5}, "x1 has missing"),
        ({"X": np.zeros((5, 501))}, "the limit is 500"),
    ],
)
def test_invalid_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        learn_dag(**{"X": three_nodes("weak link")[0]} | options)
