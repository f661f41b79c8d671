"""Fishr, which matches the domains' gradient variances (Rame, Dancette and Cord, 2022)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from idag_jax.algorithms.baselines._annealing import Annealed, annealed_outcome
from idag_jax.core.config import check_shares
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class FishrConfig(Annealed):
    penalty_weight: float = 1000.0
    """λ, the weight of the mismatch between the domains' gradient variances."""
    momentum: float = 0.95
    """γ, the share of a domain's moving variance that each step keeps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "momentum", below_one=True)


class Fishr(Method):
    """Penalises the spread over domains of the variance of the head's per-example gradients."""

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        shape = features.shape[1], features.shape[2] + 1, self.task.num_outputs
        return super().init(key, features)[0], {"variances": jnp.zeros(shape, features.dtype)}

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        mask, momentum = batch["mask"], state.hyper["momentum"]
        slopes = jax.vmap(jax.vmap(jax.grad(self.task.loss)))(
            self.head(state)(features), batch["y"]
        )
        # An example's gradient is the outer product of [features, 1] and its slopes. Its moments
        # are then matrix products, and no [batch, features, outputs] array is formed.
        inputs = jnp.pad(features, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        shares = (mask.astype(features.dtype) / jnp.maximum(mask.sum(0), 1))[..., None]
        first, second = (
            jnp.einsum("bdf,bdo->dfo", inputs**power, shares * slopes**power, precision="highest")
            for power in (1, 2)
        )
        present = mask.any(0)[:, None, None]
        rate = present * (1 - momentum)
        variances = (1 - rate) * state.extra["variances"] + rate * (second - first**2)
        # Dividing by 1 − γ keeps the gradient's size the same for every γ.
        gaps = (variances - masked_mean(variances, present, axis=0)) / (1 - momentum)
        mismatch = masked_mean(jnp.square(gaps).mean((1, 2)), mask.any(0))
        outcome = annealed_outcome(state, mismatch, "mismatch", first_weight=0)
        return outcome._replace(extra={"variances": variances})


SPEC = Fishr.spec(
    "fishr",
    FishrConfig,
    search={
        "penalty_weight": "log10(1, 4)",
        "anneal_steps": "uniform(0, 5000)",
        "momentum": "uniform(0.9, 0.99)",
    },
    least_batch_size=2,
)
