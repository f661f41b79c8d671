"""`fit` for a `Solver`: one solve on the whole training split, then a validation and a save."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from idag_jax.core.batches import check_labels
from idag_jax.core.contract import Batch, Solver, State
from idag_jax.core.numerics import masked_mean
from idag_jax.training import hosts
from idag_jax.training.feed import Batches, Feed, with_stand_in_pass
from idag_jax.training.loop import Plan
from idag_jax.training.monitor import FitResult, Monitor, Trial
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.sharding import Layout
from idag_jax.training.signals import deferred_signals


def _of_all_processes(solver: Solver, full_pass: Iterable[Batch]) -> list[Batch]:
    """Gathers every process's batches on the host."""
    local = [check_labels(solver.task, jax.device_get(unpack_pixels(batch))) for batch in full_pass]
    batches = [batch for of_process in hosts.all_gather(local) for batch in of_process]
    if not batches:
        raise ValueError("The pass over the training data had no batch.")
    return batches


def _loss(solver: Solver, state: State, batch: Batch) -> float:
    def loss(state: State, batch: Batch) -> Any:
        outputs = jax.vmap(solver.predict, (None, 1), 1)(state, batch["x"])
        return masked_mean(solver.task.loss(outputs, batch["y"]), batch.get("mask"))

    return float(jax.jit(loss)(hosts.local(state), batch))


def fit_solver(solver: Solver, batches: Batches, trial: Trial, plan: Plan) -> FitResult:
    """Solves a model on every process, or restores it if it has a checkpoint.

    The state, its record and its checkpoint are numbered `plan.steps`, or else 1. The record has
    the loss on the first batch.
    """
    layout, checkpoints = Layout(plan.devices), trial.checkpoints()
    warn = functools.partial(warnings.warn, stacklevel=4)
    saved = checkpoints.step_to_resume(warn) if checkpoints else None
    saved_domains = checkpoints.domains(saved) if checkpoints and saved else None
    feed = Feed(plan.domains, saved_domains, len(layout.local_devices))
    full_pass = with_stand_in_pass(batches)[1] if plan.full_pass is None else plan.full_pass
    parts = _of_all_processes(solver, feed.passes(full_pass)())
    monitor = Monitor(trial, checkpoints, layout, feed.domains)

    state: State = trial.state or solver.init(jax.random.key(plan.seed), parts[0])
    if saved:
        state = monitor.restored(saved, state)
    elif not state.step:
        whole = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        state = solver.solve(hosts.local(state), whole)
    step = max(plan.steps or 1, int(state.step))
    state = layout.replicate(state.replace(step=np.int32(step)))
    if step != saved:
        with deferred_signals(bool(checkpoints)):
            monitor.history.append({"step": step, "loss": _loss(solver, state, parts[0])})
            monitor.validate(state, on_schedule=True, selectable=True)
            monitor.log()
            monitor.save(state)
            if checkpoints:
                checkpoints.wait()
    return monitor.result(state)
