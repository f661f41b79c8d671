"""Maximum mean discrepancy between the domains' features (Li, Pan, Wang and Kot, 2018)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from idag_jax.algorithms.baselines._distances import squared_mmds
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class MmdConfig(ErmConfig):
    penalty_weight: float = 1.0
    """λ, the weight of the mean squared MMD between domains."""


class Mmd(Method):
    """Penalises the mean over pairs of domains of the squared MMD."""

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        mask = batch["mask"]
        members = mask[..., None] & jnp.eye(mask.shape[1], dtype=bool)
        distances = squared_mmds(jax.lax.collapse(features, 0, 2), jax.lax.collapse(members, 0, 2))
        mismatch = masked_mean(distances, jnp.triu(jnp.outer(mask.any(0), mask.any(0)), 1))
        penalty = state.hyper["penalty_weight"] * mismatch
        return Outcome(self.head(state), penalty, state.extra, {"mismatch": mismatch})


SPEC = Mmd.spec(
    "mmd", MmdConfig, defaults=TRAINS_FEATURES, search={"penalty_weight": "log10(-1, 1)"}
)
