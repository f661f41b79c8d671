"""Fitting the head before fine-tuning (LP-FT: Kumar and others, 2022), for any algorithm."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from idag_jax.core.contract import Algorithm, Batch, Metrics, State
from idag_jax.training.programs import remembered


def with_head_first(algorithm: Algorithm, steps: int) -> Algorithm:
    """Holds the backbone's weights for the first `steps` steps. A bottleneck trains throughout.

    The weights are put back after the algorithm's step, so neither weight decay nor a method's own
    updates move them. The optimiser still sees their gradients: had Adam seen zeros, its first
    steps on the backbone would be several times too long.
    """
    if steps < 0:
        raise ValueError(f"head_first must not be negative, but is {steps}.")
    if not steps:
        return algorithm

    inner_step = algorithm.step

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        if not (isinstance(state.params, Mapping) and "network" in state.params):
            raise ValueError('head_first needs the backbone in state.params["network"].')

        def held(path: jax.tree_util.KeyPath, old: jax.Array, new: jax.Array) -> jax.Array:
            follows = jax.tree_util.keystr(path, simple=True).startswith("bottleneck_")
            return new if follows else jnp.where(state.step < steps, old, new)

        after, metrics = inner_step(state, batch)
        network = jax.tree.map_with_path(held, state.params["network"], after.params["network"])
        return after.replace(params={**after.params, "network": network}), metrics

    return remembered(algorithm, ("head_first", steps), dataclasses.replace(algorithm, step=step))
