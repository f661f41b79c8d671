"""`auto` and `linear-probe` leave out the label's children, and learn a class of one domain."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chi2

import idag_jax
from idag_bench.synthetic import flipping_effects, planted_graph
from idag_jax import AutoConfig, Classification, ProbeConfig
from idag_jax.invariance import find_children
from idag_jax.invariance.heterogeneity import heterogeneity
from idag_jax.solvers.auto import SPEC as AUTO
from idag_jax.solvers.folds import spread_confined_classes
from idag_jax.solvers.linear.heads import LINEAR_PROBE
from idag_jax.solvers.shortcuts import child_evidence, find_table_shortcuts
from idag_jax.solvers.training_set import TrainingSet
from tests.support import assert_trees_equal

TASK = Classification(3)
METHODS = {
    "auto": lambda keep: idag_jax.auto(task=TASK, config=AutoConfig(keep_shortcuts=keep)),
    "probe": lambda keep: idag_jax.linear_probe(task=TASK, config=ProbeConfig(keep_shortcuts=keep)),
    "table": lambda keep: idag_jax.auto(
        task=TASK, config=AutoConfig(keep_shortcuts=keep), columns=range(10)
    ),
}


def solved(algorithm, x, y, **more):
    batch = {"x": x.astype("f"), "y": y, **more}
    return algorithm.solve(algorithm.init(jax.random.key(0), batch), batch)


def accuracy(algorithm, state, x, y):
    return np.mean(jax.jit(algorithm.predict)(state, x.astype("f")).argmax(1) == y)


@pytest.mark.parametrize("name", ["auto", "probe", pytest.param("table", marks=pytest.mark.slow)])
def test_mixed_effects_are_projected_out_unless_kept(name):
    x, y, best = flipping_effects([0.7, 2.5, -2], 1200, np.random.default_rng(100))
    spec, scores = LINEAR_PROBE if name == "probe" else AUTO, {}
    for keep in (True, False):
        algorithm = METHODS[name](keep)
        state = solved(algorithm, x[:, :2], y[:, :2])
        scores[keep], report = accuracy(algorithm, state, x[:, 2], y[:, 2]), spec.report(state, [])
        assert report["shortcut_directions"] == 2
        assert ("Kept, though" if keep else "Left out as") in report["summary"]
        assert report["shortcut_worth"]["with"] > best + 0.05
        assert report["shortcut_worth"]["without"] == pytest.approx(best, abs=0.04)
    assert scores[True] < best - 0.3 and scores[False] > best - 0.06

    (children, in_inputs), new = spec.children(state), x[:, 2].astype("f")
    assert in_inputs and children.strengths.shape == (2, 2)
    np.testing.assert_allclose(algorithm.children(state, new), children.values(new), atol=1e-3)
    moved = algorithm.predict(state, new + 3 * children.write.sum(1))
    np.testing.assert_allclose(moved, algorithm.predict(state, new), atol=1e-2)


def test_a_view_that_moves_only_the_children_is_the_example_again():
    x, y, _ = flipping_effects([1.5, 3], 800, np.random.default_rng(100))
    algorithm = idag_jax.linear_probe(task=TASK, config=ProbeConfig(ridge=1e-3))
    plain = solved(algorithm, x, y)
    views = x + 5 * LINEAR_PROBE.children(plain)[0].write[:, 0]
    config = ProbeConfig(ridge=1e-3, consistency_weight=0.5)
    viewed = solved(idag_jax.linear_probe(task=TASK, config=config), x, y, views=views[:, :, None])
    chances = (softmax(algorithm.predict(each, x[:, 0]), axis=1) for each in (plain, viewed))
    assert np.abs(np.subtract(*chances)).mean() < 0.03


def test_without_a_child_nothing_changes_and_a_checkpoint_needs_none():
    x, y, _ = flipping_effects([1, 1], 200, np.random.default_rng(100))
    algorithm = METHODS["probe"](False)
    state = solved(algorithm, x, y)
    assert_trees_equal(state, solved(METHODS["probe"](True), x, y))
    assert algorithm.children(state, x[:, 0]).shape == (200, 0)
    assert LINEAR_PROBE.children(state)[0].read.shape == (10, 0)
    assert "shortcut" not in LINEAR_PROBE.report(state, [])["summary"]
    assert not any(leaf.size for leaf in jax.tree.leaves(state.extra["shortcuts"]))


def test_a_copys_evidence_is_its_log_odds_in_each_domain():
    rng, domain = np.random.default_rng(0), np.arange(6000) % 2
    y = rng.integers(2, size=6000)
    shape, colour = (y ^ (rng.random(6000) < wrong) for wrong in (0.25, 0.05 + 0.2 * domain))
    x = np.column_stack([shape, colour]) @ [[1.0, 1.0], [1.0, -1.0]] + 0.05 * rng.normal(
        size=(6000, 2)
    )
    evidence, _ = child_evidence(find_children(x, y, domain), TrainingSet(x, y, domain))
    odds = (evidence[:, 1] - evidence[:, 0]) * (2 * colour - 1)
    found = [odds[domain == each].mean() for each in (0, 1)]
    np.testing.assert_allclose(found, np.log([19, 3]), rtol=0.15)


def test_a_checkpoint_keeps_the_children(tmp_path):
    x, y, _ = flipping_effects([1.5, 3], 800, np.random.default_rng(100))
    algorithm, batch = METHODS["probe"](False), {"x": x.astype("f"), "y": y}
    first, again = (idag_jax.fit(algorithm, [batch] * n, checkpoint_dir=tmp_path) for n in (1, 2))
    assert again.state.extra["shortcuts"].projection.shape == (2, 10, 2)
    assert_trees_equal(again.state.extra, first.state.extra)


def test_effects_that_share_their_noise_are_dropped_as_columns():
    """No one of them stands alone, so only the test for the label's children finds them."""
    planted = planted_graph(1500, np.random.default_rng(100))
    x, effects = planted.latents[:, :3].reshape(-1, 16), planted.roles == "effect"
    x[:, effects] += 0.7 * np.random.default_rng(0).normal(size=(len(x), 1))
    rows = TrainingSet(x.astype("f"), planted.y[:, :3].ravel(), np.arange(len(x)) % 3)
    dropped, shortcuts = find_table_shortcuts(rows, np.arange(16))
    np.testing.assert_array_equal(dropped, effects)
    assert shortcuts.children.count == 2 and not shortcuts.projection.size


def test_a_dropped_column_is_a_child_with_its_strengths():
    rng, domain = np.random.default_rng(100), np.arange(6000) % 3
    cause, error, noise = rng.normal(size=(3, 6000))
    y = (cause + error) / np.sqrt(2)
    x = np.column_stack([cause, 10 * ((1 + domain) * y + noise)]).astype("f")
    dropped, shortcuts = find_table_shortcuts(TrainingSet(x, y, domain), np.arange(2))
    assert dropped.tolist() == [False, True]
    assert shortcuts.children.loadings.tolist() == [[0], [1]]
    np.testing.assert_allclose(shortcuts.children.strengths[:, 0], [1, 2, 3], rtol=0.07)
    assert shortcuts.worth[1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("strays", [0, 2])
@pytest.mark.parametrize("name", ["auto", "probe", pytest.param("table", marks=pytest.mark.slow)])
def test_a_class_of_one_domain_is_learned(name, strays):
    rng = np.random.default_rng(100)
    y = rng.integers(2, size=(200, 2)) * [1, 2]
    y[:strays] = [2, 1]
    new = np.arange(900) % 3
    # The first column tells class 1 alone, so the second domain shows no slope on it.
    x, unseen = (rng.normal(size=(*each.shape, 10)) + 5 * np.eye(10)[each - 1] for each in (y, new))
    algorithm = METHODS[name](False)
    state = solved(algorithm, x, y)
    assert not AUTO.children(state)[0].count
    assert accuracy(algorithm, state, unseen, new) > 0.98


def test_only_a_class_of_one_fold_is_spread_over_the_folds():
    fold, y = np.repeat([0, 1, 2], [900, 30, 30]), np.arange(960) % 2
    np.testing.assert_array_equal(spread_confined_classes(fold, y), fold)
    y[-9:] = 2
    shared = spread_confined_classes(fold, y)
    np.testing.assert_array_equal(shared[:-9], fold[:-9])
    assert np.bincount(shared[-9:]).tolist() == [3, 3, 3]


def test_cochrans_test_of_numbers_and_of_vectors():
    estimates, precisions = np.array([0.0, 1, 4]), np.array([1.0, 2, 1])
    found = heterogeneity(estimates, precisions)
    assert found == pytest.approx((1.5, 9, chi2.sf(9, 2), 7 / 2.5))
    assert found.exceeds(1.6, 0.05) and not (found.exceeds(1.7, 0.05) or found.exceeds(1, 0.01))
    twice = heterogeneity(np.outer(estimates, [1, -1]), precisions[:, None, None] * np.eye(2))
    assert twice[1:] == pytest.approx((18, chi2.sf(18, 4), found.between))
