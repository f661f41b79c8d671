"""The one training step. An algorithm supplies what follows the features; the rest is shared."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax.core import collectives
from idag_jax.core.batches import as_arrays, check_batch, flat_rows, leading_shape, with_mask
from idag_jax.core.config import Config, hyper_fields
from idag_jax.core.contract import Algorithm, Batch, ExtraLoss, Inputs, Metrics, State
from idag_jax.core.descent import Descent
from idag_jax.core.optimizer import coupled_adam, injected

if TYPE_CHECKING:
    from idag_jax.core.method import Method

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


def evaluated(network: nn.Module, state: State, x: Inputs) -> Any:
    """Returns the features of [rows, ...] outside training: no dropout, stored statistics."""
    variables = {"params": state.params["network"], **state.model_state}
    return network.apply(variables, as_arrays(x), False)


def features_in_use(network: nn.Module, state: State, batch: Batch) -> tuple[Features, Batch]:
    """Returns the features as `predict` sees them, and the batch with a `mask`."""
    batch = with_mask(batch)
    flat = evaluated(network, state, flat_rows(batch["x"]))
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


def assemble(
    method: "Method",
    *,
    num_domains: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    axis_name: str | None = None,
    extra_losses: Sequence[ExtraLoss] = (),
) -> Algorithm:
    """Builds `init`, `step`, `predict` and `features` around a method and its network."""
    task, config, network = method.task, method.config, method.network
    transform = optax.with_extra_args_support(method.optimizer(optimizer or coupled_adam()))
    descent = Descent(method, transform, axis_name, extra_losses)

    @jax.jit
    def init(key: PRNGKeyArray, batch: Batch) -> State:
        network_key, method_key, step_key = jax.random.split(key, 3)
        x = batch["x"]
        flat, variables = network.init_with_output(network_key, flat_rows(x), False)
        features = flat.reshape(*leading_shape(x), -1)
        groups, extra = method.init(method_key, features)
        model_state = dict(variables)
        params = {"network": model_state.pop("params", {}), **groups}
        opt_state = transform.init(params)
        numbers = first_hyper(config, extra_losses)
        hyper = {name: jnp.asarray(value, flat.dtype) for name, value in numbers.items()}
        state = State(
            params=params,
            model_state=model_state,
            opt_state=opt_state,
            hyper=hyper | jax.tree.map(jnp.copy, injected(opt_state)),
            step=jnp.zeros((), jnp.int32),
            key=jax.random.key_data(step_key),
            extra=extra,
        )
        return method.first_state(method.start(state, batch, features))

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        check_batch(batch, task, num_domains)
        batch = collectives.gather(dict(batch), axis_name)
        after, metrics = method.take_step(state, with_mask(batch), descent)
        return after.replace(step=state.step + 1), metrics

    def predict(state: State, x: Inputs) -> Array:  # A function of its own, which `jit` can hash.
        return method.predict(state, x)

    def features(state: State, x: Inputs) -> Array:
        found = evaluated(network, state, method.cleaned(state, as_arrays(x)))
        return method.selected_features(state, found)

    return Algorithm(
        task=task, init=init, step=step, predict=predict, features=features, num_domains=num_domains
    )
