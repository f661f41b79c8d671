import flax.linen as nn
import jax
import numpy as np
import pytest

from idag_jax.backbones import MLP, ConvNet
from idag_jax.backbones.convnet import _max_pool


def parameters(module, *shape):
    variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros(shape, "f"))
    return sum(leaf.size for leaf in jax.tree.leaves(variables))


def test_the_mlp_is_table_e1():
    assert parameters(MLP(), 1, 14, 14, 2) == 392 * 390 + 390 + 390 * 390 + 390


def test_the_convnet_can_be_rices():
    network = ConvNet((200, 400, 600, 800), instance_norm=False)
    weights = 9 * (3 * 200 + 200 * 400 + 400 * 600 + 600 * 800)
    assert parameters(network, 1, 28, 28, 3) == weights + 2000


def test_instance_norm_takes_out_brightness_and_contrast():
    network, x = ConvNet(), np.random.default_rng(0).random((2, 28, 28, 3), "f")
    variables = network.init(jax.random.key(0), x)
    np.testing.assert_allclose(
        network.apply(variables, 3 * x + 1), network.apply(variables, x), atol=1e-3
    )


def test_pooling_equals_flaxs_on_odd_sizes():
    x = np.random.default_rng(0).normal(size=(2, 7, 5, 3)).astype("f")
    np.testing.assert_array_equal(_max_pool(x), nn.max_pool(x, (2, 2), (2, 2)))


def test_images_too_small_are_refused():
    with pytest.raises(ValueError, match="4×4 are too small"):
        parameters(ConvNet(), 1, 4, 4, 2)
