import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

from idag_jax.backbones import MLP, ConvNet
from idag_jax.backbones.convnet import _max_pool
from idag_jax.backbones.convolution import convolution
from idag_jax.backbones.resnet import _max_pool as resnet_pool
from idag_jax.backbones.winograd import convolve_3x3
from tests.support import assert_trees_close


def parameters(module, *shape):
    variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros(shape, "f"))
    return sum(leaf.size for leaf in jax.tree.leaves(variables))


def test_the_mlp_has_the_size_of_idags_table_e1():
    assert parameters(MLP(), 1, 14, 14, 2) == 392 * 390 + 390 + 390 * 390 + 390


def test_the_convnet_can_have_the_size_of_rices_network():
    network = ConvNet((200, 400, 600, 800), instance_norm=False)
    weights = 9 * (3 * 200 + 200 * 400 + 400 * 600 + 600 * 800)
    assert parameters(network, 1, 28, 28, 3) == weights + 2000


def test_instance_norm_removes_brightness_and_contrast():
    network, x = ConvNet(), np.random.default_rng(0).random((2, 28, 28, 3), "f")
    features, _ = jax.jit(network.init_with_output)(jax.random.key(0), np.vstack([x, 3 * x + 1]))
    np.testing.assert_allclose(features[2:], features[:2], atol=1e-3)


def test_convnets_pooling_matches_flax_on_odd_sizes():
    x = np.random.default_rng(0).normal(size=(2, 7, 5, 3)).astype("f")
    np.testing.assert_array_equal(_max_pool(x), nn.max_pool(x, (2, 2), (2, 2)))


def test_images_too_small_are_refused():
    with pytest.raises(ValueError, match="4×4 are too small"):
        parameters(ConvNet(), 1, 4, 4, 2)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "channels", "rows"),
    [
        *[(3, 1, 0, 3, 2), (4, 2, 1, 5, 2), (1, 2, 0, 64, 2), (3, 1, 1, 64, 2), (3, 2, 1, 64, 2)],
        *[(7, 2, 3, 3, 2), (7, 2, 3, 1, 2), (7, 1, 0, 1, 2), (6, 3, 1, 1, 2)],  # Stems.
        *[(3, 1, 1, 64, 4), (3, 1, 0, 64, 4)],  # Enough pixels for Winograd's algorithm.
    ],
)
def test_the_convolution_and_its_derivatives_match_flax(size, stride, padding, channels, rows, x64):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 9, 8, channels))
    layers = convolution(8, size, stride, padding), nn.Conv(8, (size, size), stride, padding)
    kernel = rng.normal(size=(size, size, channels, 8)) / (size * channels**0.5)
    arguments = {"params": {"kernel": kernel.astype("f"), "bias": np.zeros(8, "f")}}, x

    def results(layer, arguments):
        gradients = jax.grad(lambda *a: jnp.sin(layer.apply(*a)).sum(), (0, 1))(*arguments)
        return gradients, jax.jvp(layer.apply, arguments, arguments)

    compiled = jax.jit(results, static_argnums=0)
    assert_trees_close(*(compiled(layer, arguments) for layer in layers), 1e-5)


@pytest.mark.parametrize(
    ("options", "as_in_lax"),
    [
        ({"kernel_dilation": 2}, {"rhs_dilation": (2, 2)}),
        ({"input_dilation": (1, 2)}, {"lhs_dilation": (1, 2)}),
        ({"feature_group_count": 2}, {"feature_group_count": 2}),
        ({"stride": (1, 2)}, {"window_strides": (1, 2)}),
        ({"padding": "SAME"}, {"padding": "SAME"}),
        ({"padding": ((0, 2), (1, 1))}, {"padding": ((0, 2), (1, 1))}),
        ({"padding": -1}, {"padding": ((-1, -1), (-1, -1))}),
    ],
)
def test_the_convolution_honours_each_lax_option(options, as_in_lax):
    x = np.random.default_rng(0).normal(size=(2, 9, 8, 4)).astype("f")
    layer = convolution(6, 3, use_bias=False, **options)
    kernel = np.random.default_rng(1).normal(0, 0.2, (3, 3, 4 // layer.feature_group_count, 6))
    kernel = kernel.astype("f")
    y = jax.jit(layer.apply)({"params": {"kernel": kernel}}, x)
    plain = {"window_strides": (1, 1), "padding": ((0, 0), (0, 0))}
    plain["dimension_numbers"] = ("NHWC", "HWIO", "NHWC")
    truth = jax.lax.conv_general_dilated(x, kernel, **plain | as_in_lax)
    np.testing.assert_allclose(y, truth, atol=1e-5)


def test_the_convolution_passes_a_precision_on_and_otherwise_uses_matrix_products():
    def products(**options):
        layer = convolution(6, 3, kernel_init=nn.initializers.ones, **options)
        function, x = jax.jit(layer.init_with_output), np.ones((2, 9, 8, 4), "f")
        text = jax.export.export(function, platforms=["cpu"])(jax.random.key(0), x).mlir_module()
        return set(re.findall(r"stablehlo\.(convolution|dot_general).*?(HIGH\w*)", text))

    assert products(precision="high") == {("convolution", "HIGH")}
    assert products() == {("dot_general", "HIGHEST")}


def test_winograd_keeps_float32_accuracy():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((1, 10, 7, 64), "f"), rng.normal(size=(3, 3, 64, 1)).astype("f")
    truth = scipy.signal.correlate(np.float64(x[0]), np.float64(kernel[..., 0]), "valid")
    error = np.asarray(jax.jit(convolve_3x3, static_argnums=2)(x, kernel, 0))[0] - truth
    assert np.linalg.norm(error) < 5e-6 * np.linalg.norm(truth)


@pytest.mark.parametrize("shape", [(2, 8, 7, 3), (1, 1, 2, 1)])
def test_resnets_pooling_and_its_gradient_match_flax(shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f")
    pools = resnet_pool, lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    def results(pool, x):
        return pool(x), jax.grad(lambda x: jnp.sin(pool(x)).sum())(x)

    compiled = jax.jit(results, static_argnums=0)
    assert_trees_close(*(compiled(pool, x) for pool in pools), tolerance=1e-6)
