"""Risk distribution matching (Nguyen, Do, Duong and Nguyen, 2024)."""

from dataclasses import dataclass

import jax.numpy as jnp

from idag_jax.algorithms.baselines._annealing import Annealed, phase
from idag_jax.algorithms.baselines._distances import GAMMAS, squared_mmds, variance
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class RdmConfig(Annealed):
    penalty_weight: float = 5.0
    """λ, the weight of the MMD between the worst domain's losses and all of them."""
    variance_weight: float = 0.004
    """The weight of the losses' variance."""
    late_rate: float = 0.3
    """The factor on the learning rate from `anneal_steps` on. Until then the method is ERM."""


class Rdm(Method):
    """Aligns the examples' losses in the worst domain with those in all domains, by their MMD."""

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, mask, (is_on, restart) = self.head(state), batch["mask"], phase(state)
        losses = self.task.loss(head(features), batch["y"])
        worst = mask & (jnp.arange(mask.shape[1]) == masked_mean(losses, mask, axis=0).argmax())
        groups = jnp.stack([worst, mask], -1).reshape(-1, 2)
        terms = {
            "mismatch": squared_mmds(losses.reshape(-1, 1), groups, (1e-4, *GAMMAS))[0, 1],
            "variance": variance(losses, worst) + variance(losses, mask),
        }
        penalty = state.hyper["penalty_weight"] * terms["mismatch"]
        penalty += state.hyper["variance_weight"] * terms["variance"]
        rate = jnp.where(is_on, state.hyper["late_rate"], 1)
        return Outcome(head, is_on * penalty, state.extra, terms, restart, rate=rate)


SPEC = Rdm.spec(
    "rdm",
    RdmConfig,
    search={
        "penalty_weight": "uniform(0.1, 10)",
        "anneal_steps": "uniform(800, 2700)",
        "variance_weight": "uniform(0.001, 0.007)",
        "late_rate": "uniform(0.16, 0.4)",
    },
    least_batch_size=2,
)
