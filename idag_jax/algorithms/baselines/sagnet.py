"""Style-agnostic networks (Nam and others, 2021), on the final features as in DomainBed."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.algorithms.baselines._pairing import partners
from idag_jax.core.config import ErmConfig, check_shares
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, LossReport
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.optimizer import by_group
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class SagNetConfig(ErmConfig):
    penalty_weight: float = 0.1
    """The weight of the term that brings the style head down to chance."""
    style_share: float = 1.0
    """The largest share of an example's style that is taken from its partner."""
    in_turn: bool = True
    """Whether the three losses each get an update in turn, as published, or share one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "style_share")


def _parts(features: Features) -> tuple[Features, Array, Array]:
    """Returns each row's standardised features, with their mean and their variance."""
    mean, variance = features.mean(-1, keepdims=True), features.var(-1, keepdims=True) + 1e-5
    return (features - mean) / jnp.sqrt(variance), mean, variance


class SagNet(Method):
    """Calls the mean and variance of a row's features its style, and the rest its content.

    The head that predicts trains on shuffled styles. A second one trains on shuffled contents, and
    the backbone is trained to defeat it.
    """

    needs_classes = True

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        content, style = (
            super(SagNet, self).init(head_key, features)[0]
            for head_key in (key, jax.random.fold_in(key, 1))
        )
        return content | {"style": style["classifier"]}, {}

    def optimizer(self, given: optax.GradientTransformation) -> optax.GradientTransformation:
        return by_group(given) if self.config.in_turn else given

    def draw(self, state: State, mask: Array, turn: int = 0) -> tuple[tuple[Array, ...], Array]:
        """Returns each row's partner in this turn, and the share of its style to take."""
        key = self.step_key(state)
        pairing, sharing = jax.random.split(jax.random.fold_in(key, turn) if turn else key)
        shares = jax.random.uniform(sharing, (*mask.shape, 1), jnp.float32)
        return partners(pairing, mask), state.hyper["style_share"] * shares

    def _style_terms(self, state: State, features: Features, batch: Batch, turn: int) -> Metrics:
        """Computes the style head's loss, and the network's loss for leaving it above chance."""
        style, mask, detached = state.params["style"], batch["mask"], jax.lax.stop_gradient
        (content, mean, variance), (other, _) = _parts(features), self.draw(state, mask, turn)
        style_alone = detached(content[other]) * jnp.sqrt(variance) + mean
        confusions = -jax.nn.log_softmax(detached(style)(style_alone)).mean(-1)
        return {
            "style": masked_mean(self.task.loss(style(detached(style_alone)), batch["y"]), mask),
            "confusion": masked_mean(confusions, mask),
        }

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, (content, *style) = self.head(state), _parts(features)
        other, share = self.draw(state, batch["mask"])
        mean, variance = (moment + share * (moment[other] - moment) for moment in style)
        losses = self.task.loss(head(content * jnp.sqrt(variance) + mean), batch["y"])
        outcome = Outcome(head, 0.0, state.extra, {}, supervised=masked_mean(losses, batch["mask"]))
        if self.config.in_turn:
            return outcome
        terms = self._style_terms(state, features, batch, 0)
        penalty = terms["style"] + state.hyper["penalty_weight"] * terms["confusion"]
        return outcome._replace(penalty=penalty, metrics=terms)

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        if not self.config.in_turn:
            return super().take_step(state, batch, descent)
        gradients, report = descent.gradient(lambda at: descent.loss(at, batch), state)
        state = descent.apply(state, batch, gradients, report, ("network", "classifier"))
        metrics = dict(report.metrics)

        def loss(turn: int, name: str, weight: Any, at: State) -> tuple[Scalar, LossReport]:
            term = self._style_terms(at, descent.features(at, batch["x"]), batch, turn)[name]
            return weight * term, report._replace(metrics={"loss": weight * term, name: term})

        turns = ("style", 1.0, "style"), ("confusion", state.hyper["penalty_weight"], "network")
        for turn, (name, weight, group) in enumerate(turns, 1):
            gradients, part = descent.gradient(functools.partial(loss, turn, name, weight), state)
            state = descent.apply(state, batch, gradients, part, (group,))
            metrics |= part.metrics | {"loss": metrics["loss"] + part.metrics["loss"]}
        return state, metrics


SPEC = SagNet.spec(
    "sagnet", SagNetConfig, defaults=TRAINS_FEATURES, search={"penalty_weight": "log10(-2, 1)"}
)
