"""A convolution that, on a CPU, uses matrix products wherever XLA's own is slower.

That is throughout a small layer, and in any layer for the kernel's gradient, which XLA takes two
to eight times as long over as the forward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Images = Float[Array, "rows height width channels"]
Kernel = Float[Array, "down across channels outputs"]

_WIDE, _LARGE = 64, 5  # In channels, and in a kernel's side.


def _native(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, [(padding, padding)] * 2, dimension_numbers=layout
    )


def _by_products(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """The kernel's columns join the inputs and its rows the outputs.

    That copies each side k times, where the usual unfolding copies the inputs k² times.
    """
    size, _, channels, _ = kernel.shape
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    height, width = ((side - size) // stride + 1 for side in x.shape[1:3])
    terms = []
    for phase in range(min(stride, size)):
        taps = kernel[phase::stride]
        down = slice(phase, phase + (height + len(taps) - 2) * stride + 1, stride)
        shifted = [x[:, down, at : at + (width - 1) * stride + 1 : stride] for at in range(size)]
        wide = jnp.concatenate(shifted, axis=-1)
        weights = taps.transpose(1, 2, 0, 3).reshape(size * channels, -1)
        products = (lax.collapse(wide, 0, 3) @ weights).reshape(*wide.shape[:3], -1)
        parts = jnp.split(products, len(taps), axis=-1)
        terms += [part[:, at : at + height] for at, part in enumerate(parts)]
    return functools.reduce(jnp.add, terms)


_convolve = jax.custom_jvp(_native, nondiff_argnums=(2, 3))


@functools.partial(_convolve.defjvp, symbolic_zeros=True)
def _(stride: int, padding: int, primals: Any, tangents: Any) -> tuple[Images, Images]:
    (x, kernel), (dx, dkernel) = primals, tangents
    terms = []
    if not isinstance(dx, jax.custom_derivatives.SymbolicZero):
        along = _native if stride == 1 else _by_products  # Transposed, a stride means idle zeros.
        terms.append(along(dx, kernel, stride, padding))
    if not isinstance(dkernel, jax.custom_derivatives.SymbolicZero):
        terms.append(_by_products(x, dkernel, stride, padding))
    return _convolve(x, kernel, stride, padding), functools.reduce(jnp.add, terms)


def _dispatch(
    x: Images, kernel: Kernel, strides: Sequence[int], padding: Sequence[Sequence[int]], **_: Any
) -> Images:
    small = len(kernel) == 1 or (x.shape[-1] < _WIDE and len(kernel) < _LARGE)
    on_cpu = _by_products if small else _convolve
    empty = min(x.shape[1:3]) + 2 * padding[0][0] < len(kernel) or not x.size
    function = on_cpu if jax.default_backend() == "cpu" and not empty else _native
    return function(x, kernel, strides[0], padding[0][0])


def convolution(
    outputs: int, size: int, stride: int = 1, padding: int = 0, **options: Any
) -> nn.Conv:
    """A square `nn.Conv`, with the same parameters and results."""
    return nn.Conv(
        outputs, (size, size), stride, padding, conv_general_dilated=_dispatch, **options
    )
