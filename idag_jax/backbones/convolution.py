"""A convolution that uses matrix products on a CPU, wherever XLA's own convolution is slower.

There are three such cases: all of a small layer; the kernel's gradient in any layer, for which XLA
takes two to eight times as long as for the forward pass; and 3×3 kernels during training, which use
Winograd's algorithm.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from idag_jax.backbones.winograd import TILE, convolve_3x3

Images = Float[Array, "rows height width channels"]
Kernel = Float[Array, "down across channels outputs"]

WIDE_CHANNELS = 64
_LARGE_KERNEL = 5
_SMALL_SIDE = 14
# What Winograd's tiles and its kernel transform cost, in pixels of a direct convolution.
_PIXELS_PER_TILE, _PIXELS_PER_KERNEL = 5, 420
_LAYOUT = ("NHWC", "HWIO", "NHWC")
_DEFAULT_OPTIONS = {
    "lhs_dilation": (1, 1),
    "rhs_dilation": (1, 1),
    "feature_group_count": 1,
    "dimension_numbers": lax.conv_dimension_numbers((1,) * 4, (1,) * 4, _LAYOUT),
}


def _native(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, [(padding, padding)] * 2, dimension_numbers=_LAYOUT
    )


def _by_products(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """Convolves by matrix products, with the kernel's columns as inputs and rows as outputs.

    For a k×k kernel this copies the inputs and the outputs k times each. The usual unfolding
    (im2col) copies the inputs k² times.
    """
    size, _, channels, _ = kernel.shape
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    height, width = ((side - size) // stride + 1 for side in x.shape[1:3])
    terms = []
    for phase in range(min(stride, size)):
        taps = kernel[phase::stride]
        down = slice(phase, phase + (height + len(taps) - 2) * stride + 1, stride)
        shifted = [x[:, down, i : i + (width - 1) * stride + 1 : stride] for i in range(size)]
        patches = jnp.concatenate(shifted, axis=-1)
        weights = taps.transpose(1, 2, 0, 3).reshape(size * channels, -1)
        products = (lax.collapse(patches, 0, 3) @ weights).reshape(*patches.shape[:3], -1)
        parts = jnp.split(products, len(taps), axis=-1)
        terms += [part[:, i : i + height] for i, part in enumerate(parts)]
    return functools.reduce(jnp.add, terms)


def _by_unfolding(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """Convolves by copying out the input's patches, which suits a stem's few input channels.

    Each stride × stride square is first merged into one pixel, so that contiguous runs are long.
    """
    size, _, _, outputs = kernel.shape
    taps = -(-size // stride)
    height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[1:3])
    down, across = height + taps - 1, width + taps - 1
    margins = [
        (padding, count * stride - side - padding, 0)
        for count, side in zip((down, across), x.shape[1:3], strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    x = lax.collapse(x.reshape(len(x), down, stride, across, -1).swapaxes(2, 3), 3)
    patches = jnp.concatenate([x[:, :, i : i + width] for i in range(taps)], axis=-1)
    kernel = jnp.pad(kernel, [(0, taps * stride - size)] * 2 + [(0, 0)] * 2)
    weights = lax.collapse(kernel.reshape(taps, stride, taps, -1, outputs).swapaxes(1, 2), 1, 4)
    terms = (lax.collapse(patches[:, i : i + height], 0, 3) @ weights[i] for i in range(taps))
    return functools.reduce(jnp.add, terms).reshape(len(x), height, width, outputs)


def _by_patches(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """Convolves in one matrix product (im2col), which suits many channels on few pixels."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    height, width = (side - len(kernel) + 1 for side in x.shape[1:3])
    offsets = itertools.product(range(len(kernel)), repeat=2)
    shifted = [x[:, i : i + height : stride, j : j + width : stride] for i, j in offsets]
    patches = jnp.concatenate(shifted, axis=-1)
    products = lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)
    return products.reshape(*patches.shape[:3], -1)


_convolve = jax.custom_jvp(_native, nondiff_argnums=(2, 3))


def _suits_winograd(x: Images, kernel: Kernel, stride: int) -> bool:
    """Tests whether the products that Winograd saves outweigh its padding and its kernel transform.

    It is too inexact in half precision.
    """
    rows, height, width, _ = x.shape
    tiles = rows * -(-height // TILE) * -(-width // TILE)
    pays = rows * height * width >= _PIXELS_PER_TILE * tiles + _PIXELS_PER_KERNEL
    return (len(kernel), stride) == (3, 1) and x.itemsize >= 4 and pays


def _fastest_methods(x: Images, kernel: Kernel, stride: int) -> tuple[Any, Any, Any]:
    """Returns the fastest functions for the value, the derivative in x and that in the kernel."""
    size, _, channels, outputs = kernel.shape
    if _suits_winograd(x, kernel, stride):
        return (lambda x, kernel, _, padding: convolve_3x3(x, kernel, padding),) * 3
    if size == 3 and max(x.shape[1:3]) <= _SMALL_SIDE * stride:
        return (_by_patches,) * 3
    # The transpose of a strided native convolution spends most of its time on inserted zeros.
    along_x = _native if stride == 1 else _by_products
    return _convolve, along_x, _by_unfolding if size * channels < outputs else _by_products


@functools.partial(_convolve.defjvp, symbolic_zeros=True)
def _convolve_jvp(stride: int, padding: int, primals: Any, tangents: Any) -> tuple[Images, Images]:
    (x, kernel), (dx, dkernel) = primals, tangents
    value, along_x, along_kernel = _fastest_methods(x, kernel, stride)
    terms = []
    if not isinstance(dx, jax.custom_derivatives.SymbolicZero):
        terms.append(along_x(dx, kernel, stride, padding))
    if not isinstance(dkernel, jax.custom_derivatives.SymbolicZero):
        terms.append(along_kernel(x, dkernel, stride, padding))
    return value(x, kernel, stride, padding), functools.reduce(jnp.add, terms)


def _dispatch(
    x: Images, kernel: Kernel, strides: Sequence[int], padding: Any, **options: Any
) -> Images:
    """Replaces `lax.conv_general_dilated`, with faster methods for square kernels on a CPU."""
    by_xla: Any = functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )
    margins = set() if isinstance(padding, str) else {side for pair in padding for side in pair}
    if (
        {name: value for name, value in options.items() if value is not None} != _DEFAULT_OPTIONS
        or not len(margins) == len(set(strides)) == len(set(kernel.shape[:2])) == 1
        or (margin := margins.pop()) < 0
        or min(x.shape[1:3]) + 2 * margin < len(kernel)
        or not x.size
    ):
        return by_xla(x, kernel)
    is_small = len(kernel) == 1 or (x.shape[-1] < WIDE_CHANNELS and len(kernel) < _LARGE_KERNEL)
    is_tiny = len(kernel) == 3 and max(x.shape[1:3]) <= TILE * strides[0]
    method: Any = _by_products if is_small else _by_patches if is_tiny else _convolve
    on_cpu = functools.partial(method, stride=strides[0], padding=margin)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=by_xla)


def convolution(
    outputs: int,
    size: int,
    stride: int = 1,
    padding: int = 0,
    scale: Float[Array, " outputs"] | None = None,
    **options: Any,
) -> nn.Conv:
    """Builds a square `nn.Conv` that is faster on a CPU, with the same parameters and results.

    A `scale` multiplies the kernel of each output.
    """

    def convolve(x: Images, kernel: Kernel, *geometry: Any, **rest: Any) -> Images:
        kernel = kernel if scale is None else (kernel * scale).astype(kernel.dtype)
        return _dispatch(x, kernel, *geometry, **rest)

    return nn.Conv(outputs, (size, size), stride, padding, conv_general_dilated=convolve, **options)
