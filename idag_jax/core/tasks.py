"""What is predicted, and the loss that goes with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Classification:
    """Describes a task whose labels are integers from 0 and whose outputs are logits.

    The loss is the cross-entropy, `−log softmax(outputs)[y]`, or NaN for a label that is no class.

    Attributes:
        num_classes: The number of classes, at least 2.
        class_weights: If given, each example's loss is multiplied by its class's weight.

    Example:
        >>> task = idag_jax.Classification(2)
        >>> round(float(task.loss(jnp.zeros(2), jnp.array(1))), 3)
        0.693
    """

    num_classes: int
    class_weights: Sequence[float] | None = None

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
        y = jnp.where(y < 0, self.num_classes, y)  # Then it gives NaN, and is not the last class.
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        return (
            losses * jnp.array(self.class_weights, losses.dtype)[y]
            if self.class_weights
            else losses
        )


@dataclass(frozen=True)
class Regression:
    """Describes a task with one number as each example's target, and one output.

    The loss is the squared error, `(output − y)²`.

    Example:
        >>> idag_jax.Regression().loss(jnp.array([[3.0]]), jnp.array([1.0])).tolist()
        [4.0]
    """

    @property
    def num_outputs(self) -> int:
        return 1

    def loss(self, outputs: Float[Array, "*rows 1"], y: Array) -> Float[Array, "*rows"]:
        return jnp.square(outputs[..., 0] - y.reshape(outputs.shape[:-1]))


Task = Classification | Regression
