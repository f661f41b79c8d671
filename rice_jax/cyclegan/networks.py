"""CycleGAN's two networks, on images with values from −1 to 1."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import Images, convolution

_convolution = functools.partial(convolution, kernel_init=nn.initializers.normal(0.02))


def _conv(x: Images, width: int, size: int, stride: int = 1, use_bias: bool = False) -> Images:
    """Convolves with reflection padding, since zero padding would show at the image's border."""
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], "reflect")
    return _convolution(width, size, stride, use_bias=use_bias)(x)


def _norm(x: Images) -> Images:
    return nn.InstanceNorm(epsilon=1e-5, use_bias=False, use_scale=False)(x)


class Generator(nn.Module):
    """Downsamples an image of any size, applies residual blocks, and upsamples it again.

    It upsamples and then convolves, since a transposed convolution leaves checkerboard artefacts.
    """

    width: int
    blocks: int
    halvings: int
    outer_kernel: int

    @nn.compact
    def __call__(self, images: Images) -> Images:
        x = nn.relu(_norm(_conv(images, self.width, self.outer_kernel)))
        shapes = []
        for _ in range(self.halvings):
            shapes.append(x.shape[1:])
            x = nn.relu(_norm(_conv(x, 2 * x.shape[-1], 3, stride=2)))
        for _ in range(self.blocks):
            x += _norm(_conv(nn.relu(_norm(_conv(x, x.shape[-1], 3))), x.shape[-1], 3))
        for height, width, channels in reversed(shapes):
            x = x.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
            x = nn.relu(_norm(_conv(x, channels, 3)))
        return jnp.tanh(_conv(x, images.shape[-1], self.outer_kernel, use_bias=True))


class Discriminator(nn.Module):
    """Scores overlapping patches (a PatchGAN): 70×70 pixels with three halvings, 16×16 with one."""

    width: int
    halvings: int

    @nn.compact
    def __call__(self, x: Images) -> Float[Array, "rows down across 1"]:
        if min(x.shape[1:3]) < (minimum := 3 << self.halvings):
            raise ValueError(
                f"This CycleGAN needs images of at minimum {minimum}×{minimum} pixels."
            )
        for layer in range(self.halvings + 1):
            stride = 2 if layer < self.halvings else 1
            x = _convolution(self.width << min(layer, 3), 4, stride, 1, use_bias=not layer)(x)
            x = nn.leaky_relu(_norm(x) if layer else x, 0.2)
        return _convolution(1, 4, 1, 1)(x)
