"""Variance risk extrapolation, V-REx (Krueger and others, 2021)."""

from dataclasses import dataclass
from typing import Unpack

import jax.numpy as jnp

from idag_jax.algorithms.baselines._annealing import SEARCH, Annealed, annealed_outcome
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class VrexConfig(Annealed):
    """Holds the settings of `vrex`. It also has the fields of `ErmConfig`.

    Attributes:
        penalty_weight: λ, the weight of the variance.
        anneal_steps: The step at which the weight jumps from 1 to λ and Adam restarts.
    """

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
    """Builds V-REx, which penalises the variance of the domains' losses.

    It adds `λ · Varₑ(Rᵉ)` to ERM's loss, where Rᵉ is the mean loss in domain e.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `VrexConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.VrexConfig(anneal_steps=100)
        >>> algorithm = idag_jax.vrex(backbone, task=task, config=config)
        >>> "invariance" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """
    return _Vrex.build(backbone, task=task, config=config or VrexConfig(), **shared)


SPEC = AlgorithmSpec(name="vrex", factory=vrex, config=VrexConfig, search=SEARCH, batchable=True)
