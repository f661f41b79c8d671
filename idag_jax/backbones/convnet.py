"""A small convolutional network for digits."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import WIDE_CHANNELS, convolution
from idag_jax.core.early_features import early_features


class ConvNet(nn.Module):
    """Maps small images, [rows, height, width, channels], to features, [rows, widths[-1]].

    It applies 3×3 convolutions, with a pooling after the first and third, and then a global
    average. With widths (200, 400, 600, 800) and no normalisation it is RICE's network. Only
    images under 28 pixels are padded, and never in the first layer, where a black border would
    distort the instance norm's statistics.

    Attributes:
        widths: The number of channels of each convolution.
        instance_norm: Whether to normalise each image after the first convolution, which removes
            its colours and contrast.
        dropout: The dropout rate on the features.
        dtype: The type to compute in, such as `jnp.bfloat16`.

    Example:
        >>> network, images = idag_jax.backbones.ConvNet(), jnp.ones((8, 28, 28, 3))
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), images)[0].shape
        (8, 64)
    """

    widths: Sequence[int] = (16, 32, 48, 64)
    instance_norm: bool = True
    dropout: float = 0.0
    dtype: Any = None

    @property
    def steps_per_dispatch(self) -> int:
        """The number of training steps to run in one compiled loop.

        A loop only pays for narrow layers, which a CPU computes as matrix products.
        """
        return 10 if max(self.widths[:-1], default=0) < WIDE_CHANNELS else 1

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width channels"], train: bool = False
    ) -> Float[Array, "rows features"]:
        if x.ndim != 4:
            raise ValueError(f"ConvNet takes [rows, height, width, channels], not {x.shape}.")
        shape = x.shape
        for layer, width in enumerate(self.widths):
            normed = self.instance_norm and layer == 0
            padding = 1 if layer and min(shape[1:3]) < 28 else 0
            x = convolution(width, 3, padding=padding, use_bias=not normed, dtype=self.dtype)(x)
            x = nn.InstanceNorm()(x) if normed else x
            x = nn.relu(_max_pool(x) if layer in (0, 2) else x)
            if not x.size:
                raise ValueError(f"Images of {shape[1]}×{shape[2]} are too small for this ConvNet.")
            x = early_features(x) if layer == 0 else x
        return nn.Dropout(self.dropout, deterministic=not train)(x.mean((1, 2)))


def _max_pool(x: Array) -> Array:
    """Takes the maximum of each 2×2 window.

    It uses `where`, whose gradient is far cheaper on a CPU than that of `nn.max_pool`. `jnp.max`
    is unsafe: its gradient divides by the number of entries equal to the maximum, which is zero if
    XLA recomputes them with different rounding.
    """
    rows, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(rows, height // 2, 2, width // 2, 2, channels)
    for axis in (2, 3):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(first >= second, first, second)
    return x
