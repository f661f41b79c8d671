"""The link between `State.hyper` and an optimiser made with `optax.inject_hyperparams`."""

from typing import Any

import jax
import optax
from jaxtyping import Array

from idag_jax.training.contract import Hyper


def coupled_adam(
    learning_rate: float = 1e-3, weight_decay: float = 0.0, schedule: optax.Schedule | None = None
) -> optax.GradientTransformation:
    """Adam with PyTorch's weight decay, added to the gradient. `schedule` multiplies the rate."""

    def build(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.adam(learning_rate),
            optax.scale_by_schedule(schedule or optax.constant_schedule(1.0)),
        )

    return optax.inject_hyperparams(build)(learning_rate, weight_decay)


def injected(opt_state: Any) -> Hyper:
    """The optimiser's injected numbers, less those that a schedule sets."""
    scheduled = getattr(opt_state, "hyperparams_states", {})
    numbers = getattr(opt_state, "hyperparams", {})
    return {name: value for name, value in numbers.items() if name not in scheduled}


def with_hyper(opt_state: Any, hyper: Hyper) -> Any:
    """Gives the injected numbers the values that they have in `hyper`."""
    values = {name: hyper[name] for name in injected(opt_state)}
    return opt_state._replace(hyperparams=opt_state.hyperparams | values) if values else opt_state


def without_moments(opt_state: Any, when: Array) -> Any:
    """Starts Adam anew. Schedules go on, and other optimisers are left as they are."""

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def cleared(node: Any) -> Any:
        return optax.tree.where(when, optax.tree.zeros_like(node), node) if is_adam(node) else node

    return jax.tree.map(cleared, opt_state, is_leaf=is_adam)
