"""Invariant risk minimisation (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019), as IRMv1."""

from dataclasses import dataclass
from typing import Unpack

import jax
from jaxtyping import Array, Scalar

from idag_jax.algorithms.baselines._annealing import SEARCH, Annealed, annealed_outcome
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class IrmConfig(Annealed):
    """Holds the settings of `irm`. It also has the fields of `ErmConfig`.

    Attributes:
        penalty_weight: λ, the weight of the invariance penalty.
        anneal_steps: The step at which the weight jumps from 1 to λ and Adam restarts.
    """

    penalty_weight: float = 100.0


def invariance(task: Task, outputs: Array, batch: Batch) -> Scalar:
    """Computes the mean over domains of ``(∂Rᵉ(w·Φ)/∂w)²`` at w = 1.

    One factor comes from each half of the batch, which makes the product unbiased.
    """
    if len(outputs) < 2:
        raise ValueError("IRM splits each domain's batch in two, so it needs at least 2 rows.")
    _, slopes = jax.jvp(lambda scaled: task.loss(scaled, batch["y"]), (outputs,), (outputs,))
    even, odd = (masked_mean(slopes[at::2], batch["mask"][at::2], axis=0) for at in (0, 1))
    return masked_mean(even * odd, batch["mask"].any(0))


class _Irm(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return annealed_outcome(state, invariance(self.task, self.head(state)(features), batch))


def irm(
    backbone: Backbone, *, task: Task, config: IrmConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds IRMv1, which seeks features on which one classifier is best in every domain.

    It adds `λ · meanₑ (∂Rᵉ(w · outputs)/∂w)²` at w = 1 to ERM's loss, where Rᵉ is the mean loss
    in domain e. A batch needs at least 2 rows.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: An `IrmConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.IrmConfig(anneal_steps=100)
        >>> algorithm = idag_jax.irm(backbone, task=task, config=config)
        >>> "invariance" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """
    return _Irm.build(backbone, task=task, config=config or IrmConfig(), **shared)


SPEC = AlgorithmSpec(
    name="irm", factory=irm, config=IrmConfig, search=SEARCH, least_batch_size=2, batchable=True
)
