"""Random convolutions, MixStyle, and the settings that make such views affordable and safe."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import idag_jax
from idag_jax.backbones import MLP, ConvNet
from rice_jax import RiceConfig, rice, rice_loss, transforms
from tests.support import CLASSES, assert_trees_close, make_batch

KEY, TASK, RNG = jax.random.key(0), idag_jax.Classification(CLASSES), np.random.default_rng(0)
PICTURES = {
    "x": RNG.random((4, 2, 12, 12, 3), "f") ** RNG.uniform(0.3, 3, (4, 2, 1, 1, 3)).astype("f")
}
PICTURES["y"] = RNG.integers(CLASSES, size=(4, 2))


def test_a_random_convolution_is_local_and_linear_and_differs_between_images():
    x = np.broadcast_to(RNG.random((16, 16, 3), "f"), (6, 1, 16, 16, 3))
    views = np.asarray(jax.jit(transforms.random_convolution)(KEY, x))[:, 0, 1:-1, 1:-1]
    patches = np.lib.stride_tricks.sliding_window_view(x[0, 0], (3, 3), (0, 1)).reshape(196, 27)
    design, taps = np.column_stack([patches, np.ones(196)]), set()
    for red in views.reshape(6, 196, 3)[..., 0]:
        unclipped = (red > 0) & (red < 1)
        weights, error, *_ = np.linalg.lstsq(design[unclipped], red[unclipped])
        assert error < 1e-8
        taps.add(int(np.sum(np.abs(weights[:-1]) > 1e-4)))
    assert taps == {3, 27}


def test_mixing_styles_keeps_each_pattern_and_moves_the_statistics_toward_a_partners():
    maps = RNG.normal(
        RNG.normal(size=(40, 1, 1, 4)), RNG.uniform(1, 3, (40, 1, 1, 4)), (40, 5, 5, 4)
    )
    mixed = np.asarray(jax.jit(transforms.mix_style.change)(KEY, maps))

    def parts(z):
        mean, std = z.mean((1, 2), keepdims=True), z.std((1, 2), keepdims=True)
        return (z - mean) / std, np.concatenate([mean, std], -1).reshape(40, 8)

    (pattern, before), (new_pattern, after) = parts(maps), parts(mixed)
    np.testing.assert_allclose(new_pattern, pattern, atol=1e-4)
    toward, moved = before[None] - before[:, None], (after - before)[:, None]
    shares = ((toward * moved).sum(-1) / (np.square(toward).sum(-1) + 1e-12)).clip(0.5, 1)
    assert np.abs(shares[..., None] * toward - moved).max(-1).min(1).max() < 1e-4
    assert np.mean(np.abs(moved).max(-1) > 0.1) > 0.8


def test_mixing_styles_gives_one_result_on_two_devices():
    def built(**options):
        views = [transforms.mix_style, transforms.flip]
        return rice(
            ConvNet((4, 4), False), task=TASK, views=views, optimizer=optax.sgd(1), **options
        )

    state = built().init(KEY, PICTURES)
    whole = jax.jit(built().step)(state, PICTURES)
    halves = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), PICTURES)
    mapped = jax.pmap(built(axis_name="i").step, "i", in_axes=(None, 0), out_axes=None)
    assert_trees_close(mapped(state, halves), whole)
    alone = rice(ConvNet((4, 4), False), task=TASK, views=transforms.mix_style)
    assert jax.jit(alone.step)(alone.init(KEY, PICTURES), PICTURES)[1]["consistency"] > 1e-3


def test_mixing_styles_needs_a_backbone_with_early_features():
    algorithm = rice(MLP((4,)), task=TASK, views=transforms.mix_style)
    with pytest.raises(ValueError, match="early_features"):
        jax.eval_shape(algorithm.step, algorithm.init(KEY, PICTURES), PICTURES)


def consistency(batch, key, **settings):
    term = rice_loss(task=TASK, config=RiceConfig(**settings))
    batch = batch | {"mask": np.ones(batch["y"].shape, bool)}
    return term(lambda x: x[..., :CLASSES], batch, key, term.hyper)[1]["consistency"]


def test_probabilities_can_be_compared_in_place_of_logits():
    batch = make_batch(0, views=True)
    anchor, views = (softmax(batch[name][..., :CLASSES], -1) for name in ("x", "views"))
    distances = np.linalg.norm(views - anchor[:, :, None], axis=-1) * batch["view_mask"]
    actual = consistency(batch, KEY, compare="probabilities")
    assert actual == pytest.approx(distances.max(-1).mean(), rel=1e-5)


def test_one_view_for_each_example_is_drawn_evenly_from_those_present():
    batch = make_batch(0, views=True)
    gaps = np.linalg.norm((batch["views"] - batch["x"][:, :, None])[..., :CLASSES], axis=-1)
    means = (gaps * batch["view_mask"]).sum(-1) / np.maximum(batch["view_mask"].sum(-1), 1)
    draw = jax.jit(jax.vmap(lambda key: consistency(batch, key, views_per_example=1)))
    assert draw(jax.random.split(KEY, 2000)).mean() == pytest.approx(means.mean(), rel=0.01)
