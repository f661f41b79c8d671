"""The penalty schedule that IRM, V-REx and several other baselines share."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import State
from idag_jax.core.step import Outcome


@dataclass(frozen=True, kw_only=True)
class Annealed(ErmConfig):
    """Holds the schedule of a penalty whose weight starts low and then jumps, as in DomainBed."""

    anneal_steps: float = 500.0
    """The step of the jump, where Adam restarts. A float, so that batched trials may differ."""


SEARCH = {"penalty_weight": "log10(-1, 5)", "anneal_steps": "log10(0, 4)"}


def phase(state: State, name: str = "anneal_steps") -> tuple[Array, Array]:
    """Returns whether the weight has jumped yet, and whether this is the step of the jump."""
    jump = jnp.ceil(state.hyper[name])
    return state.step >= jump, state.step == jump


def annealed_outcome(
    state: State, penalty: Scalar, name: str = "invariance", first_weight: float = 1
) -> Outcome:
    """Builds the outcome of a penalty whose weight jumps from `first_weight` to λ."""
    is_on, restart = phase(state)
    weight = jnp.where(is_on, state.hyper["penalty_weight"], first_weight)
    head = state.params["classifier"]
    return Outcome(head, weight * penalty, state.extra, {name: penalty}, restart)
