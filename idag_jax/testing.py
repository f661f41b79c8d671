"""Checks that a method keeps the `Algorithm` contract. It needs no test framework."""

import dataclasses
import functools
import itertools
import operator
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array

from idag_jax.core.contract import Algorithm, Batch, Metrics, State
from idag_jax.core.model import Backbone
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.tasks import Classification, Task
from idag_jax.training.fit import fit

__all__ = ["check_algorithm"]

_ROWS, _DOMAINS, _VIEWS, _INPUTS = 8, 2, 2, 5
_STEPS = 5
_RATE = 0.02

Check = TypeVar("Check", bound=Callable[..., None])


def check_algorithm(
    spec: AlgorithmSpec,
    *,
    config: Any = None,
    backbone: Backbone | None = None,
    task: Task | None = None,
) -> None:
    """Checks that a method keeps the rules on which training, sweeps and checkpoints rely.

    It trains for a few steps on made-up batches of 8 rows and 2 domains, starting after any
    warm-up and just before an outer update. The rules are:

    - The step is traced once, with its state donated and `state.hyper` changed.
    - The metrics are finite scalars that include `loss`.
    - Every parameter group moves.
    - A prediction depends on its row alone.
    - Summaries add up across batches, if the method has `summarize`.
    - `jit` gives what eager execution gives.
    - `vmap` trains seeds and learning rates apart.
    - A resumed run equals an uninterrupted one.
    - Two devices give what one gives, under `jit` on automatic and on explicit axes, under
      `shard_map` and under `pmap`, if there are two. On a CPU, start Python
      with `JAX_NUM_CPU_DEVICES=2`.

    Args:
        spec: The method.
        config: Its settings; by default `spec.config()`.
        backbone: A network for `[rows, 5]` inputs; by default one with batch norm and dropout.
        task: By default `Classification(3)`.

    Raises:
        AssertionError: It names the first rule that is broken, and the leaf at fault.

    Example:
        >>> import idag_jax
        >>> small_logits = idag_jax.penalized(
        ...     "small-logits", lambda features, outputs, batch, hyper: (outputs**2).mean()
        ... )
        >>> check_algorithm(small_logits)
    """
    network = _SmallNetwork() if backbone is None else backbone
    build = functools.partial(spec, network, task=task or Classification(3), config=config)
    battery = Battery(spec.name, build)
    with jax.default_matmul_precision("highest"):  # The tolerances assume true float32.
        for rule in RULES:
            rule(battery)


class _SmallNetwork(nn.Module):
    """Has both things that tie an example to its batch."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6, use_bias=False)(x))
        return nn.Dropout(0.2, deterministic=not train)(nn.tanh(x))


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(at, simple=True, separator="."): leaf for at, leaf in leaves}


def _require(condition: Any, fault: str) -> None:
    if not condition:  # Not `assert`, which `python -O` removes.
        raise AssertionError(fault)


def _require_close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    left, right = _named(actual), _named(expected)
    odd = ", ".join(sorted(left.keys() ^ right.keys())) or "their containers"
    structures = {jax.tree.structure(actual), jax.tree.structure(expected)}
    _require(len(structures) == 1, f"the results differ in {odd}")
    for name in left:
        one, other = np.asarray(left[name], float), np.asarray(right[name], float)
        _require(one.shape == other.shape, f"{name} has shape {one.shape}, not {other.shape}")
        far = ~np.isclose(one, other, tolerance, tolerance, equal_nan=True)
        if far.any():
            raise AssertionError(f"{name} differs by {np.abs(one[far] - other[far]).max():.3g}")


def _require_same_run(actual: tuple[State, Metrics], expected: tuple[State, Metrics]) -> None:
    _require_close(actual[0], expected[0])
    _require_close({"metrics": actual[1]}, {"metrics": expected[1]})


class Battery:
    """One method with its made-up data, and the run that the rules compare with.

    `build(optimizer=..., axis_name=...)` gives the algorithm. Runs start at `first_step`: by
    default two steps before the first outer update that follows the warm-up.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., Algorithm],
        first_step: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        # Adam turns a gradient of rounding noise into a full step, which no comparison survives.
        optimizer = optax.inject_hyperparams(optax.sgd)(_RATE, momentum=0.5)
        self.name, self.devices = name, devices or jax.local_devices()[:2]
        self.build = functools.partial(build, optimizer=optimizer, axis_name=None)
        self.algorithm = algorithm = self.build()
        every = algorithm.outer_every
        first_outer = every * (algorithm.hints.warmup_steps // every + 1)
        self.first_step = max(first_outer - 2, 0) if first_step is None else first_step
        self.traces: list[dict[str, Any]] = []

        def step(state: State, batch: Batch) -> tuple[State, Metrics]:
            self.traces.append(_named(jax.tree.map(jax.typeof, state)))
            return algorithm.step(state, batch)

        self.step = jax.jit(step, donate_argnums=0)
        self.outer = jax.jit(algorithm.outer, donate_argnums=0)

    def batch(self, step: int) -> dict[str, Any]:
        rng, task, rows = np.random.default_rng(step), self.algorithm.task, (_ROWS, _DOMAINS)
        y = rng.integers(max(task.num_outputs, 2), size=rows, dtype=np.int32)
        x = (rng.normal(size=(*rows, _INPUTS)) + 3 * np.eye(_INPUTS)[y % _INPUTS]).astype("f")
        return {
            "x": x,
            "y": y if isinstance(task, Classification) else x[..., 0] / 3,
            "views": x[:, :, None] + rng.normal(size=(*rows, _VIEWS, _INPUTS)).astype("f"),
            "view_mask": rng.random((*rows, _VIEWS)) < 0.7,
        }

    def batches(self, start: int) -> Iterator[Batch]:
        return map(self.batch, itertools.count(start))

    def start(self, seed: Any = 0) -> State:
        state = self.algorithm.init(jax.random.key(seed), self.batch(0))
        return state.replace(step=state.step + self.first_step)

    def run(
        self,
        step: Callable[..., Any],
        outer: Callable[..., Any],
        state: State | None = None,
        batch: Callable[[int], Batch] | None = None,
    ) -> tuple[State, Metrics]:
        state = self.start() if state is None else state
        for index in range(self.first_step, self.first_step + _STEPS):
            state, metrics = step(state, (batch or self.batch)(index))
            if (index + 1) % self.algorithm.outer_every == 0:
                state = outer(state)
        return cast(State, state), metrics

    @functools.cached_property
    def reference(self) -> tuple[State, Metrics]:
        """The run under `jit` on one device."""
        return self.run(self.step, self.outer)

    def trained(self) -> State:
        """The reference run's state, in a copy that may be donated."""
        return jax.tree.map(jnp.copy, self.reference[0])

    def moved(self, steps: int) -> dict[str, bool]:
        """For each parameter, whether it changes in so many steps after an outer update."""
        state = self.outer(self.trained())
        before = jax.tree.map(np.array, state.params)
        for batch in itertools.islice(self.batches(self.first_step + _STEPS), steps):
            state, _ = self.step(state, batch)
        return _named(jax.tree.map(lambda old, new: bool(np.any(old != new)), before, state.params))


RULES: list[Callable[[Battery], None]] = []


def _rule(statement: str) -> Callable[[Check], Check]:
    """Lists a check in `RULES`, and reports whatever it raises as a breach of `statement`."""

    def register(check: Check) -> Check:
        @functools.wraps(check)
        def rule(battery: Battery) -> None:
            try:
                check(battery)
            except Exception as error:
                kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                raise AssertionError(
                    f'{battery.name} breaks the rule "{statement}": {kind}{error}'
                ) from error

        RULES.append(rule)
        return cast(Check, rule)

    return register


@_rule("the step is traced once, with donated state and changed hyper")
def one_trace(battery: Battery) -> None:
    state = battery.trained()
    halved = jax.tree.map(lambda value: value / 2, state.hyper)
    battery.step(state.replace(hyper=halved), battery.batch(0))
    first, *later = battery.traces
    for types in later:
        for name in sorted(first | types):
            before, after = first.get(name, "absent"), types.get(name, "absent")
            _require(before == after, f"{name} changes from {before!r} to {after!r}")
    _require(not later, "the state's structure changes")


@_rule("the metrics are finite scalars that include loss")
def finite_metrics(battery: Battery) -> None:
    metrics = battery.reference[1]
    _require("loss" in metrics, f"loss is not among {sorted(metrics)}")
    for name, value in metrics.items():
        _require(np.shape(value) == (), f"{name} has shape {np.shape(value)}")
        _require(np.isfinite(value), f"{name} is {value}")


@_rule("every parameter group moves")
def every_group_moves(battery: Battery) -> None:
    moved = battery.moved(_STEPS)
    for _, group in itertools.groupby(moved, lambda name: name.partition(".")[0]):
        names = list(group)
        listed = ", ".join(f"params.{name}" for name in names)
        _require(any(moved[name] for name in names), f"training does not change {listed}")


@_rule("a prediction depends on its row alone")
def independent_predictions(battery: Battery) -> None:
    predict = functools.partial(jax.jit(battery.algorithm.predict), battery.reference[0])
    x = battery.batch(9)["x"][:, 0]
    together, shape = predict(x), (len(x), battery.algorithm.task.num_outputs)
    _require(together.shape == shape, f"the prediction has shape {together.shape}, not {shape}")
    alone = np.concatenate([predict(row[None]) for row in x])
    _require_close({"the prediction": alone}, {"the prediction": together})


@_rule("summaries add up across batches")
def summaries_add_up(battery: Battery) -> None:
    if battery.algorithm.summarize:
        summarize = functools.partial(jax.jit(battery.algorithm.summarize), battery.reference[0])
        batch, halves = battery.batch(0), (slice(_ROWS // 2), slice(_ROWS // 2, None))
        parts = (summarize({name: batch[name][rows] for name in batch}) for rows in halves)
        _require_close({"sums": jax.tree.map(np.add, *parts)}, {"sums": summarize(batch)})


@_rule("jit gives what eager execution gives")
def jit_equals_eager(battery: Battery) -> None:
    algorithm = battery.algorithm
    _require_same_run(battery.run(algorithm.step, algorithm.outer), battery.reference)


@_rule("vmap trains seeds and learning rates apart")
def vmap_trains_apart(battery: Battery) -> None:
    """The first trial is the reference's, the second stands still, and the third diverges."""
    states = jax.vmap(battery.start)(jnp.arange(3))
    _require("learning_rate" in states.hyper, "hyper.learning_rate is absent")
    trained, _ = battery.run(
        jax.jit(jax.vmap(battery.algorithm.step, (0, None))),
        jax.jit(jax.vmap(battery.algorithm.outer)),
        states.replace(hyper=states.hyper | {"learning_rate": jnp.array([_RATE, 0.0, 1e30])}),
    )
    trained = jax.device_get(trained)
    _require_close(jax.tree.map(lambda leaf: leaf[0], trained), battery.reference[0])
    still, label = jax.tree.map(lambda leaf: leaf[1], trained.params), "at learning rate 0, params"
    _require_close({label: still}, {label: battery.start(1).params})


@_rule("a resumed run equals an uninterrupted one")
def resumed_equals_uninterrupted(battery: Battery) -> None:
    def train(algorithm: Algorithm, steps: int, **options: Any) -> Any:
        return fit(
            algorithm,
            battery.batches,
            steps=battery.first_step + steps,
            state=battery.start(),
            devices=battery.devices,
            full_pass=lambda: map(battery.batch, range(4)),
            **options,
        )

    with tempfile.TemporaryDirectory() as folder:
        train(battery.algorithm, 3, checkpoint_dir=folder)
        # Built anew, as in a new process: only the checkpoint carries over.
        resumed = train(battery.build(), 7, checkpoint_dir=folder, log_every=1)
    step = resumed.history[0]["step"] - battery.first_step
    _require(step == 4, f"a run stopped after 3 steps goes on with step {step}")
    _require_close(resumed.state, train(battery.algorithm, 7).state, tolerance=0)


@_rule("two devices give what one gives, under jit")
def two_devices_under_jit(battery: Battery) -> None:
    if len(battery.devices) < 2:
        return
    algorithm = battery.algorithm
    if algorithm.refitting:  # The reference run never refits.
        algorithm = dataclasses.replace(algorithm, refitting=None)
    last, start = battery.first_step + _STEPS, battery.start()
    state = fit(algorithm, battery.batches, steps=last, state=start, devices=battery.devices).state
    _require(len(state.step.devices()) == 2, "step is not on both devices")
    _require_close(state, battery.reference[0])


@_rule("two devices give what one gives, under shard_map")
def two_devices_under_shard_map(battery: Battery) -> None:
    if len(battery.devices) < 2:
        return
    algorithm = battery.build(axis_name="devices")
    mesh = Mesh(np.array(battery.devices), ("devices",))
    step = jax.shard_map(
        algorithm.step,
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("devices")),
        out_specs=PartitionSpec(),
    )
    start = jax.device_put(battery.start(), jax.NamedSharding(mesh, PartitionSpec()))
    run = battery.run(jax.jit(step), jax.jit(algorithm.outer), start)
    _require_same_run(run, battery.reference)


@_rule("two devices give what one gives, on a mesh with explicit axes")
def two_devices_on_explicit_axes(battery: Battery) -> None:
    if len(battery.devices) < 2:
        return
    algorithm = battery.algorithm
    mesh = jax.make_mesh((2,), ("devices",), (AxisType.Explicit,), devices=battery.devices)
    with jax.set_mesh(mesh):

        def batch(step: int) -> Batch:
            return jax.device_put(battery.batch(step), PartitionSpec("devices"))

        start = jax.device_put(battery.start(), PartitionSpec())
        run = battery.run(jax.jit(algorithm.step), jax.jit(algorithm.outer), start, batch)
    _require_same_run(run, battery.reference)


@_rule("two devices give what one gives, under pmap")
def two_devices_under_pmap(battery: Battery) -> None:
    if len(battery.devices) < 2:
        return
    algorithm = battery.build(axis_name="devices")
    copies = battery.run(
        jax.pmap(algorithm.step, "devices", devices=battery.devices),
        jax.pmap(algorithm.outer, devices=battery.devices),
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), battery.start()),
        lambda step: jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), battery.batch(step)),
    )
    for device in range(2):
        copy = jax.tree.map(operator.itemgetter(device), jax.device_get(copies))
        _require_same_run(copy, battery.reference)
