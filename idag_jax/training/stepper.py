"""Compiles the loop's steps: several to a dispatch, and several trials to a program."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from idag_jax.core.contract import Algorithm, Batch, Metrics, State
from idag_jax.training.averaging import accumulate, means_of, with_means
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.programs import remembered
from idag_jax.training.sharding import Layout

_LARGEST_SMALL_BATCH = 2**21  # In bytes. For larger batches, a dispatch's cost is negligible.


class Taken(NamedTuple):
    """Holds the metrics of one dispatch, in the first `steps` rows of [steps, ...] arrays."""

    metrics: Metrics
    steps: int


class _Programs(NamedTuple):
    one: Any
    several: Any
    outer: Any


def _programs(algorithm: Algorithm, stacked: bool, layout: Layout, places: Any) -> _Programs:
    algorithm_step, algorithm_outer = algorithm.step, algorithm.outer
    most_steps = algorithm.hints.steps_per_dispatch

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        if layout.shard_state:  # Or XLA might split the layers, in place of the batch.
            whole = jax.lax.with_sharding_constraint(state.params, layout.replicated)
            state = state.replace(params=whole)
        after, metrics = algorithm_step(with_means(state, None), unpack_pixels(batch))
        return with_means(after, accumulate(means_of(state), after)), metrics

    def outer(state: State) -> State:
        return with_means(algorithm_outer(with_means(state, None)), means_of(state))

    traced_once = jax.jit(jax.vmap(step, (0, None)) if stacked else step)

    def one(state: State, batch: Batch) -> tuple[State, Metrics]:
        state, metrics = traced_once(state, batch)
        return state, jax.tree.map(lambda value: value[None], metrics)

    def several(state: State, batches: Batch, count: Any) -> tuple[State, Metrics]:
        """Takes `count` steps. It is traced, so rounding does not depend on where a run stopped."""

        def batch_at(index: Any) -> Batch:
            return jax.tree.map(lambda stack: stack[index], batches)

        def body(index: Any, carried: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = traced_once(carried[0], batch_at(index))
            return state, jax.tree.map(
                lambda all_, new: all_.at[index].set(new), carried[1], metrics
            )

        blank = jax.tree.map(
            lambda like: jnp.zeros((most_steps, *like.shape), like.dtype),
            traced_once.eval_shape(state, batch_at(0))[1],
        )
        return jax.lax.fori_loop(0, count, body, (state, blank))

    compiled = functools.partial(
        jax.jit, donate_argnums=0, out_shardings=(places, layout.replicated)
    )
    each_outer = jax.vmap(outer) if stacked else outer
    return _Programs(compiled(one), compiled(several), compiled(each_outer, out_shardings=places))


def one_step(algorithm: Algorithm, layout: Layout, state: State) -> Any:
    """Returns the jitted step that `Stepper` takes, for a state that may be only shapes."""
    return _programs(algorithm, False, layout, layout.state_sharding(state)).one


def shapes(batch: Batch) -> Any:
    return jax.tree.map(np.shape, batch)


def _types(state: Any) -> Any:
    return [(path, leaf.shape, leaf.dtype) for path, leaf in jax.tree.leaves_with_path(state)]


class Stepper:
    """Advances one state, or under `vmap` a stack of them that share their batches."""

    def __init__(self, algorithm: Algorithm, layout: Layout, state: State, batch: Batch) -> None:
        self._layout = layout
        stacked, places = bool(state.step.ndim), layout.state_sharding(state)
        kind = stacked, jax.tree.structure(places), *jax.tree.leaves(places)
        programs = _programs(algorithm, stacked, layout, places)
        self._programs = remembered(algorithm, kind, programs)
        self.outer: Callable[[State], State] = self._programs.outer
        most = algorithm.hints.steps_per_dispatch
        self.most_steps = most if most > 1 and self._worth_a_loop(state, batch) else 1

    def _worth_a_loop(self, state: State, batch: Batch) -> bool:
        leaves = jax.tree.leaves(batch)
        if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
            return False
        if sum(leaf.nbytes for leaf in leaves) > _LARGEST_SMALL_BATCH:
            return False
        # A user's step may change its state's types, which a loop's may not.
        after, _ = self._programs.one.eval_shape(state, self._layout.shard(batch))
        return _types(after) == _types(state)

    def sent_ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Starts each batch's copy to the devices when it is drawn, unless several go together."""
        return map(self._layout.shard, batches) if self.most_steps == 1 else batches

    def __call__(self, state: State, batches: Sequence[Batch]) -> tuple[State, Taken]:
        """Takes a step on each of at most `most_steps` batches of one shape. Consumes `state`."""
        if self.most_steps == 1:
            state, metrics = self._programs.one(state, self._layout.shard(batches[0]))
        else:
            padded = [*batches, *[batches[0]] * (self.most_steps - len(batches))]
            block = self._layout.shard(
                jax.tree.map(lambda *leaves: np.stack(leaves), *padded), axis=1
            )
            state, metrics = self._programs.several(state, block, len(batches))
        return state, Taken(metrics, len(batches))


@jax.jit
def copied(state: State) -> State:
    """Copies every leaf into a buffer of its own, as donating the state requires."""
    return jax.tree.map(jnp.copy, state)


@jax.jit
def _stack(states: Sequence[State]) -> State:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)


@jax.jit
def _pick(stack: State, index: int) -> State:
    return jax.tree.map(lambda leaf: leaf[index], stack)


def stack(states: Sequence[State]) -> State:
    """Stacks several states along a new axis. A single state is returned as it is."""
    return states[0] if len(states) == 1 else _stack(states)


def pick(states: State, index: int) -> State:
    return _pick(states, index) if states.step.ndim else states
