"""The training loop, for any algorithm and any source of batches."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from idag_jax.core.batches import check_labels
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.training import hosts, leases
from idag_jax.training.averaging import (
    Averager,
    MovingAverage,
    init_moving_average,
    means_of,
    with_means,
)
from idag_jax.training.checkpoint import CheckpointError, Checkpoints
from idag_jax.training.feed import Batches, Feed, FullPass, with_stand_in_pass
from idag_jax.training.monitor import FitResult, Monitor, NonFiniteError, Trial
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.refit import Pass, is_due, refitted
from idag_jax.training.sharding import Layout
from idag_jax.training.signals import deferred_signals
from idag_jax.training.stepper import Stepper, Taken, copied, pick, shapes, stack
from idag_jax.training.swad import Averages, SwadConfig, init_averages

_MOST_DISPATCHES_IN_FLIGHT = 4  # Each holds its batches in device memory.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds the options that models trained together share. `fit` describes each."""

    steps: int | None = None
    seed: int = 0
    validate_every: int = 100
    domains: int | Sequence[Any] | None = None
    full_pass: FullPass | None = None
    checkpoint_every: int = 500
    log_every: int = 10
    devices: Sequence[Any] | None = None
    swad: SwadConfig | None = None
    average_from: int = 0
    shard_state: bool = False


def _saved_step(folders: list[Checkpoints | None]) -> int | None:
    """Returns the step that all the models resume from, or None if they are new."""
    warn = functools.partial(warnings.warn, stacklevel=5)
    (common,) = {folder.step_to_resume(warn) if folder else None for folder in folders}
    return common


def _first_averages(algorithm: Algorithm, plan: Plan, state: State) -> Any:
    """Returns the running means that the plan asks for: the state's if they fit, or new ones."""
    existing = means_of(state)
    if plan.swad:
        is_begun = isinstance(existing, Averages)
        return existing if is_begun else init_averages(state.params, plan.swad.look_back)
    if not plan.average_from:
        return None
    first = max(plan.average_from, algorithm.hints.warmup_steps + 1)
    goes_on = isinstance(existing, MovingAverage) and int(existing.first_step) == first
    return existing if goes_on else init_moving_average(state.params, first)


def _first_state(algorithm: Algorithm, trial: Trial, plan: Plan, batch: Batch | None) -> State:
    state = trial.state
    if state is None:
        state = algorithm.init(jax.random.key(plan.seed), unpack_pixels(batch or {}))
    if trial.hyper:
        numbers = {name: np.asarray(v, state.hyper[name].dtype) for name, v in trial.hyper.items()}
        state = state.replace(hyper=state.hyper | numbers)
    if plan.swad and not trial.validate:
        raise ValueError("SWAD needs `validate`, to give minus the validation loss.")
    return with_means(state, _first_averages(algorithm, plan, state))


def _common_to_hosts(plan: Plan, trial: Trial, state: State) -> dict[str, object]:
    """Describes what every process must start from. Each has its own part of the batches."""
    facts = {k: v for k, v in vars(plan).items() if k not in ("domains", "full_pass", "devices")}
    facts |= {name: np.asarray(value).tolist() for name, value in hosts.local(state.hyper).items()}
    facts |= {"whether it validates": bool(trial.validate), "select_by": trial.select_by}
    for path, leaf in jax.tree.leaves_with_path(state.params):
        facts[f"the shape of {jax.tree_util.keystr(path, simple=True, separator='.')}"] = leaf.shape
    if trial.state is not None:
        facts["the digest of the given parameters"] = hosts.digest(state.params)
    return facts


def _validated_as_is(algorithm: Algorithm, state: State) -> bool:
    """Tests whether `for_validation` leaves this state unchanged."""
    return algorithm.for_validation(local := hosts.local(state)) is local


class _Loop:
    """Runs steps on the device, and waits for them only to log, validate or save."""

    def __init__(
        self, algorithm: Algorithm, plan: Plan, monitors: list[Monitor], full_pass: Pass | None
    ) -> None:
        self.algorithm, self.plan, self.monitors = algorithm, plan, monitors
        self.full_pass, self.layout = full_pass, monitors[0].layout
        self.failures: dict[int, NonFiniteError] = {}
        self.unread: list[tuple[int, list[Taken]]] = []

    def for_each_model(self, action: Callable[[int, Monitor], Any]) -> dict[int, Any]:
        """Applies `action` to each model that is still finite, and records those that diverge."""
        results = {}
        for index, monitor in enumerate(self.monitors):
            try:
                if index not in self.failures:
                    results[index] = action(index, monitor)
            except NonFiniteError as error:
                self.failures[index] = error
        return results

    def map_states(self, states: State, change: Callable[[State, Monitor], State]) -> State:
        """Applies `change` to each model's state.

        A diverged model is replaced by a copy of another, as its values could slow the rest.
        """
        states = self.layout.gathered(states)
        new = self.for_each_model(lambda index, monitor: change(pick(states, index), monitor))
        if new:
            spare = next(iter(new.values()))
            states = stack([new.get(index, spare) for index in range(len(self.monitors))])
        return self.layout.spread(states)

    def refit(self, state: State, monitor: Monitor) -> State:
        """Makes the passes that are due. If that changes what is validated, it selects anew."""
        assert self.full_pass
        algorithm = self.algorithm
        new = refitted(algorithm, state, self.full_pass, monitor.layout)
        if _validated_as_is(algorithm, state) and not _validated_as_is(algorithm, new):
            monitor.forget_selection()
            averages = _first_averages(algorithm, self.plan, hosts.local(with_means(new, None)))
            new = copied(with_means(new, monitor.layout.replicate(averages)))
        return new

    def read_metrics(self, leave: int) -> None:
        """Reads pending metrics. Leaving the latest unread keeps the device busy meanwhile."""
        while len(self.unread) > leave:
            self.record(*self.unread.pop(0))
            if self.unread:  # The latest record waits for any validation of its step.
                self.for_each_model(lambda _, monitor: monitor.log())

    def record(self, step: int, window: list[Taken]) -> None:
        window = jax.device_get(window)
        metrics = {
            name: np.concatenate([taken.metrics[name][: taken.steps] for taken in window])
            for name in window[0].metrics
        }

        def of_model(index: int) -> Any:
            stacked = len(self.monitors) > 1
            return {name: rows[:, index] for name, rows in metrics.items()} if stacked else metrics

        self.for_each_model(lambda index, monitor: monitor.record(step, of_model(index)))

    def validate_and_save(self, states: State, step: int, last: bool, saving: bool) -> State:
        """Checks each model's parameters, and refits, validates, logs and saves it as due."""
        on_schedule = step % self.plan.validate_every == 0

        def of_model(state: State, monitor: Monitor) -> State:
            try:
                monitor.check(state)
                if self.full_pass and not self.algorithm.refit_every:
                    state = self.refit(state, monitor)
                if last or on_schedule:
                    selectable = step > self.algorithm.hints.warmup_steps
                    state = monitor.validate(state, on_schedule, selectable)
            finally:
                monitor.log()
            if saving:
                monitor.save(state)
            return state

        return self.map_states(states, of_model)

    def chunks(self, stream: Iterator[Batch], step: int, most: int) -> Iterator[tuple[Any, bool]]:
        """Yields runs of batches of one shape, and whether each run is the last.

        A run ends wherever the loop has other work due, such as a validation.
        """
        plan, algorithm = self.plan, self.algorithm
        periods = [plan.log_every, plan.validate_every, plan.checkpoint_every]
        periods += [algorithm.outer_every, algorithm.refit_every or algorithm.outer_every]
        chunk: list[Batch] = []
        ended: Iterator[Any] = itertools.chain(stream, [None])
        for batch, following in itertools.pairwise(ended):
            chunk.append(batch)
            step += 1
            due = len(chunk) == most or any(step % period == 0 for period in periods)
            if due or following is None or shapes(following) != shapes(batch):
                yield chunk, following is None
                chunk = []

    def is_stopping(self, signals: list[int]) -> bool:
        """Tests whether any process was told to stop. If the lease is lost, all of them raise."""

        def is_told() -> bool:
            for checkpoints in filter(None, (monitor.checkpoints for monitor in self.monitors)):
                leases.raise_if_lost(checkpoints.folder)
            return bool(signals)

        return any(hosts.gather_results(is_told))

    def run(self, states: State, stream: Iterator[Batch], step: int, stepper: Stepper) -> State:
        plan, every = self.plan, self.algorithm.refit_every
        validates = any(monitor.trial.validate for monitor in self.monitors)
        saves = any(monitor.checkpoints for monitor in self.monitors)
        window: list[Taken] = []
        with deferred_signals(saves) as received, contextlib.ExitStack() as at_the_end:
            for checkpoints in filter(None, (monitor.checkpoints for monitor in self.monitors)):
                at_the_end.callback(checkpoints.wait)
            for batches, last in self.chunks(stepper.sent_ahead(stream), step, stepper.most_steps):
                on_schedule = step % every == 0 if every else step == 0
                if self.full_pass and on_schedule and is_due(self.algorithm, states):
                    states = self.map_states(states, self.refit)
                states, taken = stepper(states, batches)
                window.append(taken)
                step += taken.steps
                if step % self.algorithm.outer_every == 0:
                    states = stepper.outer(states)
                jax.block_until_ready(window[:-_MOST_DISPATCHES_IN_FLIGHT][-1:])

                logging = step % plan.log_every == 0
                may_stop = jax.process_count() == 1 or logging  # Processes must stop at one step.
                stopping = saves and may_stop and self.is_stopping(received)
                saving = saves and (last or stopping or step % plan.checkpoint_every == 0)
                pausing = last or saving or (validates and step % plan.validate_every == 0)
                if logging or pausing:
                    self.unread.append((step, window))
                    window = []
                    self.read_metrics(leave=0 if pausing else 1)
                if pausing:
                    states = self.validate_and_save(states, step, last, saving)
                if stopping or len(self.failures) == len(self.monitors):
                    break
            else:
                return states
        if stopping:
            raise KeyboardInterrupt
        return states


def fit_together(
    algorithm: Algorithm, batches: Batches, trials: Sequence[Trial], plan: Plan
) -> list[FitResult | NonFiniteError]:
    """Trains models that differ only in their state, on the same batches and in one program.

    They must all be at the same step. One that diverges gives its error, and spoils no other.
    """
    if min(plan.validate_every, plan.checkpoint_every, plan.log_every) < 1:
        raise ValueError("validate_every, checkpoint_every and log_every must be at least 1.")
    if plan.average_from < 0:
        raise ValueError(f"average_from must not be negative, but is {plan.average_from}.")
    if plan.swad and plan.average_from:
        raise ValueError("swad and average_from are two ways to average the weights. Choose one.")
    stand_in: FullPass = ()
    if plan.swad or plan.average_from or (algorithm.refitting and plan.full_pass is None):
        batches, stand_in = with_stand_in_pass(batches)
    layout, folders = Layout(plan.devices, plan.shard_state), [t.checkpoints() for t in trials]
    saved = _saved_step(folders)
    first_step = 0 if trials[0].state is None else int(trials[0].state.step)
    step = first_step if saved is None else saved
    if plan.steps is not None and plan.steps < step:
        raise CheckpointError(
            f"Training has already reached step {step}, which is past {plan.steps}."
        )

    feed = Feed(
        algorithm.hints.num_domains if plan.domains is None else plan.domains,
        folders[0].domains(saved) if folders[0] and saved is not None else None,
        len(layout.local_devices),
    )
    whole = stand_in if plan.full_pass is None else plan.full_pass
    full_pass = feed.passes(whole) if algorithm.refitting else None
    first, stream = feed.training(batches, step, step - first_step)
    if first is None and trials[0].state is None:
        raise ValueError(f"There is no batch for step {step + 1}.")
    averager = None
    if plan.swad or plan.average_from:
        averager = Averager(algorithm, layout, feed.passes(stand_in, in_step=True), full_pass)
    monitors = [
        Monitor(trial, folder, layout, feed.domains, averager, plan.swad)
        for trial, folder in zip(trials, folders, strict=True)
    ]

    def start(monitor: Monitor) -> State:
        state = _first_state(algorithm, monitor.trial, plan, first)
        if not layout.replicated.is_fully_addressable:
            hosts.check_same(lambda: _common_to_hosts(plan, monitor.trial, state))
        return copied(layout.replicate(state) if saved is None else monitor.restored(saved, state))

    states = layout.spread(stack([start(monitor) for monitor in monitors]))
    loop = _Loop(algorithm, plan, monitors, full_pass)
    if first is not None and step != plan.steps:
        stream = itertools.islice(stream, None if plan.steps is None else plan.steps - step)
        stream = map(functools.partial(check_labels, algorithm.task), stream)
        states = loop.run(states, stream, step, Stepper(algorithm, layout, states, first))
    states = layout.gathered(states)
    results = loop.failures | loop.for_each_model(
        lambda index, monitor: monitor.result(pick(states, index))
    )
    return [results[index] for index in range(len(trials))]
