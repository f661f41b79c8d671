"""CycleGAN's two networks, on images with values from −1 to 1."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import Images, convolution

_convolution = functools.partial(convolution, kernel_init=nn.initializers.normal(0.02))
_COLOUR_GAIN = 5.0  # Adam moves every weight alike, and the few colour weights have furthest to go.


def _conv(x: Images, width: int, size: int, stride: int = 1, use_bias: bool = False) -> Images:
    """Convolves with reflection padding, since zero padding would show at the image's border."""
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], "reflect")
    return _convolution(width, size, stride, use_bias=use_bias)(x)


def _norm(x: Images) -> Images:
    return nn.InstanceNorm(epsilon=1e-5, use_bias=False, use_scale=False)(x)


class Generator(nn.Module):
    """Downsamples an image of any size, applies residual blocks, and upsamples it again.

    It upsamples and then convolves, since a transposed convolution leaves checkerboard artefacts.
    With several `styles`, each norm has a scale and a shift for each, and a call chooses one.
    """

    width: int
    blocks: int
    halvings: int
    outer_kernel: int
    skip: bool = False
    """Whether the input, recoloured, is added to the output, so that shapes survive at once."""
    styles: int = 1

    @nn.compact
    def __call__(self, images: Images, style: Array | int = 0) -> Images:
        def by_style(width: int) -> Array:
            zeros = nn.initializers.zeros
            return nn.Embed(self.styles, width, embedding_init=zeros)(jnp.array([style]))[0]

        def norm(x: Images) -> Images:
            if self.styles == 1:
                return _norm(x)
            return _norm(x) * (1 + by_style(x.shape[-1])) + by_style(x.shape[-1])

        x = first = nn.relu(norm(_conv(images, self.width, self.outer_kernel)))
        shapes = []
        for _ in range(self.halvings):
            shapes.append(x.shape[1:])
            x = nn.relu(norm(_conv(x, 2 * x.shape[-1], 3, stride=2)))
        for _ in range(self.blocks):
            x += norm(_conv(nn.relu(norm(_conv(x, x.shape[-1], 3))), x.shape[-1], 3))
        for height, width, channels in reversed(shapes):
            x = x.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
            x = nn.relu(norm(_conv(x, channels, 3)))
        channels = images.shape[-1]
        x = jnp.concatenate([x, first], -1) if self.skip else x
        x = _conv(x, channels, self.outer_kernel, use_bias=True)
        if self.skip:
            recolouring = jnp.eye(channels) + _COLOUR_GAIN * by_style(channels**2).reshape(
                channels, -1
            )
            x += images @ recolouring + _COLOUR_GAIN * by_style(channels)
        return jnp.tanh(x)


class Discriminator(nn.Module):
    """Scores overlapping patches (a PatchGAN): 70×70 pixels with three halvings, 16×16 with one."""

    width: int
    halvings: int
    domains: int = 1
    """The number of scores for each patch: one for each domain that it may be real in."""

    @nn.compact
    def __call__(self, x: Images) -> Float[Array, "rows down across domains"]:
        if min(x.shape[1:3]) < (minimum := 3 << self.halvings):
            raise ValueError(f"This CycleGAN needs images of at least {minimum}×{minimum} pixels.")
        for layer in range(self.halvings + 1):
            stride = 2 if layer < self.halvings else 1
            x = _convolution(self.width << min(layer, 3), 4, stride, 1, use_bias=not layer)(x)
            x = nn.leaky_relu(_norm(x) if layer else x, 0.2)
        return _convolution(self.domains, 4, 1, 1)(x)
