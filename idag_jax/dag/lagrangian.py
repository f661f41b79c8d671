"""The augmented Lagrangian that drives h to zero (iDAG appendix E.1)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Scalar, ScalarLike


class Lagrangian(NamedTuple):
    """The paper's λ and c, and h at the last outer update."""

    multiplier: Scalar
    penalty: Scalar
    last_violation: Scalar


class Schedule(NamedTuple):
    """The paper's η and α, and the cap on c."""

    growth: Scalar | float = 10.0
    required_progress: Scalar | float = 0.25
    max_penalty: Scalar | float = 1e6


def init_lagrangian(penalty: ScalarLike = 1.0, dtype: DTypeLike = jnp.float32) -> Lagrangian:
    """λ = 0 and c = `penalty`. The first update has nothing to compare with and keeps c."""
    return Lagrangian(
        multiplier=jnp.zeros((), dtype),
        penalty=jnp.array(penalty, dtype),
        last_violation=jnp.array(jnp.finfo(dtype).max, dtype),
    )


def constraint_loss(state: Lagrangian, violation: Scalar) -> Scalar:
    """``λh + c/2 h²`` (Eq. 70)."""
    return (state.multiplier + state.penalty / 2 * violation) * violation


def update_lagrangian(state: Lagrangian, violation: Scalar, schedule: Schedule) -> Lagrangian:
    """Takes one dual step (Eq. 72-73).

    The multiplier moves by the old penalty, which grows only when the violation fell too little.
    """
    stalled = violation > schedule.required_progress * state.last_violation
    grown = jnp.minimum(state.penalty * schedule.growth, schedule.max_penalty)
    return Lagrangian(
        multiplier=state.multiplier + state.penalty * violation,
        penalty=jnp.where(stalled, grown, state.penalty),
        last_violation=jnp.asarray(violation, state.last_violation.dtype),
    )
