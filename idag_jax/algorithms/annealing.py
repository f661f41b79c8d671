"""The penalty schedule that IRM and V-REx share."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import State
from idag_jax.core.step import Outcome


@dataclass(frozen=True, kw_only=True)
class Annealed(ErmConfig):
    """As in DomainBed, the penalty's weight is 1 at first, and Adam restarts when it jumps."""

    anneal_steps: float = 500.0
    """When it jumps. A float, so that the trials of one program may differ in it."""


SEARCH = {"penalty_weight": "log10(-1, 5)", "anneal_steps": "log10(0, 4)"}


def annealed_outcome(state: State, penalty: Scalar) -> Outcome:
    jump = jnp.ceil(state.hyper["anneal_steps"])
    weight = jnp.where(state.step >= jump, state.hyper["penalty_weight"], 1)
    metrics = {"invariance": penalty}
    return Outcome(
        state.params["classifier"], weight * penalty, state.extra, metrics, state.step == jump
    )
