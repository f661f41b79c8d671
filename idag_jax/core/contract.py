"""The Algorithm contract: a frozen dataclass of pure functions over one pytree of state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.struct
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.core.tasks import Task

Batch = Mapping[str, Any]
"""`x` and, where they apply, `y`, `mask`, `views` and `view_mask`, each [batch, domain, ...]."""

Hyper = dict[str, Scalar]
Metrics = dict[str, Scalar]

Forward = Callable[[Array], Array]
"""The model in training mode, from [batch, domain, ...] to [batch, domain, outputs]."""

ExtraLoss = Callable[[Forward, Batch, PRNGKeyArray, Hyper], tuple[Scalar, Metrics]]
"""A term added to any algorithm's loss. Its `hyper` attribute, if any, joins `State.hyper`."""


class State(flax.struct.PyTreeNode):
    """All that changes in training, as arrays: a checkpoint of it is the whole truth."""

    params: Any
    model_state: Any
    """Flax collections other than parameters, such as batch statistics."""
    opt_state: Any
    hyper: Hyper
    """The numbers that a sweep varies. Replacing one does not retrace the step."""
    step: Array
    key: Array
    """Raw key data. It never changes: each step folds its own number in."""
    extra: Any
    """The algorithm's own, such as prototypes and the Lagrangian."""
    valley: Any = None
    """SWAD's running means. The loop keeps them, and `step` never sees them."""


def _unchanged(state: State, *_: Any) -> State:
    return state


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Pure functions that may be wrapped in `jit`, `vmap`, `pmap` or `shard_map`."""

    task: Task
    init: Callable[[PRNGKeyArray, Batch], State]
    step: Callable[[State, Batch], tuple[State, Metrics]]
    """One optimiser step. The metrics are scalars, and include `loss`."""
    predict: Callable[[State, Array], Array]
    """From [rows, ...] to [rows, outputs]. Each row depends on that row alone."""
    outer: Callable[[State], State] = _unchanged
    """To be called after every `outer_every` steps."""
    outer_every: int = 100
    warmup_steps: int = 0
    """Up to this step the method is not yet at work, so validation selects no checkpoint."""
    for_validation: Callable[[State], State] = _unchanged
    """The state to score when choosing a checkpoint, if `predict`'s own would mislead."""
    summarize: Callable[[State, Batch], Any] | None = None
    """For a method that needs a pass over the training split: sums that add up across batches."""
    refit: Callable[[State, Any], State] = _unchanged
    """Takes the total of `summarize`."""
    refit_every: int | None = None
    """`refit` is due before the first step, and then before every so many.

    If None, it is due instead whenever the state is about to be used, and leaves training alone.
    """
    steps_per_dispatch: int = 1
    """How many small steps `fit` may run in one compiled loop, which saves time on each.

    The factories take it from the backbone's attribute of this name. Leave it at 1 for a
    convolution, whose gradient is some 50 times slower inside a loop on a CPU.
    """
    _compiled: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The loop's programs for this algorithm, kept so that a second `fit` compiles nothing."""
