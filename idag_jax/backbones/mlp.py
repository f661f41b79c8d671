"""The multilayer perceptron."""

from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
from jaxtyping import Array, Float


class MLP(nn.Module):
    """Flattens, then a ReLU layer for each width. The default is iDAG's Table E.1.

    With no widths the features are the inputs themselves, and the model is linear.
    """

    widths: Sequence[int] = (390, 390)
    dropout: float = 0.0
    dtype: Any = None
    steps_per_dispatch: ClassVar[int] = 10

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Float[Array, "rows features"]:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dropout(self.dropout, deterministic=not train)(
                nn.relu(nn.Dense(width, dtype=self.dtype)(x))
            )
        return x
