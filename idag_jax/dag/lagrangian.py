"""The augmented Lagrangian that drives h to zero (iDAG appendix E.1)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Scalar, ScalarLike


class Lagrangian(NamedTuple):
    """Holds the state of the augmented Lagrangian `λh + c/2 · h²`, which drives h to zero.

    Attributes:
        multiplier: The scalar λ.
        penalty: The scalar c.
        last_violation: The value of h at the last update.

    Example:
        >>> state = idag_jax.dag.init_lagrangian()
        >>> float(state.multiplier), float(state.penalty)
        (0.0, 1.0)
    """

    multiplier: Scalar
    penalty: Scalar
    last_violation: Scalar


class Schedule(NamedTuple):
    """Holds the rule by which the Lagrangian's penalty grows.

    Attributes:
        growth: η, which multiplies the penalty when h has not fallen enough.
        required_progress: α, the share of its last value to which h must fall.
        max_penalty: The ceiling of the penalty.

    Example:
        >>> idag_jax.dag.Schedule(growth=2.0)
        Schedule(growth=2.0, required_progress=0.25, max_penalty=1000000.0)
    """

    growth: Scalar | float = 10.0
    required_progress: Scalar | float = 0.25
    max_penalty: Scalar | float = 1e6


def init_lagrangian(penalty: ScalarLike = 1.0, dtype: DTypeLike = jnp.float32) -> Lagrangian:
    """Builds the Lagrangian's first state, with a multiplier of zero.

    Args:
        penalty: The first value of c. The first update keeps it, having no earlier h to compare.
        dtype: The type of the scalars.

    Returns:
        A `Lagrangian`.

    Example:
        >>> float(idag_jax.dag.init_lagrangian(penalty=4.0).penalty)
        4.0
    """
    return Lagrangian(
        multiplier=jnp.zeros((), dtype),
        penalty=jnp.array(penalty, dtype),
        last_violation=jnp.array(jnp.finfo(dtype).max, dtype),
    )


def constraint_loss(state: Lagrangian, violation: Scalar) -> Scalar:
    """Computes the loss that pushes a graph toward having no cycle, `λh + c/2 · h²` (Eq. 70).

    Args:
        state: The current λ and c.
        violation: The scalar h, from `acyclicity`.

    Returns:
        A scalar to add to the loss.

    Example:
        >>> float(idag_jax.dag.constraint_loss(idag_jax.dag.init_lagrangian(), 2.0))
        2.0
    """
    return (state.multiplier + state.penalty / 2 * violation) * violation


def update_lagrangian(state: Lagrangian, violation: Scalar, schedule: Schedule) -> Lagrangian:
    """Raises the multiplier, and also the penalty if h has not fallen enough (Eq. 72-73).

    Sets `λ ← λ + c·h`. Then, if `h > α · last h`, sets `c ← min(η·c, max_penalty)`.

    Args:
        state: The current λ and c.
        violation: The scalar h, from `acyclicity`.
        schedule: η, α and the ceiling of c.

    Returns:
        The next `Lagrangian`.

    Example:
        >>> state, schedule = idag_jax.dag.init_lagrangian(), idag_jax.dag.Schedule()
        >>> for h in (2.0, 1.0):
        ...     state = idag_jax.dag.update_lagrangian(state, h, schedule)
        >>> float(state.multiplier), float(state.penalty)
        (3.0, 10.0)
    """
    stalled = violation > schedule.required_progress * state.last_violation
    grown = jnp.minimum(state.penalty * schedule.growth, schedule.max_penalty)
    return Lagrangian(
        multiplier=state.multiplier + state.penalty * violation,
        penalty=jnp.where(stalled, grown, state.penalty),
        last_violation=jnp.asarray(violation, state.last_violation.dtype),
    )
