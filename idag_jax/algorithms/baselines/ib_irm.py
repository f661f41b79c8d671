"""IRM with an information bottleneck (Ahuja and others, 2021)."""

from dataclasses import dataclass

from idag_jax.algorithms.baselines._annealing import SEARCH, annealed_outcome, phase
from idag_jax.algorithms.baselines.ib_erm import spread
from idag_jax.algorithms.baselines.irm import IrmConfig, invariance
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class IbIrmConfig(IrmConfig):
    spread_weight: float = 100.0
    """The weight of the features' variance."""
    spread_anneal_steps: float = 500.0
    """The step at which that term starts."""


class IbIrm(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        irm = annealed_outcome(state, invariance(self.task, self.head(state)(features), batch))
        is_on, restart = phase(state, "spread_anneal_steps")
        size = spread(features, batch["mask"])
        return irm._replace(
            penalty=irm.penalty + is_on * state.hyper["spread_weight"] * size,
            metrics=irm.metrics | {"spread": size},
            restart=restart | phase(state)[1],
        )


SPEC = IbIrm.spec(
    "ib-irm",
    IbIrmConfig,
    defaults=TRAINS_FEATURES,
    search=SEARCH | {"spread_weight": "log10(-1, 5)", "spread_anneal_steps": "log10(0, 4)"},
    least_batch_size=2,
)
