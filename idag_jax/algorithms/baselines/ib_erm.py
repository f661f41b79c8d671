"""ERM with an information bottleneck (Ahuja and others, 2021)."""

from dataclasses import dataclass

from jaxtyping import Array, Scalar

from idag_jax.algorithms.baselines._annealing import SEARCH, Annealed, annealed_outcome
from idag_jax.algorithms.baselines._distances import variance
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class IbErmConfig(Annealed):
    penalty_weight: float = 100.0
    """λ, the weight of the features' variance."""


def spread(features: Features, mask: Array) -> Scalar:
    """Computes the features' variance within a domain, which stands in for their entropy."""
    return masked_mean(variance(features, mask[..., None], axis=0).mean(-1), mask.any(0))


class IbErm(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return annealed_outcome(state, spread(features, batch["mask"]), "spread", first_weight=0)


SPEC = IbErm.spec(
    "ib-erm", IbErmConfig, defaults=TRAINS_FEATURES, search=SEARCH, least_batch_size=2
)
