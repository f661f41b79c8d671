"""The one training step. An algorithm supplies what follows the features; the rest is shared."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax.core import collectives
from idag_jax.core.config import Config, hyper_fields
from idag_jax.core.contract import Algorithm, Batch, ExtraLoss, Metrics, State
from idag_jax.core.numerics import masked_mean
from idag_jax.core.optimizer import coupled_adam, injected, with_hyper, without_moments
from idag_jax.core.tasks import Classification, Task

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


class Shared(TypedDict, total=False):
    """The keywords that every factory passes on. `idag_jax.idag` describes them."""

    num_domains: int | None
    optimizer: optax.GradientTransformation | None
    axis_name: str | None
    extra_losses: Sequence[ExtraLoss]


def _check(batch: Batch, task: Task, num_domains: int | None) -> None:
    if "x" not in batch or "y" not in batch:
        raise ValueError(f"A training batch needs 'x' and 'y', but has {sorted(batch)}.")
    x, y = batch["x"], batch["y"]
    rows = x.shape[:2]
    y_shapes = [rows] if isinstance(task, Classification) else [rows, (*rows, 1)]
    if x.ndim < 3 or y.shape not in y_shapes:
        raise ValueError(
            f"x must be [batch, domain, ...] and y [batch, domain], not {x.shape} and {y.shape}. "
            "With one domain, add the axis: x[:, None]."
        )
    if num_domains not in (None, rows[1]):
        raise ValueError(f"num_domains is {num_domains}, but axis 1 of the batch has {rows[1]}.")
    if isinstance(task, Classification) and not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(f"Class labels must be integers, not {y.dtype}.")


def _without_padding(batch: Batch) -> dict[str, Array]:
    """Adds `mask` if absent, and blanks masked rows so that a NaN in one reaches no gradient."""
    arrays = {name: jnp.asarray(value) for name, value in batch.items()}
    if "mask" not in arrays:
        return arrays | {"mask": jnp.ones(arrays["x"].shape[:2], bool)}
    mask = arrays["mask"].astype(bool)
    for name in ("x", "y"):
        where = jnp.expand_dims(mask, range(2, arrays[name].ndim))
        arrays[name] = jnp.where(where, arrays[name], 0)
    return arrays | {"mask": mask}


def _evaluated(network: nn.Module, state: State, x: Array) -> Any:
    return network.apply({"params": state.params["network"], **state.model_state}, x, False)


def features_in_use(network: nn.Module, state: State, batch: Batch) -> tuple[Features, Batch]:
    """Returns the features as `predict` sees them, and the batch with a `mask`."""
    batch = _without_padding(batch)
    flat = _evaluated(network, state, jax.lax.collapse(batch["x"], 0, 2))
    return flat.reshape(*batch["x"].shape[:2], -1), batch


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
    """Builds `init`, `step` and `predict` around a method and its network."""
    task, config, network = method.task, method.config, method.network
    transform = optax.with_extra_args_support(method.optimizer(optimizer or coupled_adam()))

    @jax.jit
    def init(key: PRNGKeyArray, batch: Batch) -> State:
        network_key, method_key, step_key = jax.random.split(key, 3)
        x = batch["x"]
        flat, variables = network.init_with_output(network_key, jax.lax.collapse(x, 0, 2), False)
        groups, extra = method.init(method_key, flat.reshape(*x.shape[:2], -1))
        model_state = dict(variables)
        params = {"network": model_state.pop("params", {}), **groups}
        opt_state = transform.init(params)
        numbers = first_hyper(config, extra_losses)
        hyper = {name: jnp.asarray(value, flat.dtype) for name, value in numbers.items()}
        return State(
            params=params,
            model_state=model_state,
            opt_state=opt_state,
            hyper=hyper | jax.tree.map(jnp.copy, injected(opt_state)),
            step=jnp.zeros((), jnp.int32),
            key=jax.random.key_data(step_key),
            extra=extra,
        )

    def featurize(state: State, x: Array, key: PRNGKeyArray) -> tuple[Features, Any]:
        rows = jax.lax.collapse(x, 0, 2)
        with collectives.global_layers(axis_name) if axis_name else contextlib.nullcontext():
            flat, model_state = network.apply(
                {"params": state.params["network"], **state.model_state},
                collectives.own_rows(rows, axis_name) if axis_name else rows,
                True,
                rngs={"params": key, "dropout": key},  # Flax serves other streams from "params".
                mutable=list(state.model_state),
            )
        flat = collectives.gather(flat, axis_name) if axis_name else flat
        return flat.reshape(*x.shape[:2], -1), dict(model_state)

    def loss(params: Any, state: State, batch: Batch) -> tuple[Scalar, tuple[Any, ...]]:
        state = state.replace(params=params)
        network_key, extra_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        features, model_state = featurize(state, batch["x"], network_key)
        outcome = method.objective(state, features, batch)
        outputs = outcome.head(features)

        def forward(x: Array) -> Array:
            return outputs if x is batch["x"] else outcome.head(featurize(state, x, network_key)[0])

        supervised = masked_mean(task.loss(outputs, batch["y"]), batch["mask"])
        total = state.hyper["supervised_weight"] * supervised + outcome.penalty
        metrics = {"supervised": supervised, **jax.tree.map(jnp.asarray, outcome.metrics)}
        for index, extra_loss in enumerate(extra_losses):
            key = jax.random.fold_in(extra_key, index)
            value, reported = extra_loss(forward, batch, key, state.hyper)
            total += value
            metrics |= reported or {f"extra_loss_{index}": value}
        return total, (model_state, outcome._replace(head=None, metrics=metrics | {"loss": total}))  # type: ignore[arg-type]

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        _check(batch, task, num_domains)
        if axis_name:
            batch = jax.tree.map(lambda local: collectives.gather(local, axis_name), dict(batch))
        batch = _without_padding(batch)

        def averaged(tree: Any) -> Any:
            return jax.lax.pmean(tree, axis_name) if axis_name else tree

        def value_at(params: Any) -> Scalar:
            """Returns the loss for a line search, with gradients averaged over the devices."""
            return loss(averaged(params), state, batch)[0]

        gradients, (model_state, outcome) = jax.grad(loss, has_aux=True)(state.params, state, batch)
        gradients, opt_state = averaged(gradients), with_hyper(state.opt_state, state.hyper)
        if outcome.restart is not None:
            opt_state = without_moments(opt_state, outcome.restart)
        of_loss = {"value": outcome.metrics["loss"], "grad": gradients, "value_fn": value_at}
        updates, opt_state = transform.update(gradients, opt_state, state.params, **of_loss)
        for name, rests in outcome.resting.items():
            updates[name] = optax.tree.scale(~rests, updates[name])
        return state.replace(
            params=method.project(optax.apply_updates(state.params, updates)),
            model_state=model_state,
            opt_state=opt_state,
            step=state.step + 1,
            extra=outcome.extra,
        ), outcome.metrics

    def predict(state: State, x: Array) -> Array:
        return method.head(state)(_evaluated(network, state, jnp.asarray(x)))

    return Algorithm(task=task, init=init, step=step, predict=predict)
