"""The pieces between a user's backbone and an algorithm: features, bottleneck, linear head."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from idag_jax.core.batches import leading_shape
from idag_jax.core.contract import Inputs

if TYPE_CHECKING:
    from flax import nnx

    Backbone: TypeAlias = nn.Module | nnx.Module | Callable[..., nnx.Module]
    """A Linen module, an NNX module, or an NNX class (or a `functools.partial` of one)."""
else:  # NNX is slow to import.
    Backbone = nn.Module | Callable[..., Any]

MAX_FEATURES = 4096
_WIDEST_WITHOUT_BOTTLENECK = 512


def check_width(features: Array) -> None:
    """Refuses too many features for a method whose cost grows with their cube."""
    if features.shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"This method takes at most {MAX_FEATURES:,} features, not {features.shape[-1]:,}: "
            "set a smaller bottleneck."
        )


def mode_flags(backbone: Any, train: bool) -> dict[str, bool]:
    """Returns the keyword, if any, by which this module's call is told whether it is training."""
    flags = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    accepted = inspect.signature(backbone.__call__).parameters
    return {name: value for name, value in flags.items() if name in accepted}


def linen_backbone(backbone: Backbone) -> Any:
    """Wraps an NNX backbone for use inside a Linen module, and returns any other as it is."""
    if isinstance(backbone, nn.Module) or inspect.isroutine(backbone):
        return backbone
    from idag_jax.core.nnx_backbone import as_linen  # NNX is slow to import.

    return as_linen(backbone, mode_flags)


class Featurizer(nn.Module):
    """Turns inputs into features: a Flax network, flattened, then an optional bottleneck.

    This is the paper's φ. The features are at least float32, whatever the backbone computes in.

    Args:
        backbone: Maps `[rows, ...]` to features. It is a Linen module; an NNX module, whose present
            weights are the start; or an NNX class or a `functools.partial` of one, built from the
            seed as `Net(input_shape, rngs=rngs)` with one example's shape, or a pytree of shapes if
            the inputs are a pytree. It is passed `train`,
            `training`, `is_training` or `deterministic` if it takes one. An NNX module is also
            switched by its `train()` and `eval()`, and is passed `rngs` if it takes that.
        bottleneck: Its width. 0 is none; None is 512 behind a wider backbone, and otherwise none.

    Raises:
        TypeError: The backbone is none of these.

    Example:
        >>> import jax
        >>> from flax import nnx
        >>> network = Featurizer(nnx.Linear(3, 8, rngs=nnx.Rngs(0)))
        >>> x = jnp.ones((2, 3))
        >>> features, variables = network.init_with_output(jax.random.key(0), x, False)
        >>> features.shape, sorted(variables["params"]["backbone"])
        ((2, 8), ['bias', 'kernel'])
    """

    backbone: Backbone
    bottleneck: int | None = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "backbone", linen_backbone(self.backbone))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Inputs, train: bool) -> Float[Array, "rows features"]:
        backbone: Any = self.backbone
        features = backbone(x, **mode_flags(backbone, train)).reshape(*leading_shape(x, 1), -1)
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
    """Draws a linear layer at PyTorch's scale, from which both papers trained.

    Args:
        key: A random key.
        inputs: The number of features that it takes.
        outputs: The number that it gives.
        dtype: The parameters' type.

    Returns:
        A pytree of `kernel` and `bias`. Calling it maps [..., inputs] to [..., outputs].

    Example:
        >>> layer = idag_jax.init_linear(jax.random.key(0), 5, 3, jnp.float32)
        >>> layer(batch["x"]).shape
        (8, 2, 3)
    """
    draw = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return Linear(draw(key, (inputs, outputs), dtype), jnp.zeros(outputs, dtype))
