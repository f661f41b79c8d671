"""The contracts: `Algorithm` for what is trained, `Solver` for what is solved, and their state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import flax.struct
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.core.tasks import Task

Batch = Mapping[str, Any]
"""`x` and, where they apply, `y`, `mask`, `views` and `view_mask`, each [batch, domain, ...]."""

Inputs = Any
"""An array, or a pytree of arrays that share their leading axes."""

Hyper = dict[str, Scalar]
Metrics = dict[str, Scalar]

FROZEN = "frozen"
"""The collection, in `State.model_state`, of a backbone's weights that do not train."""


class Forward(Protocol):
    """The model in training mode, from [batch, domain, ...] to [batch, domain, outputs].

    `inside`, if given, changes the backbone's early features, [rows, positions..., channels].
    """

    def __call__(self, x: Inputs, inside: Callable[[Array], Array] | None = None, /) -> Array: ...


ExtraLoss = Callable[[Forward, Batch, PRNGKeyArray, Hyper], tuple[Scalar, Metrics]]
"""A term added to any algorithm's loss. Its `hyper` attribute, if any, joins `State.hyper`."""


class State(flax.struct.PyTreeNode):
    """Holds everything that changes in training, as one pytree of arrays.

    Attributes:
        params: The trained parameters, by group, such as "network" and "classifier".
        model_state: The backbone's other variables, such as batch statistics and frozen weights.
        opt_state: The optimiser's state.
        hyper: The scalars that a sweep varies, by name. Replacing one does not retrace the step.
        step: The number of steps taken.
        key: Raw random key data. It never changes: each step folds its own number in.
        extra: The algorithm's own state, such as prototypes and the Lagrangian.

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


def _unchanged(state: State, *_: Any) -> State:
    return state


def _no_features(state: State, x: Inputs) -> Array:
    raise ValueError("This algorithm was built without `features`.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Predictor:
    """The functions that an `Algorithm` and a `Solver` share, and that `evaluate` needs."""

    task: Task
    init: Callable[[PRNGKeyArray, Batch], State]
    predict: Callable[[State, Inputs], Array]
    features: Callable[[State, Inputs], Array] = _no_features
    children: Callable[[State, Inputs], Array] | None = None


@dataclass(frozen=True, kw_only=True)
class Refitting:
    """The functions of a method that needs passes over the whole training split.

    `fit` makes the passes. In a loop of your own, call `idag_jax.refit`.

    Attributes:
        summarize: `summarize(state, batch)` returns sums that add up across batches.
        refit: `refit(state, total)` updates the state from the total of `summarize`.
        every: A pass is scheduled before the first step, and then every so many steps. If None, it
            is scheduled before the first step and whenever the state is about to be used.
        is_due: If given, a scheduled pass is made, and repeated, only while `is_due(state)`.
        for_validation: Maps a state to the one to score when choosing a checkpoint. If that is not
            the state itself, choose by the loss, and among such states alone.

    Example:
        Count the training examples before the first step:

        >>> counting = idag_jax.Refitting(
        ...     summarize=lambda state, batch: batch["y"].size,
        ...     refit=lambda state, total: state.replace(extra={"examples": total}),
        ... )
        >>> erm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> import dataclasses
        >>> algorithm = dataclasses.replace(erm, refitting=counting)
        >>> state = algorithm.init(jax.random.key(0), batch).replace(extra={"examples": 0})
        >>> int(idag_jax.refit(algorithm, state, lambda: [batch] * 3).extra["examples"])
        48
    """

    summarize: Callable[[State, Batch], Any]
    refit: Callable[[State, Any], State]
    every: int | None = None
    is_due: Callable[[State], Any] | None = None
    for_validation: Callable[[State], State] = _unchanged


class LoopHints(NamedTuple):
    """What an algorithm tells `fit`. A loop of your own can do without them."""

    num_domains: int | None = None
    """The length of a batch's domain axis, if the factory was told it."""
    warmup_steps: int = 0
    """Up to this step the method is not fully on, so no checkpoint is selected."""
    steps_per_dispatch: int = 1
    """How many steps may run in one compiled loop, which saves time on small ones.

    The factories read the backbone's attribute of this name. Leave it at 1 for a convolution, whose
    gradient is some 50 times slower inside a loop on a CPU.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class Algorithm(Predictor):
    """Holds the pure functions that train a model step by step, and predict with it.

    Pass it to `fit`, or wrap its functions in `jit`, `vmap`, `pmap` or `shard_map` in a loop of
    your own. A batch holds `x`, [batch, domain, ...], `y`, [batch, domain], and optionally a `mask`
    that is False for padding. `x` may be a pytree of such arrays, which the backbone then gets as
    its argument.

    Attributes:
        task: `Classification(n)` or `Regression()`.
        init: `init(key, batch)` returns the first `State`.
        step: `step(state, batch)` takes one optimiser step. It returns the next state and a
            dictionary of scalars that includes `loss`.
        predict: `predict(state, x)` maps [rows, ...] to [rows, outputs], each row on its own.
        features: `features(state, x)` maps [rows, ...] to what the head sees, [rows, features].
        children: For a method that looks for the label's children, `children(state, x)` maps
            [rows, ...] to their values, [rows, children], followed by any columns of zeros.
        outer: `outer(state)` makes a slower update, such as that of iDAG's Lagrangian.
        outer_every: The number of steps between calls of `outer`.
        refitting: A `Refitting`, for a method that needs passes over the training split.
        adapt: For a method that can use a new domain's unlabelled rows, `adapt(state, x)` returns
            a state that predicts for the domain of x, [rows, ...]. `fit` never calls it.
        hints: For `fit`: `num_domains`, `warmup_steps` and `steps_per_dispatch`.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), batch)
        >>> state, metrics = jax.jit(algorithm.step)(state, batch)
        >>> algorithm.predict(state, batch["x"][:, 0]).shape
        (8, 2)
    """

    step: Callable[[State, Batch], tuple[State, Metrics]]
    outer: Callable[[State], State] = _unchanged
    outer_every: int = 100
    refitting: Refitting | None = None
    adapt: Callable[[State, Inputs], State] | None = None
    hints: LoopHints = LoopHints()  # noqa: RUF009 (a tuple is immutable)

    @property
    def summarize(self) -> Callable[[State, Batch], Any] | None:
        """`Refitting.summarize`, or None for a method that needs no pass."""
        return self.refitting.summarize if self.refitting else None

    @property
    def refit(self) -> Callable[[State, Any], State]:
        """`Refitting.refit`. For a method that needs no pass, it changes nothing."""
        return self.refitting.refit if self.refitting else _unchanged

    @property
    def refit_every(self) -> int | None:
        """`Refitting.every`, or None for a method that needs no pass."""
        return self.refitting.every if self.refitting else None

    def for_validation(self, state: State) -> State:
        """Returns the state to score when choosing a checkpoint. See `Refitting`."""
        return self.refitting.for_validation(state) if self.refitting else state


@dataclass(frozen=True, kw_only=True, eq=False)
class Solver(Predictor):
    """Holds the functions of a model that is solved on all the training rows at once.

    It has no training step. `auto`, `linear_probe` and `zero_shot` return one, and `fit` and
    `evaluate` take it. Its `task`, `init`, `predict`, `features` and `children` are as in an
    `Algorithm`.

    Attributes:
        solve: `solve(state, batch)` fits the model to the whole training split, given as one
            [batch, domain, ...] batch with an optional `mask`. A `domain` in the batch numbers each
            example's domain, in place of its position. It runs on the host, outside `jit`.

    Example:
        >>> probe = idag_jax.linear_probe(task=idag_jax.Classification(2))
        >>> state = probe.solve(probe.init(jax.random.key(0), batch), batch)
        >>> probe.predict(state, batch["x"][:, 0]).shape
        (8, 2)
    """

    solve: Callable[[State, Batch], State]
