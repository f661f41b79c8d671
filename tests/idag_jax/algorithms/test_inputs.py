"""`idag-inputs` finds planted graphs, and is ERM where there is nothing to find."""

import csv

import jax
import numpy as np
import pandas as pd
import pytest

import idag_bench
import idag_jax
from idag_bench.synthetic import planted_graph
from idag_jax import Classification, Regression, dag
from idag_jax.algorithms.idag import inputs
from idag_jax.algorithms.idag.input_graph import InputGraph, Verdict
from idag_jax.backbones import MLP


def solved(x, y, passes=1, **config):
    """x is [rows, domain, inputs]."""
    task = Classification(int(y.max()) + 1) if y.dtype.kind == "i" else Regression()
    algorithm = idag_jax.idag_inputs(MLP(()), task=task, config=idag_jax.InputsConfig(**config))
    batch = {"x": x.astype("f"), "y": y}
    state = jax.jit(algorithm.init)(jax.random.key(0), batch)
    for _ in range(passes):
        assert algorithm.refitting.is_due(state)
        state = algorithm.refit(state, jax.jit(algorithm.summarize)(state, batch))
    assert not algorithm.refitting.is_due(state)
    graph = InputGraph(**jax.device_get(state.model_state["inputs"]["graph"]))
    assert dag.is_acyclic(graph.adjacency)
    return graph


def chain(rows, strengths):
    """Returns (root, cause, effect, noise) and y, for root → cause → y → effect."""
    rng = np.random.default_rng(0)
    root, own, error, jitter, noise = rng.normal(size=(5, rows, len(strengths)))
    cause = root * rng.uniform(0.5, 1.5, len(strengths)) + own
    y = 0.7 * cause + error
    return np.stack([root, cause, np.array(strengths) * y + jitter, noise], -1), y


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_it_finds_the_planted_graph(classes):
    planted = planted_graph(2000, np.random.default_rng(100), classes=classes)
    graph = solved(planted.latents[:, :-1], planted.y[:, :-1])
    np.testing.assert_array_equal(graph.adjacency[:-1, -1] != 0, planted.roles == "effect")
    np.testing.assert_array_equal(graph.adjacency[-1, :-1] != 0, planted.roles == "parent")
    np.testing.assert_array_equal(graph.adjacency[:-1, :-1] != 0, planted.edges != 0)
    np.testing.assert_array_equal(graph.mask, np.isin(planted.roles, ["parent", "indirect cause"]))


def test_mixed_latents_get_a_basis_that_passes_causes_and_not_effects():
    planted = planted_graph(2000, np.random.default_rng(101))
    graph = solved(planted.latents[:, :-1] @ planted.mixing, planted.y[:, :-1])
    passed = np.square(planted.mixing @ graph.basis) @ graph.mask
    assert graph.verdict == Verdict.BASIS
    assert passed[planted.roles == "parent"].min() > 5 * passed[planted.roles == "effect"].max()


def test_two_passes_find_what_one_does(monkeypatch):
    planted = planted_graph(1000, np.random.default_rng(101))
    x, y = planted.latents[:, :-1] @ planted.mixing + 3, planted.y[:, :-1]
    once = solved(x, y)
    monkeypatch.setattr(inputs, "_MOST_PRODUCTS", 0)
    twice = solved(x, y, passes=2)
    assert once.verdict == twice.verdict == Verdict.BASIS
    seen = [np.abs((x - each.centre) @ each.basis * each.mask) for each in (once, twice)]
    np.testing.assert_allclose(*seen, atol=0.02)


def test_children_that_hold_too_little_are_kept():
    graph = solved(*chain(1000, [0.5, 1.5, 3]), least_reliance=0.99)
    assert graph.verdict == Verdict.MINOR and graph.mask.all() and 0.5 < graph.reliance < 0.99


@pytest.mark.parametrize(("rows", "domains"), [(1000, 3), (12, 200)])
def test_regression_with_one_hot_constant_and_repeated_columns(rows, domains):
    x, y = chain(rows, np.linspace(0.5, 3, domains))
    category = np.eye(3)[np.random.default_rng(1).integers(3, size=y.shape)]
    x = np.concatenate([x, category, np.full_like(x[..., :1], 0.3), x[..., 2:3]], -1)
    graph = solved(x, y)
    assert np.flatnonzero(graph.adjacency[:-1, -1]).tolist() == [2, 8]
    assert np.flatnonzero(graph.mask).tolist() == [0, 1]
    assert graph.adjacency[-1, 1] > 0
    everything_else = solved(x, y, slope_margin=0).mask
    assert np.flatnonzero(everything_else == 0).tolist() == [2, 7, 8]


def test_it_keeps_everything_without_evidence():
    x, y = chain(500, [1, 1, 1])
    varying, label = chain(500, [0.5, 2, 4])
    cases = [(x, y), (x[:, :1], y[:, :1]), (x[:1], y[:1]), (x[:2], y[:2]), (0 * x, y), (x, 0 * y)]
    cases += [(varying[..., 2:], label), (x, (y > np.array([0, 0, 99])).astype(int))]
    for each in cases:
        assert solved(*each).mask.all()


def test_without_evidence_it_is_erm():
    x, y = chain(200, [1, 1])
    batches = [{"x": x.astype("f"), "y": (y > 0).astype(np.int32)}]
    erm, ours = (
        idag_jax.fit(factory(MLP((4,)), task=Classification(2)), batches).state.params
        for factory in (idag_jax.erm, idag_jax.idag_inputs)
    )
    jax.tree.map(np.testing.assert_array_equal, erm, ours)


def test_images_are_refused():
    algorithm = idag_jax.idag_inputs(MLP(()), task=Classification(2))
    with pytest.raises(ValueError, match="use a frozen backbone"):
        algorithm.init(jax.random.key(0), {"x": np.zeros((2, 2, 4, 4, 3), "f")})


def test_a_run_on_a_table_names_its_columns_and_ignores_the_effect(tmp_path):
    x, y = chain(1000, [0.5, 1.5, 3])
    table = pd.DataFrame(x.reshape(-1, 4), columns=["root", "cause", "effect", "noise"])
    table = table.assign(y=y.ravel(), site=["a", "b", "c"] * 1000)
    options = {"label": "y", "domain": "site", "algorithm": "idag-inputs", "steps": 20}
    result = idag_bench.train(table, out=tmp_path, **options)
    assert "effects of the label: effect." in result["inputs"]["summary"]
    assert (result["inputs"]["seen"], result["graph"]["h"]) == (["root", "cause"], 0)
    with (tmp_path / "graph.csv").open(encoding="utf-8-sig") as file:
        masks = {row["feature"]: row["mask"] for row in csv.DictReader(file)}
    assert masks == {"root": "1", "cause": "1", "effect": "0", "noise": "0"}
    outputs = result.model(table)
    np.testing.assert_array_equal(outputs, result.model(table.assign(effect=-table.effect)))
    assert not np.allclose(outputs, result.model(table.assign(cause=-table.cause)))
