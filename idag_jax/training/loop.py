"""The training loop, for any algorithm and any source of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from idag_jax.training.checkpoint import CheckpointError, Checkpoints, Selection
from idag_jax.training.contract import Algorithm, Batch, Metrics, State
from idag_jax.training.refit import refitted
from idag_jax.training.sharding import Layout

Record = dict[str, float]
Batches = Callable[[int], Iterable[Batch]] | Iterable[Batch]

_MOST_STEPS_IN_FLIGHT = 8  # Each holds its batch in device memory.
_STAND_IN_BATCHES = 200


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity. No checkpoint holds it."""


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns."""

    state: State
    """After the last step."""
    selected: State
    """The latest of those with the best validation score; without `validate`, the last."""
    history: list[Record]
    """The records of the steps that this call took."""


def _record(step: int, window: list[Metrics]) -> Record:
    """Averages the metrics of the steps that end at `step`, and stops at a non-finite one."""
    window = jax.device_get(window)
    for at, metrics in enumerate(window, step - len(window) + 1):
        if broken := [name for name, value in metrics.items() if not np.isfinite(value).all()]:
            terms = [name for name in broken if name != "loss"] or broken
            cause = ", ".join(f"{name} = {metrics[name]}" for name in terms)
            raise NonFiniteError(f"Training stopped at non-finite values in step {at}: {cause}.")
    record: Record = {"step": step}
    for name in window[0]:
        values = np.array([metrics[name] for metrics in window], np.float64)
        record[name] = float(values.max() if name.startswith("peak_") else values.mean())
    return record


def _check_finite(step: int, state: State) -> None:
    """A finite loss can still have a non-finite gradient."""
    for path, leaf in jax.tree.leaves_with_path(state.params):
        if not np.isfinite(leaf).all():
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise NonFiniteError(f"Training stopped at step {step}: {name} is not finite.")


def _stream(batches: Batches, start: int, skip: int) -> Iterator[Batch]:
    return iter(batches(start)) if callable(batches) else itertools.islice(batches, skip, None)


def _with_stand_in_pass(batches: Batches) -> tuple[Batches, Callable[[], Iterable[Batch]]]:
    if callable(batches):
        return batches, lambda: itertools.islice(batches(0), _STAND_IN_BATCHES)
    rest = iter(batches)
    first = list(
        itertools.islice(rest, None if isinstance(batches, Sequence) else _STAND_IN_BATCHES)
    )
    return itertools.chain(first, rest), lambda: first


def fit(
    algorithm: Algorithm,
    batches: Batches,
    *,
    steps: int | None = None,
    seed: int = 0,
    state: State | None = None,
    validate: Callable[[State], float] | None = None,
    validate_every: int = 100,
    full_pass: Callable[[], Iterable[Batch]] | None = None,
    checkpoint_dir: str | Path | None = None,
    checkpoint_every: int = 500,
    log: Callable[[Record], None] | None = None,
    log_every: int = 10,
    devices: Sequence[Any] | None = None,
) -> FitResult:
    """Trains on all local devices, and resumes if `checkpoint_dir` holds a checkpoint.

    Args:
        algorithm: Anything that keeps the `Algorithm` contract.
        batches: A function from the first step to an iterable of batches, or just an iterable. On
            resuming, an iterable is wound forward past the batches already used.
        steps: The step to stop at. Training also stops when the batches end.
        seed: For `algorithm.init`.
        state: A state to go on from, in place of a new one. It is copied, not consumed.
        validate: Scores a state; higher is better. Called every `validate_every` steps and last.
        full_pass: Gives every training example once, for an algorithm that has `summarize`. By
            default `batches` serves if it is a list, and otherwise its first 200 batches do;
            examples that these repeat make chance patterns look real.
        checkpoint_dir: Written every `checkpoint_every` steps, at a new best score, and last. The
            last two checkpoints and the selected one are kept.
        log: Receives `step` and the metrics' means since the last record (maxima, for those named
            `peak_…`): every `log_every` steps, and before each validation and checkpoint. Only
            then does the host read the device.
        devices: The devices to use, if not all local ones.

    Raises:
        NonFiniteError: It names the step and the term.
    """
    if min(validate_every, checkpoint_every, log_every) < 1:
        raise ValueError("validate_every, checkpoint_every and log_every must be at least 1.")
    layout = Layout(devices)
    checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir)
    saved = checkpoints.steps() if checkpoints else []
    given = 0 if state is None else int(state.step)
    step = saved[-1] if saved else given
    if steps is not None and steps < step:
        raise CheckpointError(f"Training has already reached step {step}, which is past {steps}.")

    if algorithm.summarize and full_pass is None:
        batches, full_pass = _with_stand_in_pass(batches)
    stream = _stream(batches, step, step - given)
    first = next(stream, None)
    if first is None and state is None:
        raise ValueError(f"There is no batch for step {step + 1}.")
    stream = itertools.chain([] if first is None else [first], stream)
    state = algorithm.init(jax.random.key(seed), first or {}) if state is None else state
    copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))
    state = copy(jax.device_put(state, layout.replicated))

    selected, selection = None, Selection()
    if checkpoints and saved:
        state = copy(jax.device_put(checkpoints.restore(step, state), layout.replicated))
        selection = checkpoints.selection(step)
        if selection.step >= 0:
            selected = jax.device_put(checkpoints.restore(selection.step, state), layout.replicated)

    take_step = jax.jit(algorithm.step, donate_argnums=0, out_shardings=layout.replicated)
    outer = jax.jit(algorithm.outer, donate_argnums=0, out_shardings=layout.replicated)
    full_pass, every = full_pass if algorithm.summarize else None, algorithm.refit_every
    history: list[Record] = []
    window: list[Metrics] = []
    stream = itertools.islice(stream, None if steps is None else steps - step)
    for batch, following in itertools.pairwise(itertools.chain(stream, [None])):
        if full_pass and (step % every == 0 if every else step == 0):
            state = refitted(algorithm, state, full_pass, layout)
        state, metrics = take_step(state, layout.shard(batch))
        window.append(metrics)
        step += 1
        if step % algorithm.outer_every == 0:
            state = outer(state)
        if len(window) > _MOST_STEPS_IN_FLIGHT:
            jax.block_until_ready(window[-_MOST_STEPS_IN_FLIGHT - 1])

        last = following is None
        validating = validate is not None and (last or step % validate_every == 0)
        saving = checkpoints is not None and (last or step % checkpoint_every == 0)
        if last or validating or saving or step % log_every == 0:
            history.append(_record(step, window))
            window = []
            if log:
                log(history[-1])
        if last or validating or saving:
            _check_finite(step, state)
            if full_pass and not every:
                state = refitted(algorithm, state, full_pass, layout)
        before = selection
        if validate and validating:
            score = float(validate(state))
            if score >= selection.score:
                selected, selection = copy(state), Selection(step, score)
        if checkpoints and (saving or selection != before):
            checkpoints.save(state, selection)
            checkpoints.keep_last_two_and(selection.step, before.step)
    return FitResult(state, state if selected is None else selected, history)
