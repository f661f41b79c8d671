"""The Algorithm contract: a frozen dataclass of pure functions over one pytree of state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.struct
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.core.tasks import Task

Batch = Mapping[str, Any]
"""`x` and, where they apply, `y`, `mask`, `views` and `view_mask`, each [batch, domain, ...]."""

Inputs = Any
"""An array, or a pytree of arrays that share their leading axes."""

Hyper = dict[str, Scalar]
Metrics = dict[str, Scalar]

Forward = Callable[[Inputs], Array]
"""The model in training mode, from [batch, domain, ...] to [batch, domain, outputs]."""

ExtraLoss = Callable[[Forward, Batch, PRNGKeyArray, Hyper], tuple[Scalar, Metrics]]
"""A term added to any algorithm's loss. Its `hyper` attribute, if any, joins `State.hyper`."""


class State(flax.struct.PyTreeNode):
    """Holds everything that changes in training, as one pytree of arrays.

    Attributes:
        params: The trained parameters, by group, such as "network" and "classifier".
        model_state: The backbone's other variables, such as batch statistics.
        opt_state: The optimiser's state.
        hyper: The scalars that a sweep varies, by name. Replacing one does not retrace the step.
        step: The number of steps taken.
        key: Raw random key data. It never changes: each step folds its own number in.
        extra: The algorithm's own state, such as prototypes and the Lagrangian.
        valley: SWAD's running means. The loop keeps them, and `Algorithm.step` never sees them.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), batch)
        >>> slower = state.replace(hyper=state.hyper | {"learning_rate": jnp.float32(1e-4)})
        >>> int(slower.step), sorted(slower.params)
        (0, ['classifier', 'network'])
    """

    params: Any
    model_state: Any
    opt_state: Any
    hyper: Hyper
    step: Array
    key: Array
    extra: Any
    valley: Any = None


def _unchanged(state: State, *_: Any) -> State:
    return state


def _no_features(state: State, x: Inputs) -> Array:
    raise ValueError("This algorithm was built without `features`.")


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Holds the pure functions that train a model and predict with it.

    Every factory returns one. Pass it to `fit`, or wrap its functions in `jit`, `vmap`, `pmap` or
    `shard_map` in a loop of your own. A batch holds `x`, [batch, domain, ...], `y`,
    [batch, domain], and optionally a `mask` that is False for padding. `x` may be a pytree of
    such arrays, which the backbone then gets as its argument.

    Attributes:
        task: `Classification(n)` or `Regression()`.
        init: `init(key, batch)` returns the first `State`.
        step: `step(state, batch)` takes one optimiser step. It returns the next state and a
            dictionary of scalars that includes `loss`.
        predict: `predict(state, x)` maps [rows, ...] to [rows, outputs], each row on its own.
        features: `features(state, x)` maps [rows, ...] to what the head sees, [rows, features].
        num_domains: The length of a batch's domain axis, if the factory was told it.
        children: For a method that looks for the label's children, `children(state, x)` maps
            [rows, ...] to their values, [rows, children], followed by any columns of zeros.
        outer: `outer(state)` makes a slower update, such as that of iDAG's Lagrangian.
        outer_every: The number of steps between calls of `outer`.
        warmup_steps: Up to this step the method is not fully on, so no checkpoint is selected.
        for_validation: Maps a state to the one to score when choosing a checkpoint. If that is not
            the state itself, choose by the loss, and among such states alone.
        summarize: For a method that needs a pass over the training split, `summarize(state, batch)`
            returns sums that add up across batches.
        refit: `refit(state, total)` updates the state from the total of `summarize`.
        refit_every: `refit` is due before the first step, and then after this many steps each time.
            If None, it is due instead whenever the state is about to be used, and leaves training
            alone.
        refit_due: If given, `refit_due(state)` says at those steps whether a pass is needed. Make
            one after another for as long as it is True, as `idag_jax.refit` does.
        solve: For a method with no steps to take, `solve(state, batch)` fits it to the whole
            training split, given as one batch with a `mask`. A `domain` in it numbers each
            example's domain, in place of its position. It is due before the first step.
        adapt: For a method that can use a new domain's unlabelled rows, `adapt(state, x)` returns
            a state that predicts for the domain of x, [rows, ...]. `fit` never calls it.
        steps_per_dispatch: How many steps `fit` may run in one compiled loop, which saves time on
            small ones. The factories read the backbone's attribute of this name. Leave it at 1 for
            a convolution, whose gradient is some 50 times slower inside a loop on a CPU.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), batch)
        >>> state, metrics = jax.jit(algorithm.step)(state, batch)
        >>> algorithm.predict(state, batch["x"][:, 0]).shape
        (8, 2)
    """

    task: Task
    init: Callable[[PRNGKeyArray, Batch], State]
    step: Callable[[State, Batch], tuple[State, Metrics]]
    predict: Callable[[State, Inputs], Array]
    features: Callable[[State, Inputs], Array] = _no_features
    num_domains: int | None = None
    children: Callable[[State, Inputs], Array] | None = None
    outer: Callable[[State], State] = _unchanged
    outer_every: int = 100
    warmup_steps: int = 0
    for_validation: Callable[[State], State] = _unchanged
    summarize: Callable[[State, Batch], Any] | None = None
    refit: Callable[[State, Any], State] = _unchanged
    refit_every: int | None = None
    refit_due: Callable[[State], Any] | None = None
    solve: Callable[[State, Batch], State] | None = None
    adapt: Callable[[State, Inputs], State] | None = None
    steps_per_dispatch: int = 1
    _compiled: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The loop's programs for this algorithm, kept so that a second `fit` compiles nothing."""
