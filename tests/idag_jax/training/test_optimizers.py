"""Any Optax optimiser works, and weight decay reaches weights alone."""

import jax
import numpy as np
import optax
import pytest

import idag_jax
import rice_jax
from idag_jax import Classification, ErmConfig, IdagConfig, fit
from idag_jax.backbones import MLP
from idag_jax.core.optimizer import coupled_adam
from tests.support import (
    CLASSES,
    Awkward,
    assert_trees_close,
    assert_trees_equal,
    make_batch,
    stream,
)

pytestmark = pytest.mark.slow

TASK = Classification(CLASSES)
BATCH = make_batch(0, views=True)


def start(algorithm):
    return algorithm.init(jax.random.key(0), BATCH)


def test_decay_reaches_the_kernels_alone():
    params = jax.tree.map(lambda leaf: leaf + 1, start(idag_jax.idag(Awkward(), task=TASK)).params)
    optimizer = coupled_adam(0.1, 0.5)
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    moved = [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(updates)
        if leaf.any()
    ]
    kernels = ["classifier", "network.backbone.Dense_0", "prototype_classifier"]
    assert moved == [f"{name}.kernel" for name in kernels]


@pytest.mark.parametrize("optimizer", [coupled_adam(0.01, 0.01), optax.adamw(0.01, weight_decay=1)])
def test_the_warm_up_leaves_the_graph_and_its_classifier_alone(optimizer):
    config = IdagConfig(warmup_steps=20)
    algorithm = idag_jax.idag(MLP((4,)), task=TASK, config=config, optimizer=optimizer)
    before, after = start(algorithm).params, fit(algorithm, stream(), steps=20).state.params
    for name in ("graph", "prototype_classifier"):
        assert_trees_equal(after[name], before[name])
    assert np.all(after["classifier"].kernel != before["classifier"].kernel)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()),
        optax.polyak_sgd(0.5),
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    ],
    ids=["plateau", "polyak", "lbfgs", "backtracking"],
)
def test_optimisers_that_want_the_loss_get_it(optimizer):
    algorithm = idag_jax.erm(MLP(()), task=TASK, optimizer=optimizer)
    history = fit(algorithm, [BATCH] * 30, log_every=1).history
    assert history[-1]["loss"] < history[0]["loss"] / 5


def test_a_line_search_on_two_devices_equals_one():
    def build(axis_name):
        return idag_jax.erm(MLP((4,)), task=TASK, optimizer=optax.lbfgs(), axis_name=axis_name)

    state = start(build(None))
    halves = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), BATCH)
    both, _ = jax.pmap(build("i").step, "i", in_axes=(None, 0))(state, halves)
    one, _ = jax.jit(build(None).step)(state, BATCH)
    assert_trees_close(jax.tree.map(lambda leaf: np.asarray(leaf)[1], both.params), one.params)


def test_rates_injected_inside_a_chain_are_set_each_by_its_own_name():
    sgd = optax.inject_hyperparams(optax.sgd)
    groups = optax.partition(
        {"head": sgd(0.1), "rest": sgd(0.2)}, {"classifier": "head", "network": "rest"}
    )
    algorithm = idag_jax.erm(MLP((4,)), task=TASK, optimizer=optax.chain(optax.clip(9), groups))
    state = start(algorithm)
    assert (state.hyper["learning_rate"], state.hyper["learning_rate_2"]) == pytest.approx(
        (0.1, 0.2)
    )
    after, _ = algorithm.step(state.replace(hyper=state.hyper | {"learning_rate": 0.0}), BATCH)
    assert_trees_equal(after.params["classifier"], state.params["classifier"])
    assert optax.tree.norm(optax.tree.sub(after.params, state.params)) > 0.01


def test_a_checkpoint_without_a_nested_rate_in_hyper_resumes(tmp_path):
    optimizer = optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(0.1))
    algorithm = idag_jax.erm(MLP(()), task=TASK, optimizer=optimizer)
    released = start(algorithm).replace(hyper={"supervised_weight": np.float32(1)})
    fit(algorithm, stream(), steps=2, state=released, checkpoint_dir=tmp_path)
    resumed = fit(algorithm, stream(), steps=4, checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.state.params, fit(algorithm, stream(), steps=4).state.params)


@pytest.mark.parametrize(("supervise", "share"), [("inputs", 0), ("both", 0.5), ("views", 1)])
def test_the_supervised_weight_covers_the_views_too(supervise, share):
    config = rice_jax.RiceConfig(consistency_weight=0, supervise=supervise)
    views = [rice_jax.rice_loss(task=TASK, config=config)]
    tripled = ErmConfig(supervised_weight=3)
    algorithm = idag_jax.erm(MLP(()), task=TASK, config=tripled, extra_losses=views)
    _, found = algorithm.step(start(algorithm), BATCH)
    mixed = (1 - share) * found["supervised"] + share * found["view_supervised"]
    assert found["loss"] == pytest.approx(3 * float(mixed), rel=1e-5)


@pytest.mark.parametrize(
    ("factory", "first"),
    [(idag_jax.idag, 6), (idag_jax.idag_features, 8)],
    ids=["idag", "features"],
)
def test_fit_selects_nothing_from_the_warm_up(factory, first):
    algorithm = factory(MLP(()), task=TASK, config=IdagConfig(warmup_steps=4, outer_every=3))
    result = fit(algorithm, [BATCH] * 10, validate=lambda state: -state.step, validate_every=2)
    assert result.selected.step == first
