"""The default optimiser, and the link between `State.hyper` and `optax.inject_hyperparams`."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array, Scalar

from idag_jax.core.contract import Hyper


def _is_weight(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
    """Tests whether a leaf is a kernel, as opposed to a bias, a norm's scale or the graph."""
    names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    in_network = names[0] == "network" and leaf.ndim > 1 and "bias" not in names[-2:]
    return in_network or names[-1] == "kernel" or not path


def coupled_adam(
    learning_rate: float = 1e-3, weight_decay: float = 0.0, schedule: optax.Schedule | None = None
) -> optax.GradientTransformation:
    """Builds Adam with PyTorch's weight decay, which is added to the weights' gradients.

    `schedule` multiplies the learning rate.
    """

    def build(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(
                weight_decay, lambda params: jax.tree.map_with_path(_is_weight, params)
            ),
            optax.adam(learning_rate),
            optax.scale_by_schedule(schedule or optax.constant_schedule(1.0)),
        )

    return optax.inject_hyperparams(build)(learning_rate, weight_decay)


def followed_by(
    first: optax.GradientTransformation, stateless: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.chain`, but the state is the first's alone, which is what checkpoints hold."""
    chained = optax.chain(first, stateless)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, (state, _) = chained.update(updates, (state, optax.EmptyState()), params, **extra)
        return updates, state

    return optax.GradientTransformationExtraArgs(first.init, update)


def _map_injected(change: Callable[[str, Scalar], Scalar], opt_state: Any) -> Any:
    """Applies `change(name, value)` to each injected number that no schedule sets, at any depth.

    The second number of one name is called `NAME_2`, and so on.
    """
    seen: collections.Counter[str] = collections.Counter()

    def injects(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    def visit(node: Any) -> Any:
        if not injects(node):
            return node
        numbers = dict(node.hyperparams)
        for name in numbers.keys() - getattr(node, "hyperparams_states", {}).keys():
            seen[name] += 1
            numbers[name] = change(name + f"_{seen[name]}" * (seen[name] > 1), numbers[name])
        inner = jax.tree.map(visit, node.inner_state, is_leaf=injects)
        return node._replace(hyperparams=numbers, inner_state=inner)

    return jax.tree.map(visit, opt_state, is_leaf=injects)


def injected(opt_state: Any) -> Hyper:
    """Returns the numbers that were given to `optax.inject_hyperparams`, by name."""
    numbers: Hyper = {}
    _map_injected(numbers.setdefault, opt_state)
    return numbers


def with_hyper(opt_state: Any, hyper: Hyper) -> Any:
    """Gives the injected numbers the values that they have in `hyper`."""
    return _map_injected(hyper.get, opt_state)


def without_moments(opt_state: Any, when: Array) -> Any:
    """Starts Adam anew. Schedules go on, and other optimisers are left as they are."""

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def cleared(node: Any) -> Any:
        return optax.tree.where(when, optax.tree.zeros_like(node), node) if is_adam(node) else node

    return jax.tree.map(cleared, opt_state, is_leaf=is_adam)
