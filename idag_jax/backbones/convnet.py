"""A small convolutional network for digits."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import WIDE, convolution


class ConvNet(nn.Module):
    """3×3 convolutions with a pooling after the first and third, then a global average.

    With widths (200, 400, 600, 800) and no normalisation it is RICE's network. As there, nothing is
    padded, except that below 28 pixels the later layers must be. The first never is: a black frame
    would undo the instance norm.
    """

    widths: Sequence[int] = (16, 32, 48, 64)
    instance_norm: bool = True
    """After the first convolution. It takes out each image's colours and contrast."""
    dropout: float = 0.0
    dtype: Any = None

    @property
    def steps_per_dispatch(self) -> int:
        """Narrow layers are matrix products on a CPU, so their steps can run in a loop."""
        return 10 if max(self.widths[:-1], default=0) < WIDE else 1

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
        return nn.Dropout(self.dropout, deterministic=not train)(x.mean((1, 2)))


def _max_pool(x: Array) -> Array:
    """2×2 pooling by selection, whose gradient is far cheaper on CPUs than a window's.

    Not `max`: its gradient counts the entries equal to the maximum, and when XLA recomputes them
    with other rounding it divides by zero.
    """
    rows, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(rows, height // 2, 2, width // 2, 2, channels)
    for axis in (2, 3):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(first >= second, first, second)
    return x
