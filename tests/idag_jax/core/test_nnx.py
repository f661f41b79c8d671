"""NNX backbones: against the same network in Linen, and under the contract's rules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import idag_jax
import rice_jax
from idag_jax import Classification, testing
from idag_jax.training.averaging import with_fresh_statistics
from idag_jax.training.sharding import Layout
from tests.support import CLASSES, INPUTS, assert_trees_close, assert_trees_equal, make_batch

TASK = Classification(CLASSES)
KEY = jax.random.key(0)


class Net(nnx.Module):
    """Switched by its layers' flags."""

    def __init__(self, input_shape, *, rngs, rate=0.3):
        self.layers = nnx.List(
            [nnx.Linear(input_shape[-1], 6, use_bias=False, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)]
        )
        self.norm = nnx.BatchNorm(6, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.tanh(self.norm(self.layers[0](x)))))


class Twin(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(6, use_bias=False, name="first")(x)
        x = nn.BatchNorm(not train, momentum=0.9, name="norm")(x)
        return nn.Dense(4, name="second")(nn.tanh(x))


class Told(nnx.Module):
    """Takes its mode and its randomness as arguments, and has other kinds of state."""

    def __init__(self, input_shape, *, rngs):
        self.projection = jax.random.normal(rngs.params(), (input_shape[-1], 32))
        self.calls = nnx.Variable(0)
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, *, training, rngs):
        self.calls[...] += training
        self.inputs = nnx.Intermediate(x)  # Made in a call, so not kept.
        return self.dropout(x @ self.projection, deterministic=not training, rngs=rngs)


def erm(backbone, rate=0.1, **options):
    return idag_jax.erm(backbone, task=TASK, optimizer=optax.sgd(rate), **options)


def trained(algorithm, state):
    step = jax.jit(algorithm.step, donate_argnums=0)
    for index in range(3):
        state, _ = step(state, make_batch(index))
    return state


def names(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves}


def as_twin(params):
    net = params["network"]["backbone"]
    twin = {"first": net["layers"]["0"], "norm": net["norm"], "second": net["layers"]["1"]}
    return params | {"network": {"backbone": twin}}


def test_it_trains_and_predicts_as_the_same_network_in_linen():
    ours, linen = erm(functools.partial(Net, rate=0.0)), erm(Twin())
    state = ours.init(KEY, make_batch(0))
    twin = linen.init(KEY, make_batch(0))
    twin = trained(linen, twin.replace(params=jax.tree.map(jnp.copy, as_twin(state.params))))
    state, x = trained(ours, state), make_batch(9)["x"][:, 0]
    assert_trees_close(as_twin(state.params), twin.params)
    assert_trees_close(state.model_state, twin.model_state)
    assert_trees_close(ours.predict(state, x), linen.predict(twin, x))

    batches = [make_batch(index) for index in range(3)]
    fresh = with_fresh_statistics(ours, state, batches, Layout()).model_state
    kernel = state.params["network"]["backbone"]["layers"]["0"]["kernel"]
    mean = np.mean([batch["x"] @ kernel for batch in batches], axis=(0, 1, 2))
    np.testing.assert_allclose(fresh["batch_stats"]["backbone"]["norm"]["mean"], mean, atol=1e-3)


def test_the_state_is_plain_arrays_under_the_attributes_names():
    state = jax.eval_shape(erm(Net).init, KEY, make_batch(0))
    weights = {"layers.0.kernel", "layers.1.kernel", "layers.1.bias", "norm.scale", "norm.bias"}
    assert names(state.params["network"]["backbone"]) == weights
    assert names(state.model_state) == {f"batch_stats.backbone.norm.{n}" for n in ("mean", "var")}


def test_an_instance_is_the_start_and_is_left_alone():
    net, x = Net((INPUTS,), rngs=nnx.Rngs(3)), make_batch(9)["x"][:, 0]
    net(x)  # Moves its batch statistics.
    net.eval()
    features, count = np.array(net(x)), int(net.dropout.rngs.count[...])
    algorithm = erm(net)
    state = algorithm.init(KEY, make_batch(0))
    assert_trees_close(algorithm.predict(state, x), state.params["classifier"](features))
    statistics = trained(algorithm, state).model_state["batch_stats"]["backbone"]["norm"]
    assert not np.allclose(statistics["mean"], net.norm.mean[...])
    np.testing.assert_array_equal(net(x), features)
    assert net.dropout.deterministic and net.dropout.rngs.count[...] == count

    net.norm.scale[...] *= 0  # Nor does a later change reach the algorithm.
    again = algorithm.init(KEY, make_batch(0, size=4))
    assert np.all(again.params["network"]["backbone"]["norm"]["scale"] == 1)


def test_a_class_is_built_from_the_seed():
    init = functools.partial(erm(Net).init, batch=make_batch(0))
    keys = jax.random.split(KEY)
    stack = jax.vmap(init)(keys).params["network"]
    assert_trees_close(jax.tree.map(lambda leaf: leaf[1], stack), init(keys[1]).params["network"])
    assert not np.allclose(*stack["backbone"]["layers"]["0"]["kernel"])


@pytest.mark.parametrize("backbone", [Net, Told, Net((INPUTS,), rngs=nnx.Rngs(0))])
def test_masks_follow_the_seed_and_the_step_and_views_share_them(backbone):
    def gap(forward, batch, key, hyper):
        return 0.0, {"gap": jnp.abs(forward(batch["x"] + 0) - forward(batch["x"])).max()}

    algorithm, batch = erm(backbone, extra_losses=[gap]), make_batch(0)
    step, state = jax.jit(algorithm.step), algorithm.init(KEY, batch)
    after, metrics = step(state, batch)
    assert metrics["gap"] < 1e-6
    assert_trees_equal(step(state.replace(model_state=after.model_state), batch)[1], metrics)
    for other in (state.replace(step=state.step + 1), state.replace(key=state.key + 1)):
        assert step(other, batch)[1]["loss"] != metrics["loss"]


def test_other_variables_are_kept_and_not_trained():
    algorithm, x = erm(Told), make_batch(9)["x"][:, 0]
    start = functools.partial(algorithm.init, KEY, make_batch(0))
    state, projection = trained(algorithm, start()), start().model_state["variables"]["backbone"]
    projection = projection["projection"]
    expected = {"variables": {"backbone": {"calls": 3, "projection": projection}}}
    assert_trees_equal(state.model_state, expected)
    assert_trees_close(algorithm.predict(state, x), state.params["classifier"](x @ projection))


def sequential():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(INPUTS, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.3)
    return nnx.Sequential(*layers, nnx.tanh)


@pytest.mark.parametrize(
    ("factory", "backbone", "rules"),
    [
        (rice_jax.rice, Net, [r for r in testing.RULES if r is not testing.jit_equals_eager]),
        (idag_jax.idag, Net, [testing.one_trace, testing.every_group_moves]),
        (idag_jax.idag_drift, Net, [testing.summaries_add_up, testing.independent_predictions]),
        (idag_jax.erm, sequential(), [testing.two_devices_under_shard_map]),
        (
            idag_jax.erm,
            Told,
            [testing.one_trace, testing.jit_equals_eager, testing.two_devices_under_shard_map],
        ),
    ],
    ids=["rice", "idag", "idag-drift", "sequential", "told"],
)
@pytest.mark.slow
def test_it_keeps_the_contract(factory, backbone, rules):
    build = functools.partial(factory, backbone, task=TASK)
    battery = testing.Battery("nnx", build, devices=jax.devices("cpu")[:2])
    for rule in rules:
        rule(battery)


def test_pmap_gives_what_one_device_gives():
    batch = make_batch(0)
    state = erm(Net).init(KEY, batch)
    step = jax.pmap(
        erm(Net, axis_name="i").step, "i", in_axes=(None, 0), devices=jax.devices("cpu")[:2]
    )
    both = step(state, jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), batch))
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], both)
    assert_trees_close(second, jax.jit(erm(Net).step)(state, batch))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("mlp", "must be a Flax module.*Got str"),
        (None, "must be a Flax module"),
        (functools.partial(dict), "must be a Flax module.*Got dict"),
        (Twin, r"must be an instance: pass Twin\(...\)"),
        (nnx.Linear, r"Linear\(input_shape, rngs=rngs\).*out_features"),
        (functools.partial(Net, width=3), "width"),
    ],
)
def test_anything_else_is_refused(backbone, message):
    with pytest.raises(TypeError, match=message):
        erm(backbone)
