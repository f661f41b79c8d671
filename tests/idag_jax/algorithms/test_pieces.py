"""Algorithm 1's public pieces, assembled by hand, are `idag_jax.idag`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec

import idag_jax
import rice_jax
from idag_jax import Classification, dag
from idag_jax.backbones import MLP
from tests.support import CLASSES, DOMAINS, INPUTS, assert_trees_close, make_batch

WIDTH, WARMUP, OUTER_EVERY = 6, 20, 25


class Rowwise(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(WIDTH)(x))


def losses_of(params, prototypes, lagrangian, batch, axis_name=None):
    z, y = Rowwise().apply({"params": params["network"]}, batch["x"]), batch["y"]
    masked, h = idag_jax.linen.DagLayer(detach_mask=True).apply({"params": params["dag"]}, z)
    graph, devices = params["dag"]["graph"], {"axis_name": axis_name}
    prototypes = idag_jax.update_prototypes(prototypes, z, masked, y, **devices)
    terms = {
        "supervised": Classification(CLASSES).loss(params["classifier"](masked), y).mean(),
        "in_domain": idag_jax.contrastive_loss(z, prototypes.in_domain, y, **devices),
        "cross_domain": idag_jax.contrastive_loss(masked, prototypes.cross_domain, y, **devices),
        "reconstruction": idag_jax.reconstruction_loss(
            graph.matrix, prototypes.in_domain, params["prototype_classifier"]
        ),
        "sparsity": graph.l1_norm,
        "constraint": dag.constraint_loss(lagrangian, h),
    }
    return terms, prototypes


def as_own(params):
    network, graph = params["network"]["backbone"], {"graph": params["graph"]}
    return {name: params[name] for name in ("classifier", "prototype_classifier")} | {
        "network": network,
        "dag": graph,
    }


def test_a_step_of_public_pieces_is_idag(x64):
    config = idag_jax.IdagConfig(warmup_steps=WARMUP, outer_every=OUTER_EVERY)
    algorithm = idag_jax.idag(
        Rowwise(), task=Classification(CLASSES), config=config, optimizer=optax.adam(1e-2)
    )
    batches = [each | {"x": each["x"].astype(float)} for each in map(make_batch, range(300))]
    state = algorithm.init(jax.random.key(0), batches[0])

    optimizer = optax.chain(optax.adam(1e-2), idag_jax.optim.project_graph())
    outer, params = idag_jax.optim.augmented_lagrangian(), as_own(state.params)
    opt_state, lagrangian = optimizer.init(params), outer.init(params)
    prototypes = idag_jax.init_prototypes(DOMAINS, CLASSES, WIDTH, float)

    @jax.jit
    def own_step(params, opt_state, prototypes, lagrangian, batch, warm):
        def loss(params):
            terms, moved = losses_of(params, prototypes, lagrangian, batch)
            later = terms["cross_domain"] + terms["reconstruction"] + terms["constraint"]
            total = terms["supervised"] + terms["in_domain"]
            total += warm * (later + 1e-3 * terms["sparsity"])
            return total, (terms | {"loss": total}, moved)

        gradients, (terms, moved) = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, moved, terms

    step = jax.jit(algorithm.step)
    for count, batch in enumerate(batches, 1):
        state, metrics = step(state, batch)
        params, opt_state, prototypes, terms = own_step(
            params, opt_state, prototypes, lagrangian, batch, count > WARMUP
        )
        assert_trees_close(terms, {name: metrics[name] for name in terms}, 1e-6)
        if count % OUTER_EVERY == 0:
            state = algorithm.outer(state)
            _, lagrangian = outer.update(dag.acyclicity(params["dag"]["graph"].matrix), lagrangian)
    assert lagrangian.multiplier > 0 and lagrangian.penalty > 1
    own = params, prototypes, lagrangian
    assert_trees_close(
        own, (as_own(state.params), state.extra["prototypes"], state.extra["lagrangian"]), 1e-6
    )


@pytest.mark.parametrize("way", ["explicit axes", "pmap"])
def test_the_pieces_give_on_two_devices_what_they_give_on_one(way):
    batch, algorithm = make_batch(0), idag_jax.idag(Rowwise(), task=Classification(CLASSES))
    params = as_own(algorithm.init(jax.random.key(0), batch).params)

    def gradient(params, batch, axis_name=None):
        def loss(params):
            prototypes = idag_jax.init_prototypes(DOMAINS, CLASSES, WIDTH)
            terms, moved = losses_of(params, prototypes, dag.init_lagrangian(), batch, axis_name)
            return sum(terms.values()), moved

        found = jax.value_and_grad(loss, has_aux=True)(params)
        return jax.lax.pmean(found, axis_name) if axis_name else found

    if way == "pmap":
        shares = jax.tree.map(lambda array: array.reshape(2, -1, *array.shape[1:]), batch)
        found = jax.pmap(lambda share: gradient(params, share, "devices"), "devices")(shares)
        found = jax.tree.map(lambda leaf: np.asarray(leaf)[1], found)
    else:
        with jax.set_mesh(jax.make_mesh((2,), ("devices",))):
            placed = jax.device_put((params, batch), (PartitionSpec(), PartitionSpec("devices")))
            found = jax.jit(gradient)(*placed)
    assert_trees_close(found, jax.jit(gradient)(params, batch))


def test_an_algorithm_needs_neither_jit_nor_a_current_mesh_on_explicit_axes():
    algorithm, batch = idag_jax.idag(MLP((6,)), task=Classification(CLASSES)), make_batch(0)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("devices",)), PartitionSpec("devices"))

    def outputs(batch):
        state, _ = algorithm.step(algorithm.init(jax.random.key(0), batch), batch)
        return algorithm.predict(algorithm.outer(state), batch["x"][:, 0])

    found = outputs(jax.device_put(batch, rows))
    assert found.sharding.is_equivalent_to(rows, 2)
    assert_trees_close(found, jax.jit(outputs)(batch))


def random_graph(rng, nodes):
    return dag.project(dag.Adjacency(*rng.uniform(-0.3, 0.7, (2, nodes, nodes)).astype("f")))


@pytest.mark.parametrize("detach", [False, True])
def test_both_layers_mask_by_the_exponential(detach):
    graph, z = random_graph(np.random.default_rng(0), INPUTS + 1), make_batch(0)["x"]
    effects = scipy.linalg.expm(np.asarray(graph.matrix, float) ** 2)
    layer = idag_jax.nnx.DagLayer(INPUTS, detach_mask=detach, rngs=nnx.Rngs(0))
    nnx.update(layer, {"graph": graph._asdict()})
    linen = idag_jax.linen.DagLayer(detach_mask=detach)
    for masked, h in (layer(z), linen.apply({"params": {"graph": graph}}, z)):
        assert_trees_close((masked, h), (z * effects[-1, :-1], np.trace(effects) - INPUTS - 1))
    slopes = nnx.grad(lambda layer: layer(z)[0].sum())(layer)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(slopes)) != detach


@given(st.integers(0, 2**31 - 1))
def test_the_clamp_lands_exactly_on_the_projection(seed):
    rng = np.random.default_rng(seed)
    params = {"graph": random_graph(rng, 4), "bias": np.ones(3, "f")}
    updates = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f"), params)
    moved = optax.apply_updates(params, updates)
    clamp = idag_jax.optim.project_graph()
    found = optax.apply_updates(params, clamp.update(updates, clamp.init(params), params)[0])
    assert_trees_close(found, moved | {"graph": dag.project(moved["graph"])}, 0)


def test_misused_pieces_say_what_is_wrong():
    params, z = {"bias": jnp.ones(3)}, make_batch(0)["x"]
    with pytest.raises(ValueError, match=r"no dag\.Adjacency"):
        idag_jax.optim.project_graph().update(params, (), params)
    with pytest.raises(ValueError, match="do not chain"):
        idag_jax.optim.augmented_lagrangian().update(params, dag.init_lagrangian())
    with pytest.raises(ValueError, match="add the axis"):
        idag_jax.contrastive_loss(z[:, 0], jnp.eye(INPUTS), np.zeros(len(z), int))
    with pytest.raises(ValueError, match="has 3 features, not 5"):
        idag_jax.nnx.DagLayer(3)(z)


def test_features_are_what_the_head_sees():
    algorithm, batch = idag_jax.idag(MLP((6,)), task=Classification(CLASSES)), make_batch(0)
    state = algorithm.init(jax.random.key(0), batch)
    state = state.replace(
        params=state.params | {"graph": random_graph(np.random.default_rng(0), 7)}
    )
    x = batch["x"][:, 0]
    features = algorithm.features(state, x)
    assert_trees_close(state.params["classifier"](features), algorithm.predict(state, x))


class Words(nnx.Module):
    def __init__(self, input_shape, *, rngs):
        assert input_shape == {"ids": (4,), "attention": (4,)}
        self.embed = nnx.Embed(20, 6, rngs=rngs)

    def __call__(self, x):
        return jnp.mean(self.embed(x["ids"]), 1, where=x["attention"][..., None])


@pytest.mark.parametrize("all_views_up_to", [1, 4])
def test_inputs_may_be_a_pytree_of_integers(all_views_up_to):
    def shifted(key, x):
        return x | {"ids": x["ids"] ^ 1}

    rng, task = np.random.default_rng(0), Classification(2)
    x = {"ids": rng.integers(20, size=(8, 2, 4)), "attention": np.ones((8, 2, 4), bool)}
    batch = {"x": x, "y": rng.integers(2, size=(8, 2))}
    config = rice_jax.RiceConfig(all_views_up_to=all_views_up_to)
    term = rice_jax.rice_loss(task=task, views=[shifted, shifted], config=config)
    algorithm = idag_jax.idag(Words, task=task, extra_losses=[term])
    state = algorithm.init(jax.random.key(0), batch)
    padded = batch | {"mask": np.arange(8)[:, None] < [6, 6]}
    _, metrics = jax.jit(algorithm.step)(state, padded)
    real = jax.tree.map(lambda leaf: leaf[:6].reshape(12, 4), x)
    gaps = algorithm.predict(state, real) - algorithm.predict(state, shifted(None, real))
    assert metrics["consistency"] == pytest.approx(np.linalg.norm(gaps, axis=1).mean(), rel=1e-4)


def test_batch_norm_sees_real_rows_in_place_of_padding():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(not train, momentum=0)(x)

    algorithm, batch = idag_jax.erm(Normed(), task=Classification(CLASSES)), make_batch(0)
    batch["mask"] = np.arange(8)[:, None] < [6, 2]
    state, _ = algorithm.step(algorithm.init(jax.random.key(0), batch), batch)
    mean, variance = jax.tree.leaves(state.model_state)
    real = batch["x"][batch["mask"]]
    assert_trees_close((mean, variance), (real.mean(0), real.var(0)))
