"""Invariant risk minimisation (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019), as IRMv1."""

from dataclasses import dataclass
from typing import Unpack

import jax

from idag_jax.algorithms.annealing import SEARCH, Annealed, annealed_outcome
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class IrmConfig(Annealed):
    """IRM's settings."""

    penalty_weight: float = 100.0


class _Irm(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """The mean over domains of ``(∂Rᵉ(w·Φ)/∂w)²`` at w = 1.

        One factor comes from each half of the batch, which makes the product unbiased.
        """
        if len(features) < 2:
            raise ValueError("IRM splits each domain's batch in two, so it needs at least 2 rows.")
        outputs = self.head(state)(features)
        _, slopes = jax.jvp(
            lambda scaled: self.task.loss(scaled, batch["y"]), (outputs,), (outputs,)
        )
        even, odd = (masked_mean(slopes[at::2], batch["mask"][at::2], axis=0) for at in (0, 1))
        return annealed_outcome(state, masked_mean(even * odd, batch["mask"].any(0)))


def irm(
    backbone: Backbone, *, task: Task, config: IrmConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Asks one classifier to suit every domain. The arguments are those of `idag_jax.idag`."""
    return _Irm.build(backbone, task=task, config=config or IrmConfig(), **shared)


SPEC = AlgorithmSpec(
    name="irm", factory=irm, config=IrmConfig, search=SEARCH, least_batch_size=2, batchable=True
)
