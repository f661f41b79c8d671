"""Style-agnostic networks (Nam and others, 2021), on the final features as in DomainBed."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from idag_jax.algorithms.baselines._pairing import partners
from idag_jax.core.config import ErmConfig, check_shares
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class SagNetConfig(ErmConfig):
    penalty_weight: float = 0.1
    """The weight of the term that brings the style head down to chance."""
    style_share: float = 1.0
    """The largest share of an example's style that is taken from its partner."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "style_share")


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

    def draw(self, state: State, mask: Array) -> tuple[tuple[Array, ...], Array]:
        """Returns each row's partner, and the share of the style that comes from it."""
        pairing, sharing = jax.random.split(self.step_key(state))
        shares = jax.random.uniform(sharing, (*mask.shape, 1), jnp.float32)
        return partners(pairing, mask), state.hyper["style_share"] * shares

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, style, detached = self.head(state), state.params["style"], jax.lax.stop_gradient
        y, mask = batch["y"], batch["mask"]
        other, share = self.draw(state, mask)
        mean, spread = features.mean(-1, keepdims=True), features.var(-1, keepdims=True) + 1e-5
        content = (features - mean) / jnp.sqrt(spread)
        new_mean, new_spread = (
            moment + share * (moment[other] - moment) for moment in (mean, spread)
        )
        restyled = content * jnp.sqrt(new_spread) + new_mean
        style_alone = detached(content[other]) * jnp.sqrt(spread) + mean
        terms = {
            "style": masked_mean(self.task.loss(style(detached(style_alone)), y), mask),
            "confusion": -masked_mean(
                jax.nn.log_softmax(detached(style)(style_alone)).mean(-1), mask
            ),
        }
        penalty = terms["style"] + state.hyper["penalty_weight"] * terms["confusion"]
        supervised = masked_mean(self.task.loss(head(restyled), y), mask)
        return Outcome(head, penalty, state.extra, terms, supervised=supervised)


SPEC = SagNet.spec(
    "sagnet", SagNetConfig, defaults=TRAINS_FEATURES, search={"penalty_weight": "log10(-2, 1)"}
)
