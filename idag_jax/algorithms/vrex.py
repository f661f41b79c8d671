"""Variance risk extrapolation, V-REx (Krueger and others, 2021)."""

from dataclasses import dataclass
from typing import Unpack

import flax.linen as nn
import jax.numpy as jnp

from idag_jax.algorithms.annealing import Annealed, annealed_outcome
from idag_jax.algorithms.erm import LinearHead
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.model import Featurizer
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome, Shared, assemble
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class VrexConfig(Annealed):
    """V-REx's settings."""

    penalty_weight: float = 10.0


class _Vrex(LinearHead):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        losses = self.task.loss(self.head(state)(features), batch["y"])
        risks, present = masked_mean(losses, batch["mask"], axis=0), batch["mask"].any(0)
        variance = masked_mean(jnp.square(risks - masked_mean(risks, present)), present)
        return annealed_outcome(state, variance)


def vrex(
    backbone: nn.Module, *, task: Task, config: VrexConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Penalises the variance of the domains' risks. The arguments are those of `idag_jax.idag`."""
    config = config or VrexConfig()
    network = Featurizer(backbone, config.bottleneck)
    return assemble(network, _Vrex(task), task=task, config=config, **shared)
