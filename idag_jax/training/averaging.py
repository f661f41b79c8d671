"""Running means of the weights, and the model that is made from such a mean."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from idag_jax.core.contract import FROZEN, Algorithm, Batch, State
from idag_jax.training import hosts, swad
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.programs import remembered
from idag_jax.training.refit import Pass, refitted
from idag_jax.training.sharding import Layout

_STATISTICS_BATCHES = 200


class MovingAverage(NamedTuple):
    """Holds the parameters' mean over every step from `first_step` on (Arpit and others, 2022)."""

    mean: swad.Mean
    first_step: Scalar


def init_moving_average(params: Any, first_step: int) -> MovingAverage:
    empty = swad.Mean(jax.tree.map(jnp.zeros_like, params), jnp.zeros((), jnp.int32))
    return MovingAverage(empty, jnp.int32(first_step))


RunningMeans = MovingAverage | swad.Averages


class AveragingState(State):
    """The loop's state while it averages the weights. An algorithm only sees the plain `State`."""

    valley: Any
    """The `RunningMeans` of either kind. Checkpoints store them under this name."""


def means_of(state: State) -> Any:
    """Returns the `RunningMeans` that a state carries, or None."""
    return state.valley if isinstance(state, AveragingState) else None


def with_means(state: State, means: RunningMeans | None) -> State:
    """Returns the state with these running means, or for None with none."""
    if means is None and not isinstance(state, AveragingState):
        return state
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(State)}
    return State(**fields) if means is None else AveragingState(**fields, valley=means)


def accumulate(averages: RunningMeans | None, state: State) -> RunningMeans | None:
    """Adds the parameters to either kind of running mean. Call it after every step."""
    if averages is None:
        return None
    if isinstance(averages, swad.Averages):
        return swad.accumulate(averages, state.params)
    counts = (state.step >= averages.first_step).astype(jnp.int32)
    return averages._replace(mean=swad.merged(averages.mean, swad.Mean(state.params, counts)))


def _statistics(state: State) -> dict[str, Any]:
    return {
        name: values for name, values in dict(state.model_state or {}).items() if name != FROZEN
    }


def with_fresh_statistics(
    algorithm: Algorithm, state: State, batches: Iterable[Batch], layout: Layout
) -> State:
    """Recomputes the batch statistics for averaged parameters, as a mean over the batches.

    A step moves a running mean some fixed share of the way to its batch's value. Two steps on one
    batch reveal that share, so nothing need be known about the layers.
    """
    if not jax.tree.leaves(_statistics(state)):
        return state
    step = algorithm.step
    advance = jax.jit(  # Only the forward pass is needed for this, and so compiled.
        lambda state, batch: _statistics(step(state, unpack_pixels(batch))[0]),
        out_shardings=layout.replicated,
    )
    advance = remembered(algorithm, ("statistics", layout.replicated), advance)
    old, stream = jax.device_get(_statistics(state)), map(layout.shard, batches)
    once = advance(state, first := next(stream))
    if jax.tree.all(jax.tree.map(np.array_equal, jax.device_get(once), old)):
        return state  # They are frozen.
    twice = advance(state.replace(model_state=state.model_state | once), first)

    def settled(old: Any, once: Any, twice: Any, *others: Any) -> Any:
        move, next_move = np.subtract(once, old, dtype=float), np.subtract(twice, once, dtype=float)
        share = 1 - np.vdot(move, next_move) / np.vdot(move, move) if move.any() else 0
        if share < 1e-4:
            return old
        return (old + (np.mean([once, *others], 0, float) - old) / share).astype(old.dtype)

    others = [jax.device_get(advance(state, batch)) for batch in stream]
    fresh = jax.tree.map(settled, old, *jax.device_get((once, twice)), *others)
    return state.replace(model_state=state.model_state | layout.replicate(fresh))


def _lazily(batches: Pass) -> Iterator[Batch]:
    yield from itertools.islice(batches(), _STATISTICS_BATCHES)


@dataclass(frozen=True)
class Averager:
    """Makes a model of averaged weights, and refits what depends on them, such as batch norm."""

    algorithm: Algorithm
    layout: Layout
    batches: Pass
    """Training batches, for the batch statistics. They are read only if there are any to fit."""
    full_pass: Pass | None

    def model(self, state: State, params: Any) -> State:
        algorithm, layout = self.algorithm, self.layout
        average = layout.replicate(with_means(state, None).replace(params=params))
        average = with_fresh_statistics(algorithm, average, _lazily(self.batches), layout)
        if self.full_pass and not algorithm.refit_every:
            average = refitted(algorithm, average, self.full_pass, layout)
        return average

    def moving(self, state: State) -> tuple[State, range | None]:
        """Returns the moving average's model and its steps. Until it starts, that is the state."""
        mean, step = hosts.local(means_of(state).mean), int(state.step)
        if not mean.steps:
            return with_means(state, None), None
        return self.model(state, mean.params), range(step - int(mean.steps) + 1, step + 1)
