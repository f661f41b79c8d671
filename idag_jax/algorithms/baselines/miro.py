"""Mutual information regularisation with an oracle (Cha, Lee, Park and Chun, 2022).

It is meant for fine-tuning a pretrained backbone. The paper also holds each block's output in
place; a backbone here gives only its final features.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome, batch_features, copy_of_network

_FIRST_VARIANCE, _LEAST_VARIANCE = 0.1, 1e-5


@dataclass(frozen=True, kw_only=True)
class MiroConfig(ErmConfig):
    penalty_weight: float = 0.1
    """λ, the weight of the distance from the starting features."""


class Miro(Method):
    """Keeps the starting network's features z₀ likely under a Gaussian around the present ones.

    The penalty is ``mean((z₀ − z)²/σ² + log σ²) / 2``, with a learned σ² for each feature.
    """

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        raw = jnp.log(jnp.expm1(jnp.full_like(features[0, 0], _FIRST_VARIANCE - _LEAST_VARIANCE)))
        return super().init(key, features)[0] | {"variances": raw}, {}

    def first_state(self, state: State) -> State:
        return state.replace(extra=copy_of_network(state))

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        first, _ = batch_features(self.network, state.replace(**state.extra), batch)
        variances = jax.nn.softplus(state.params["variances"]) + _LEAST_VARIANCE
        log_losses = (jnp.square(first - features) / variances + jnp.log(variances)) / 2
        log_loss = masked_mean(log_losses.mean(-1), batch["mask"])
        penalty = state.hyper["penalty_weight"] * log_loss
        return Outcome(self.head(state), penalty, state.extra, {"surprise": log_loss})


SPEC = Miro.spec("miro", MiroConfig, search={"penalty_weight": [1.0, 0.1, 0.01, 0.001]})
