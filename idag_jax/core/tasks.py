"""What is predicted, and the loss that goes with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Classification:
    """Labels are integers from 0, outputs are logits, and the loss is the cross-entropy."""

    num_classes: int
    class_weights: Sequence[float] | None = None
    """If given, each example's loss is multiplied by its class's weight."""

    def __post_init__(self) -> None:
        if self.num_classes < 2:
            raise ValueError(f"Classification needs at least 2 classes, not {self.num_classes}.")
        if self.class_weights is not None:
            weights = tuple(map(float, self.class_weights))
            if len(weights) != self.num_classes or not all(0 < w < math.inf for w in weights):
                raise ValueError(f"class_weights must be {self.num_classes} positive numbers.")
            object.__setattr__(self, "class_weights", weights)  # Hashable, whatever was given.

    @property
    def num_outputs(self) -> int:
        return self.num_classes

    def loss(self, outputs: Float[Array, "*rows classes"], y: Array) -> Float[Array, "*rows"]:
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        return (
            losses * jnp.array(self.class_weights, losses.dtype)[y]
            if self.class_weights
            else losses
        )


@dataclass(frozen=True)
class Regression:
    """Each example has one number as its target and one output; the loss is the squared error."""

    @property
    def num_outputs(self) -> int:
        return 1

    def loss(self, outputs: Float[Array, "*rows 1"], y: Array) -> Float[Array, "*rows"]:
        return jnp.square(outputs[..., 0] - y.reshape(outputs.shape[:-1]))


Task = Classification | Regression
