"""The parts of a step: the loss, its gradients, and the optimiser's update."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.core import collectives
from idag_jax.core.batches import flat_rows, leading_shape
from idag_jax.core.contract import FROZEN, Batch, ExtraLoss, Inputs, Metrics, State
from idag_jax.core.early_features import FeatureChange, changing_early_features
from idag_jax.core.model import Featurizer
from idag_jax.core.numerics import masked_mean
from idag_jax.core.optimizer import with_hyper, with_schedules_at, without_moments
from idag_jax.core.step import Features, Outcome
from idag_jax.core.tasks import Task


class Differentiable(Protocol):
    """The parts of a `Method` that computing and applying a gradient needs."""

    @property
    def task(self) -> Task: ...
    @property
    def network(self) -> Featurizer: ...
    def network_inputs(self, state: State, batch: Batch) -> Inputs: ...
    def cleaned(self, state: State, x: Inputs) -> Inputs: ...
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome: ...
    def project(self, params: Any) -> Any: ...


class LossReport(NamedTuple):
    """Holds the loss's other results: the next `model_state`, and an `Outcome`'s fields."""

    model_state: Any
    extra: Any
    metrics: Metrics
    restart: Array | None
    resting: Mapping[str, Array]
    rate: Scalar | None


def domains_of(batch: Batch, numbers: Array) -> Batch:
    """Returns the batch with only these domains."""
    return jax.tree.map(lambda array: array[:, numbers], batch)


def pooled(by_domain: Any, batch: Batch) -> Any:
    """Averages each [domain, ...] leaf, with each domain's share of the rows as its weight."""
    counts = batch["mask"].sum(0)

    def mean(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf[0]
        shares = counts.astype(leaf.dtype) / jnp.maximum(counts.sum(), 1)
        return (jnp.expand_dims(shares, range(1, leaf.ndim)) * leaf).sum(0)

    return jax.tree.map(mean, by_domain)


@dataclass(frozen=True)
class Descent:
    """Computes and applies gradients for `Method.take_step`, alike on any number of devices."""

    method: Differentiable
    transform: optax.GradientTransformationExtraArgs
    axis_name: str | None
    extra_losses: Sequence[ExtraLoss]

    def _averaged(self, tree: Any) -> Any:
        return jax.lax.pmean(tree, self.axis_name) if self.axis_name else tree

    def _features(self, state: State, x: Inputs, key: PRNGKeyArray) -> tuple[Array, Any]:
        rows, axis_name = self.method.cleaned(state, flat_rows(x)), self.axis_name
        with collectives.global_layers(axis_name) if axis_name else contextlib.nullcontext():
            flat, model_state = self.method.network.apply(
                {"params": state.params["network"], **state.model_state},
                collectives.own_rows(rows, axis_name) if axis_name else rows,
                True,
                rngs={"params": key, "dropout": key},  # Flax serves other streams from "params".
                mutable=[name for name in state.model_state if name != FROZEN],
            )
        flat = collectives.gather(flat, axis_name)
        return flat.reshape(*leading_shape(x), -1), dict(model_state)

    def features(self, state: State, x: Inputs) -> Features:
        """Computes the features of [batch, domain, ...] as this step's loss does."""
        network_key, _ = jax.random.split(jax.random.fold_in(state.key, state.step))
        return self._features(state, x, network_key)[0]

    def _on_all_rows(self, change: FeatureChange) -> FeatureChange:
        if (axis := self.axis_name) is None:
            return change
        return lambda local: collectives.own_rows(change(collectives.gather(local, axis)), axis)

    def loss(self, state: State, batch: Batch) -> tuple[Scalar, LossReport]:
        """Computes the method's objective and the extra losses, with the network in training."""
        network_key, extra_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        inputs = self.method.network_inputs(state, batch)
        features, model_state = self._features(state, inputs, network_key)
        outcome = self.method.objective(state, features, batch)
        outputs = outcome.head(features)

        def forward(x: Inputs, inside: FeatureChange | None = None) -> Array:
            if x is inputs and not inside:
                return outputs
            unchanged = contextlib.nullcontext()
            with changing_early_features(self._on_all_rows(inside)) if inside else unchanged:
                return outcome.head(self._features(state, x, network_key)[0])

        supervised = outcome.supervised
        if supervised is None:
            supervised = masked_mean(self.method.task.loss(outputs, batch["y"]), batch["mask"])
        total = state.hyper["supervised_weight"] * supervised + outcome.penalty
        metrics = {"supervised": supervised, **jax.tree.map(jnp.asarray, outcome.metrics)}
        for index, extra_loss in enumerate(self.extra_losses):
            key = jax.random.fold_in(extra_key, index)
            value, reported = extra_loss(forward, batch, key, state.hyper)
            total += value
            metrics |= reported or {f"extra_loss_{index}": value}
        metrics |= {"loss": total}
        return total, LossReport(
            model_state, outcome.extra, metrics, outcome.restart, outcome.resting, outcome.rate
        )

    def gradient(
        self, loss: Callable[[State], tuple[Scalar, LossReport]], state: State
    ) -> tuple[Any, LossReport]:
        """Differentiates `loss` by `state.params`. Nested in itself, it is still exact."""
        differentiate = jax.grad(lambda params: loss(state.replace(params=params)), has_aux=True)
        gradients, report = differentiate(state.params)
        return self._averaged(gradients), report

    def by_domain(self, state: State, batch: Batch) -> tuple[Any, LossReport]:
        """Returns each domain's gradient along a new first axis, and their pooled report."""

        def of_domain(rows: Batch) -> tuple[Any, LossReport]:
            alone = jax.tree.map(lambda array: array[:, None], rows)
            return self.gradient(lambda at: self.loss(at, alone), state)

        gradients, reports = jax.vmap(of_domain, 1)(batch)
        return gradients, pooled(reports, batch)

    def apply(
        self,
        state: State,
        batch: Batch,
        gradients: Any,
        report: LossReport,
        groups: Sequence[str] = (),
    ) -> State:
        """Moves the parameters by the optimiser, and stores the report. `step` stays as it is.

        If the method's optimiser is `by_group`, `groups` names those to move.
        """

        def value_at(params: Any) -> Scalar:
            """Returns the loss for a line search, with gradients averaged over the devices."""
            return self.loss(state.replace(params=self._averaged(params)), batch)[0]

        opt_state = with_hyper(state.opt_state, state.hyper)
        if report.restart is not None:
            opt_state = without_moments(opt_state, report.restart)
        of_loss: Any = {"value": report.metrics["loss"], "grad": gradients, "value_fn": value_at}
        if groups:
            opt_state, of_loss["groups"] = with_schedules_at(opt_state, state.step), groups
        updates, opt_state = self.transform.update(gradients, opt_state, state.params, **of_loss)
        if report.rate is not None:
            updates = optax.tree.scale(report.rate, updates)
        for name, rests in report.resting.items():
            updates[name] = optax.tree.scale(~rests, updates[name])
        return state.replace(
            params=self.method.project(optax.apply_updates(state.params, updates)),
            model_state={**state.model_state, **report.model_state},
            opt_state=opt_state,
            extra=report.extra,
        )
