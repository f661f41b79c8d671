"""The pass over the training split that some algorithms need."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from idag_jax.core.contract import Algorithm, Batch, Refitting, State
from idag_jax.training import hosts
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.sharding import Layout

Pass = Callable[[], Iterable[Batch]]


def _added(sums: Any, part: Any) -> Any:
    if sums is None or part is None:
        return part if sums is None else sums
    return jax.tree.map(np.add, sums, part)


def _summed(refitting: Refitting, state: State, full_pass: Pass, layout: Layout) -> Any:
    """Sums `summarize` over all processes' batches, in float64."""
    summarize, sums = jax.jit(refitting.summarize), None
    for batch in full_pass():
        part = summarize(state, unpack_pixels(layout.shard(batch)))
        sums = _added(sums, jax.tree.map(lambda x: np.asarray(x, np.float64), part))
    sums = functools.reduce(_added, hosts.all_gather(sums))
    if sums is None:
        raise ValueError("The pass over the training data had no batch.")
    return sums


def is_due(algorithm: Algorithm, state: State) -> bool:
    """Tests whether a refit that is on schedule is needed, by any of a stack of states."""
    if not (refitting := algorithm.refitting):
        return False
    return not refitting.is_due or bool(np.any(refitting.is_due(hosts.local(state))))


def refit(algorithm: Algorithm, state: State, full_pass: Pass) -> State:
    """Makes any passes over the training data that a method needs now, for a loop of your own.

    Call it before the first step and then after every `algorithm.refit_every` steps, outside `jit`
    and with one copy of the state. For `idag` this is the search for the label's children, and it
    returns at once when none is due. Under `jax.distributed` every process calls it, with its own
    part of the data.

    Args:
        algorithm: Any algorithm. One that needs no pass leaves the state as it is.
        state: The present state.
        full_pass: A function that gives every training example once, in [batch, domain, ...]
            batches, such as `lambda: idag_data.full_pass(split.train)`.

    Returns:
        The state to go on with, on the devices that the given one was on.

    Example:
        >>> x, y, _ = idag_bench.synthetic.flipping_effects([1.0, 3.0], 1000, rng, classes=2)
        >>> algorithm = idag_jax.idag(idag_jax.backbones.MLP((8,)), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), {"x": x, "y": y})
        >>> state = idag_jax.refit(algorithm, state, lambda: [{"x": x, "y": y}])
        >>> state.extra["orientation"].children.count
        1
    """
    if not is_due(algorithm, state):
        return state
    local = jax.device_get(hosts.local(state))
    with jax.set_mesh(None):  # The passes run on one device, whatever mesh the steps use.
        new = jax.device_get(refitted(algorithm, local, full_pass, Layout(jax.local_devices()[:1])))

    def placed(leaf: Any, old: Any) -> Any:
        is_spread = isinstance(old, jax.Array) and old.committed
        return (
            jax.make_array_from_callback(leaf.shape, old.sharding, np.asarray(leaf).__getitem__)
            if is_spread
            else leaf
        )

    return jax.tree.map(placed, new, state)


def refitted(algorithm: Algorithm, state: State, full_pass: Pass, layout: Layout) -> State:
    """Makes the passes that are due, and calls `refit` on each one's sum."""
    local = layout.local()
    while (refitting := algorithm.refitting) and is_due(algorithm, state):
        state = local.replicate(state)
        state = layout.replicate(
            refitting.refit(state, _summed(refitting, state, full_pass, local))
        )
        if not refitting.is_due:
            break
    return state
