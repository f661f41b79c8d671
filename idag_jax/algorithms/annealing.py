"""The penalty schedule that IRM and V-REx share."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import State
from idag_jax.core.step import Outcome


@dataclass(frozen=True, kw_only=True)
class Annealed(ErmConfig):
    """Holds the schedule of a penalty whose weight starts at 1 and then jumps, as in DomainBed."""

    anneal_steps: float = 500.0
    """The step of the jump, where Adam restarts. A float, so that batched trials may differ."""


SEARCH = {"penalty_weight": "log10(-1, 5)", "anneal_steps": "log10(0, 4)"}


def annealed_outcome(state: State, penalty: Scalar) -> Outcome:
    jump = jnp.ceil(state.hyper["anneal_steps"])
    weight = jnp.where(state.step >= jump, state.hyper["penalty_weight"], 1)
    metrics = {"invariance": penalty}
    return Outcome(
        state.params["classifier"], weight * penalty, state.extra, metrics, state.step == jump
    )
