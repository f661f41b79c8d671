"""Variance risk extrapolation, V-REx (Krueger and others, 2021)."""

from dataclasses import dataclass
from typing import Unpack

import jax.numpy as jnp

from idag_jax.algorithms.annealing import SEARCH, Annealed, annealed_outcome
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class VrexConfig(Annealed):
    """V-REx's settings."""

    penalty_weight: float = 10.0


class _Vrex(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        losses = self.task.loss(self.head(state)(features), batch["y"])
        risks, present = masked_mean(losses, batch["mask"], axis=0), batch["mask"].any(0)
        variance = masked_mean(jnp.square(risks - masked_mean(risks, present)), present)
        return annealed_outcome(state, variance)


def vrex(
    backbone: Backbone, *, task: Task, config: VrexConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Penalises the variance of the domains' risks. The arguments are those of `idag_jax.idag`."""
    return _Vrex.build(backbone, task=task, config=config or VrexConfig(), **shared)


SPEC = AlgorithmSpec(name="vrex", factory=vrex, config=VrexConfig, search=SEARCH, batchable=True)
