"""The multilayer perceptron."""

from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
from jaxtyping import Array, Float


class MLP(nn.Module):
    """Flattens each input and applies dense ReLU layers: [rows, ...] to [rows, widths[-1]].

    Attributes:
        widths: The width of each layer. The default is iDAG's Table E.1. With no widths, the
            features are the inputs themselves and the model is linear.
        dropout: The dropout rate after each layer.
        dtype: The type to compute in, such as `jnp.bfloat16`.

    Example:
        >>> network = idag_jax.backbones.MLP((16, 4))
        >>> network.init_with_output(jax.random.key(0), jnp.ones((8, 5)))[0].shape
        (8, 4)
    """

    widths: Sequence[int] = (390, 390)
    dropout: float = 0.0
    dtype: Any = None
    steps_per_dispatch: ClassVar[int] = 10

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Float[Array, "rows features"]:
        x = x.reshape(x.shape[0], -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width, dtype=self.dtype)(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return x
