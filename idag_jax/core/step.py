"""The types and helpers from which a method writes its part of the training step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Scalar

from idag_jax.core.batches import as_arrays, flat_rows, with_mask
from idag_jax.core.config import Config, hyper_fields
from idag_jax.core.contract import Batch, ExtraLoss, Inputs, Metrics, State

Features = Float[Array, "batch domain features"]
Head = Callable[[Array], Array]


class Outcome(NamedTuple):
    """Holds what `Method.objective` returns for one batch.

    Attributes:
        head: Maps features, [batch, domain, features], to outputs. It serves the batch's views too.
        penalty: A scalar that is added to the supervised loss.
        extra: The next value of `state.extra`.
        metrics: Scalars to log, by name.
        restart: True at a step where the loss's scale jumps, so that Adam must forget its moments.
        resting: For each group of parameters, True while the loss leaves it out. Weight decay then
            does not move it.
        supervised: If given, it takes the place of the mean of the task's loss.
        rate: If given, it multiplies the optimiser's step.

    Example:
        >>> class SmallFeatures(idag_jax.Method):
        ...     def objective(self, state, features, batch):
        ...         size = jnp.square(features).mean()
        ...         return idag_jax.Outcome(self.head(state), size, state.extra, {"size": size})
    """

    head: Head
    penalty: Scalar | float
    extra: Any
    metrics: Metrics
    restart: Array | None = None
    resting: Mapping[str, Array] = {}
    supervised: Scalar | None = None
    rate: Scalar | None = None


class Shared(TypedDict, total=False):
    """The keywords that every factory passes on. `idag_jax.idag` describes them."""

    num_domains: int | None
    optimizer: optax.GradientTransformation | None
    axis_name: str | None
    extra_losses: Sequence[ExtraLoss]


def inference_features(network: nn.Module, state: State, x: Inputs) -> Any:
    """Returns the features of [rows, ...] outside training: no dropout, stored statistics."""
    variables = {"params": state.params["network"], **state.model_state}
    return network.apply(variables, as_arrays(x), False)


def copy_of_network(state: State) -> dict[str, Any]:
    """Copies the backbone's variables, so that `state.replace(**copy)` can run it as it was."""
    variables = {"params": {"network": state.params["network"]}, "model_state": state.model_state}
    return jax.tree.map(jnp.copy, variables)


def batch_features(network: nn.Module, state: State, batch: Batch) -> tuple[Features, Batch]:
    """Returns the features as `predict` sees them, and the batch with a `mask`."""
    batch = with_mask(batch)
    flat = inference_features(network, state, flat_rows(batch["x"]))
    return flat.reshape(*batch["mask"].shape, -1), batch


def first_hyper(config: Config, extra_losses: Sequence[ExtraLoss]) -> dict[str, float]:
    """Collects the first `state.hyper` from the config's floats and the extra losses' numbers.

    An extra loss that takes over part of the supervised loss gives its `…supervised_weight`
    numbers as shares of the config's `supervised_weight`.
    """
    numbers = hyper_fields(config)
    for extra_loss in extra_losses:
        for name, value in getattr(extra_loss, "hyper", {}).items():
            is_share = name.endswith("supervised_weight")
            numbers[name] = value * config.supervised_weight if is_share else value
    return numbers
