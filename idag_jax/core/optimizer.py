"""The default optimiser, and the link between `State.hyper` and `optax.inject_hyperparams`."""

import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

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
    learning_rate: float = 1e-3,
    weight_decay: float = 0.0,
    schedule: optax.Schedule | None = None,
    betas: tuple[float, ...] = (0.9, 0.999),
    decay_biases: bool = False,
) -> optax.GradientTransformation:
    """Builds Adam with PyTorch's weight decay, which is added to the weights' gradients.

    `schedule` multiplies the learning rate. With `decay_biases`, all but the graph decays.
    """

    def decays(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
        in_graph = jax.tree_util.keystr(path[:1], simple=True) == "graph"
        return not in_graph if decay_biases else _is_weight(path, leaf)

    def build(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(weight_decay, lambda p: jax.tree.map_with_path(decays, p)),
            optax.adam(learning_rate, *betas),
            optax.scale_by_schedule(schedule or optax.constant_schedule(1.0)),
        )

    return optax.inject_hyperparams(build)(learning_rate, weight_decay)


class ByGroup(NamedTuple):
    """Holds a state of one optimiser for each group of parameters."""

    states: dict[str, Any]


def by_group(given: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Gives each group of parameters its own copy of an optimiser, so that they can step in turn.

    `update` takes `groups`, the names of those to move. The others' moments and counts stay.
    """
    inner = optax.with_extra_args_support(given)

    def init(params: Any) -> ByGroup:
        return ByGroup({name: inner.init({name: group}) for name, group in params.items()})

    def update(
        updates: Any, state: Any, params: Any = None, *, groups: Collection[str] = (), **extra: Any
    ) -> tuple[Any, ByGroup]:
        moves, states = optax.tree.zeros_like(updates), dict(state.states)
        for name in groups:
            gradient = {name: updates[name]}
            of_group = {"grad": gradient, "value_fn": lambda part: extra["value_fn"](params | part)}
            move, states[name] = inner.update(
                gradient, states[name], {name: params[name]}, **(extra | of_group)
            )
            moves |= move
        return moves, ByGroup(states)

    return optax.GradientTransformationExtraArgs(init, update)


def with_schedules_at(opt_state: Any, step: Array) -> Any:
    """Sets every schedule to the training step, however many updates the optimiser has made."""

    def is_schedule(node: Any) -> bool:
        return getattr(node, "_fields", ()) == ("count",)

    def at_step(node: Any) -> Any:
        return node._replace(count=step.astype(node.count.dtype)) if is_schedule(node) else node

    return jax.tree.map(at_step, opt_state, is_leaf=is_schedule)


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
        return hasattr(node, "hyperparams") or isinstance(node, ByGroup)

    def visit(node: Any) -> Any:
        if isinstance(node, ByGroup):  # The copies share their numbers.
            return ByGroup({name: _map_injected(change, s) for name, s in node.states.items()})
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
