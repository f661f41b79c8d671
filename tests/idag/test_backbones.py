import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from idag_jax.backbones import MLP, ConvNet
from idag_jax.backbones.convnet import _max_pool
from idag_jax.backbones.convolution import convolution
from idag_jax.backbones.resnet import _max_pool as resnet_pool
from tests.support import assert_trees_close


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


@pytest.mark.parametrize(
    ("size", "stride", "padding", "channels"),
    [(3, 1, 0, 3), (7, 2, 3, 3), (4, 2, 1, 5), (1, 2, 0, 64), (3, 1, 1, 64), (3, 2, 1, 64)],
)
def test_the_convolution_and_its_derivatives_are_flaxs(size, stride, padding, channels, x64):
    x = jax.random.normal(jax.random.key(0), (2, 9, 8, channels))
    layers = convolution(4, size, stride, padding), nn.Conv(4, (size, size), stride, padding)
    arguments = layers[1].init(jax.random.key(1), x), x

    def results(layer):
        gradients = jax.grad(lambda *a: jnp.sin(layer.apply(*a)).sum(), (0, 1))(*arguments)
        return gradients, jax.jvp(layer.apply, arguments, arguments)

    assert_trees_close(*map(results, layers), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(2, 8, 7, 3), (1, 1, 2, 1)])
def test_resnets_pooling_is_a_windows(shape):
    x = jax.random.normal(jax.random.key(0), shape)
    pools = resnet_pool, lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    results = ((pool(x), jax.grad(lambda x: jnp.sin(pool(x)).sum())(x)) for pool in pools)  # noqa: B023
    assert_trees_close(*results, tolerance=1e-6)
