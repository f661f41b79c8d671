"""The test for the label's children, on simulations whose graph is known."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idag_bench.synthetic import LABEL_SETTINGS, cause_label_effect, flipping_effects
from idag_jax.invariance import Thresholds, find_children, moments, slopes
from idag_jax.invariance.children import children_from_sums
from tests.support import assert_trees_close

ROWS = 6000
DOMAIN = np.arange(ROWS) % 3


def with_effect(rng, strengths=(0.5, 1.0, 2.0), width=6, domain=DOMAIN, classes=2):
    """Column 0 causes the label, column 1 is its effect, and the rest are noise."""
    x = rng.normal(size=(len(domain), width))
    y = np.digitize(2 * x[:, 0] + rng.logistic(size=len(x)), np.linspace(-3, 3, classes + 1)[1:-1])
    x[:, 1] += np.asarray(strengths)[domain] * (2 * y / (classes - 1) - 1)
    return x, y, domain


def columns_of(children):
    return sorted(np.abs(children.loadings).argmax(0).tolist())


def test_strengths_are_each_domains_own_regression():
    x, y, domain = with_effect(np.random.default_rng(0))
    children = find_children(x, y, domain)
    assert columns_of(children) == [1]
    np.testing.assert_allclose(children.strengths[:, 0], [0.5, 1, 2], atol=0.1)
    np.testing.assert_allclose(children.values(children.removed(x)), 0, atol=1e-8)


def test_departures_are_those_of_each_domains_discriminant():
    x, y, domain = with_effect(np.random.default_rng(0))
    basis, sums = moments.sum_rows(x, y, domain)
    domains, directions = slopes.whitened(sums.by_fold)
    z = (x - basis.centre) @ basis.axes @ directions
    for index, within in enumerate(domains.within.sum(1)):
        rows, label = z[domain == index], y[domain == index]
        noise = rows - np.array([rows[label == c].mean(0) for c in (0, 1)])[label]
        np.testing.assert_allclose(within, noise.T @ noise / (len(rows) - 2), atol=0.01)


@pytest.mark.parametrize("setting", LABEL_SETTINGS)
def test_find_children_orients_the_papers_three_node_graph(setting):
    rows, domain = cause_label_effect(setting, 1000, np.random.default_rng(0))
    assert columns_of(find_children(rows[:, :2], rows[:, 2], domain)) == [1]


@settings(max_examples=8)
@given(st.integers(0, 2**31 - 1))
def test_units_and_the_order_of_classes_and_domains_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    x, y, domain = with_effect(rng, classes=3)
    scaled = x * 10.0 ** rng.uniform(-3, 3, 6) + rng.normal(0, 100, 6)
    one, other = find_children(x, y, domain), find_children(scaled, 2 - y, 2 - domain)
    assert one.count == other.count == 1
    assert abs(np.corrcoef(one.values(x)[:, 0], other.values(scaled)[:, 0])[0, 1]) > 0.99


def test_sums_over_uneven_batches_give_what_all_the_rows_give():
    x, y, domain = with_effect(np.random.default_rng(0))
    grid, label = x.astype("f").reshape(-1, 3, 6), np.eye(2, dtype="f")[y].reshape(-1, 3, 2)

    def total(basis):
        parts = []
        for rows in (slice(700), slice(700, None)):
            fold = jax.vmap(moments.assign_folds_by_hash, 1, 1)(grid[rows], label[rows])
            parts.append(moments.sum_batch(basis, grid[rows], label[rows], fold >= 0, fold))
        return jax.tree.map(lambda a, b: np.add(a, b, dtype=float), *parts)

    first = moments.empty_basis(6, 3)
    basis = moments.principal_basis(total(first).pooled, first)
    found = children_from_sums(basis, total(basis), Thresholds())
    whole = find_children(x.astype("f"), y, domain)
    assert_trees_close(found.removed(x), whole.removed(x), 1e-3)


def test_hundreds_of_small_domains_of_which_some_lack_a_class():
    rng = np.random.default_rng(0)
    x, y, domain = with_effect(rng, rng.uniform(0.5, 3, 300), 20, np.arange(15000) % 300, 3)
    kept = y != domain % 7
    assert columns_of(find_children(x[kept], y[kept], domain[kept])) == [1]


@pytest.mark.slow
def test_the_child_is_found_among_4096_features():
    x, y, domain = with_effect(np.random.default_rng(0), (1.0, 2.0, 3.0), 4096)
    assert columns_of(find_children(x.astype("f"), y, domain)) == [1]


def test_a_strong_effect_leaves_no_more_signal_in_the_rest_than_the_causes_have():
    x, y, best = flipping_effects((4, 6, -5), 3000, np.random.default_rng(1))
    seen = x[:, :2].reshape(6000, -1), y[:, :2].ravel(), np.tile([0, 1], 3000)
    children = find_children(*seen)
    rest = children.removed(seen[0])
    head = np.linalg.lstsq(rest - rest.mean(0), np.eye(3)[seen[1]], 1e-6)[0]
    predicted = ((children.removed(x[:, 2]) - rest.mean(0)) @ head).argmax(1)
    assert np.mean(predicted == y[:, 2]) > best - 0.08


def curved(x, rng):
    x[:, 0] += DOMAIN
    return x[:, 0] ** 2 / 2 + x[:, 1]


def interacting(x, rng):
    x[:, 1] += DOMAIN
    return x[:, 0] * x[:, 1] + x[:, 2]


def spreading(x, rng):
    x[:, 0] *= 1 + DOMAIN
    return x[:, 0] + x[:, 1]


NO_CHILD = {
    "a curved cause whose mean shifts": curved,
    "two causes that interact": interacting,
    "a cause whose spread shifts": spreading,
    "a cause whose slope differs": lambda x, rng: 2 * x[:, 0] + (1 + DOMAIN) * x[:, 1],
    "noisier labels in some domains": lambda x, rng: x[:, 0] + DOMAIN * rng.normal(size=ROWS),
}


@pytest.mark.parametrize("name", NO_CHILD)
@pytest.mark.parametrize("classes", [False, True])
def test_causes_are_kept_though_their_slopes_vary(name, classes):
    rng = np.random.default_rng(0)
    y = NO_CHILD[name](x := rng.normal(size=(ROWS, 6)), rng) + rng.normal(size=ROWS)
    assert find_children(x, y > np.median(y) if classes else y, DOMAIN).count == 0


def test_classes_that_each_style_shows_in_its_own_directions_are_kept():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=ROWS)
    x = rng.normal(size=(ROWS, 12)) + np.eye(12)[y]
    x += np.array([8, 2, 2])[DOMAIN, None] * np.eye(12)[y + 3 + 3 * DOMAIN]
    x += rng.normal(size=(ROWS, 1)) * rng.normal(size=(3, 12))[DOMAIN]  # And varies in its own.
    assert find_children(x, y, DOMAIN).count == 0


def test_false_positives_are_rare():
    rng, domain = np.random.default_rng(0), np.arange(300) % 2
    counts = [find_children(*with_effect(rng, (1, 1), domain=domain)).count for _ in range(40)]
    assert np.count_nonzero(counts) <= 2


def test_one_domain_constant_features_and_bad_values_give_none():
    x, y, domain = with_effect(np.random.default_rng(0))
    for rows in (
        (x, y, 0 * domain),
        (0 * x, y, domain),
        (x, 0 * y, domain),
        (x[:5], y[:5], domain[:5]),
    ):
        assert find_children(*rows).count == 0
    with pytest.raises(ValueError, match="rows"):
        find_children(x, y[:5], domain)
