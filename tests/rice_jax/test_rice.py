import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import idag_jax
from idag_jax import Classification
from idag_jax.backbones import MLP
from rice_jax import RiceConfig, rice, rice_loss
from tests.support import CLASSES, Awkward, assert_trees_close, make_batch

TASK = Classification(CLASSES)


def init(algorithm, batch):
    return jax.jit(algorithm.init)(jax.random.key(0), batch)


def one_step(algorithm, batch):
    return jax.jit(algorithm.step)(init(algorithm, batch), batch)


@pytest.mark.parametrize(("supervise", "share"), [("inputs", 0), ("both", 0.5), ("views", 1)])
def test_the_loss_equals_a_plain_loop(supervise, share):
    config = RiceConfig(supervise=supervise, consistency_weight=0.3)
    algorithm, batch = rice(MLP((4,)), task=TASK, config=config), make_batch(0, views=True)
    state = init(algorithm, batch)
    losses = []
    for row in np.ndindex(batch["y"].shape):
        inputs = np.vstack([batch["x"][row], batch["views"][row][batch["view_mask"][row]]])
        anchor, *others = np.asarray(algorithm.predict(state, inputs))
        errors = [logsumexp(logits) - logits[batch["y"][row]] for logits in (anchor, *others)]
        worst = max((np.linalg.norm(anchor - other) for other in others), default=0)
        losses.append((1 - share) * errors[0] + share * np.mean(errors[1:] or errors) + 0.3 * worst)
    assert one_step(algorithm, batch)[1]["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_function_gives_what_the_same_views_in_the_batch_give():
    batch = make_batch(0)
    both = np.stack([-batch["x"], batch["x"][..., ::-1]], axis=2)
    expected = one_step(rice(Awkward(), task=TASK), batch | {"views": both})
    listed = [lambda key, x: -x, lambda key, x: x[..., ::-1]]
    stacked = lambda key, x: jnp.stack([-x, x[..., ::-1]], axis=2)  # noqa: E731
    for views in (listed, stacked):
        assert_trees_close(one_step(rice(Awkward(), task=TASK, views=views), batch), expected)


@pytest.mark.parametrize("factory", [idag_jax.erm, idag_jax.idag])
def test_the_identity_as_a_view_changes_nothing_even_with_dropout(factory):
    options = {"task": TASK, "optimizer": optax.sgd(0.1)}
    same = rice_loss(task=TASK, views=lambda key, x: x, config=RiceConfig(squared=True))
    plain, _ = one_step(factory(Awkward(), **options), make_batch(0))
    joined, metrics = one_step(factory(Awkward(), **options, extra_losses=[same]), make_batch(0))
    assert metrics["consistency"] < 1e-10
    assert_trees_close(joined.params, plain.params)


def test_rice_ignores_a_shortcut_that_erm_uses():
    def batches(start, sign=1):
        rng = np.random.default_rng(start)
        while True:
            y = rng.integers(2, size=(64, 1))
            centre = (2 * y[..., None] - 1) * [1.5, 3 * sign]
            yield {"x": (centre + rng.normal(size=(64, 1, 2))).astype("f"), "y": y}

    options = {"task": Classification(2), "optimizer": optax.adam(0.03)}
    flipped = jax.tree.map(lambda array: array[:, 0], next(batches(1, sign=-1)))

    def accuracy(algorithm):
        state = idag_jax.fit(algorithm, batches, steps=200).state
        return idag_jax.evaluate(algorithm, state, [flipped])["accuracy"]

    assert accuracy(idag_jax.erm(MLP(()), **options)) < 0.2
    assert accuracy(rice(MLP(()), views=lambda key, x: x.at[..., 1].set(0), **options)) > 0.85


def test_no_views_and_misshapen_views_are_explained():
    batch = make_batch(0)
    with pytest.raises(ValueError, match="RICE needs views"):
        one_step(rice(MLP(()), task=TASK), batch)
    with pytest.raises(ValueError, match=r"\[batch, domain, views, ...\]"):
        one_step(rice(MLP(()), task=TASK), batch | {"views": batch["x"]})


def many_views(count, size=8):
    batch, rng = make_batch(0, size), np.random.default_rng(0)
    views = batch["x"][:, :, None] + rng.normal(size=(size, 2, count, 5)).astype("f")
    return batch | {"views": views, "view_mask": rng.random((size, 2, count)) < 0.3}


@pytest.mark.parametrize("supervise", ["inputs", "both"])
def test_the_worst_view_alone_gives_the_same_loss_and_consistency_gradient(supervise):
    results = []
    for limit in (4, 6):
        config = RiceConfig(supervise=supervise, all_views_up_to=limit)
        algorithm = rice(MLP((4,), 0.3), task=TASK, config=config, optimizer=optax.sgd(0.1))
        state, metrics = one_step(algorithm, many_views(6))
        results.append((metrics, state.params if supervise == "inputs" else None))
    assert_trees_close(*results, tolerance=1e-5)


@pytest.mark.slow
def test_the_sampled_supervised_gradient_is_unbiased():
    batch, steps = many_views(6), []
    for limit in (4, 6):
        config = RiceConfig(supervise="views", consistency_weight=0, all_views_up_to=limit)
        algorithm = rice(MLP(()), task=TASK, config=config, optimizer=optax.sgd(1.0))
        state = init(algorithm, batch)
        after = jax.vmap(lambda n: algorithm.step(state.replace(step=n), batch)[0].params)  # noqa: B023
        steps.append(jax.tree.map(lambda leaf: leaf.mean(0), jax.jit(after)(jnp.arange(2000))))
    assert_trees_close(*steps, tolerance=0.01)


def test_no_activation_is_kept_for_each_of_many_views():
    algorithm, batch = rice(MLP((97,)), task=TASK), many_views(13)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), batch)
    shapes = re.findall(r"f32\[([\d,]*)\]", str(jax.make_jaxpr(algorithm.step)(state, batch)))
    hidden = [np.prod(list(map(int, shape.split(",")))) for shape in shapes if "97" in shape]
    assert max(hidden) == 16 * 97
