"""The pieces between a user's backbone and an algorithm: features, bottleneck, linear head."""

import inspect
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

Backbone = nn.Module

MAX_FEATURES = 4096
_WIDEST_WITHOUT_BOTTLENECK = 512


def check_width(features: Array) -> None:
    """For methods whose cost grows with the cube of the number of features."""
    if features.shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"This method takes at most {MAX_FEATURES:,} features, not {features.shape[-1]:,}: "
            "set a smaller bottleneck."
        )


def _mode(backbone: nn.Module, train: bool) -> dict[str, bool]:
    """The flag by which this module wants to be told that it is training, if any."""
    flags = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    accepted = inspect.signature(backbone.__call__).parameters
    return {name: value for name, value in flags.items() if name in accepted}


class Featurizer(nn.Module):
    """The paper's φ: any Flax module, flattened, then an optional bottleneck.

    The features are at least float32, whatever the backbone computes in.
    """

    backbone: nn.Module
    bottleneck: int | None = 0
    """Its width. 0 is none; None is 512 behind a wider backbone, and otherwise none."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Float[Array, "rows features"]:
        features = self.backbone(x, **_mode(self.backbone, train)).reshape(len(x), -1)
        features = features.astype(jnp.promote_types(features.dtype, jnp.float32))
        width = self.bottleneck
        if width is None and features.shape[-1] > _WIDEST_WITHOUT_BOTTLENECK:
            width = _WIDEST_WITHOUT_BOTTLENECK
        if not width:
            return features
        hidden = nn.Dense(width, use_bias=False, name="bottleneck_in")(features)
        hidden = nn.relu(nn.BatchNorm(not train, momentum=0.9, name="bottleneck_norm")(hidden))
        hidden = nn.Dropout(0.25, deterministic=not train)(hidden)
        return nn.Dense(width, name="bottleneck_out")(hidden)


class Linear(NamedTuple):
    """A linear head's parameters, which apply themselves."""

    kernel: Float[Array, "features outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, features: Float[Array, "*rows features"]) -> Float[Array, "*rows outputs"]:
        return features @ self.kernel + self.bias


def init_linear(key: PRNGKeyArray, inputs: int, outputs: int, dtype: DTypeLike) -> Linear:
    """PyTorch's scale for the kernel, which both papers trained from."""
    draw = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return Linear(draw(key, (inputs, outputs), dtype), jnp.zeros(outputs, dtype))
