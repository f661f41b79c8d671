"""The pass over the training split that some algorithms need."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from idag_jax.training.contract import Algorithm, Batch, State
from idag_jax.training.sharding import Layout


def refitted(
    algorithm: Algorithm, state: State, full_pass: Callable[[], Iterable[Batch]], layout: Layout
) -> State:
    """`refit` on the sum of `summarize` over the batches, which is taken in float64."""
    assert algorithm.summarize
    summarize, sums = jax.jit(algorithm.summarize), None
    for batch in full_pass():
        part = jax.tree.map(
            lambda x: np.asarray(x, np.float64), summarize(state, layout.shard(batch))
        )
        sums = part if sums is None else jax.tree.map(np.add, sums, part)
    if sums is None:
        raise ValueError("The pass over the training data had no batch.")
    return jax.device_put(algorithm.refit(state, sums), layout.replicated)
