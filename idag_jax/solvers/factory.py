"""Builds a `Solver` around a function that fits a model to a `TrainingSet`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core.contract import Batch, Solver, State
from idag_jax.core.meshes import for_any_mesh
from idag_jax.core.model import MAX_FEATURES
from idag_jax.core.tasks import Classification, Task
from idag_jax.solvers.conformal import Conformal
from idag_jax.solvers.reports import count_statuses
from idag_jax.solvers.shortcuts import Shortcuts
from idag_jax.solvers.threads import ThreadPool, limit_threads
from idag_jax.solvers.training_set import TrainingSet, renumber


def _training_set(batch: Batch, task: Task) -> TrainingSet:
    """Flattens a [batch, domain, ...] batch, and leaves out its padding."""
    mask = np.asarray(batch.get("mask", np.ones(batch["x"].shape[:2])), bool)
    x = np.asarray(batch["x"])[mask].reshape(mask.sum(), -1)
    y = np.asarray(batch["y"])[mask].ravel()
    y = y.astype(int if isinstance(task, Classification) else float)
    views = []
    for view in range(batch["views"].shape[2] if "views" in batch else 0):
        present = np.asarray(batch.get("view_mask", np.ones(batch["views"].shape[:3])), bool)
        if len(rows := np.flatnonzero(present[:, :, view][mask])):
            viewed = np.asarray(batch["views"])[:, :, view][mask][rows]
            views.append((rows, viewed.reshape(len(rows), -1)))
    domain = np.asarray(batch["domain"])[mask] if "domain" in batch else np.nonzero(mask)[1]
    return TrainingSet(x, y, renumber(domain), tuple(views))


def _child_values(state: State, x: Array) -> Array:
    return state.extra["shortcuts"].values(jax.lax.collapse(jnp.asarray(x), 1))


def features(state: State, x: Array) -> Array:
    """Returns what the model reads: flat rows, with the shortcuts projected out or dropped."""
    x = state.extra["shortcuts"].remove(jax.lax.collapse(jnp.asarray(x), 1))
    return x[:, state.extra["read"]] if "read" in state.extra else x


def make_solver(
    task: Task,
    unsolved: Callable[[int, Any], dict[str, Any]],
    fit: Callable[[TrainingSet, int], dict[str, Any]],
    predict: Callable[[State, Array], Array],
    threads: ThreadPool,
) -> Solver:
    """Builds a `Solver` that keeps its model in `state.extra`.

    Args:
        task: As in `Solver`.
        unsolved: `unsolved(features, dtype)` returns the first `extra`. An empty array in it may
            take any shape later. Entries for conformal sets, shortcuts and statuses are added.
        fit: `fit(data, seed)` returns the entries of `extra` that solving replaces.
        predict: As in `Solver`.
        threads: The kind of thread pool that `fit` gains from.
    """

    def init(key: PRNGKeyArray, batch: Batch) -> State:
        if not hasattr(batch["x"], "shape"):
            raise ValueError("This method takes one array of features as x, not a pytree.")
        x = jax.lax.collapse(jnp.asarray(batch["x"]), 2)
        if (width := x.shape[-1]) > MAX_FEATURES:
            raise ValueError(f"This method takes at most {MAX_FEATURES:,} features, not {width:,}.")
        extra = unsolved(width, jnp.promote_types(x.dtype, "f"))
        notes = extra.get("notes", {}) | {"statuses": count_statuses()}
        extra |= {"conformal": Conformal(), "shortcuts": Shortcuts(), "notes": notes}
        step, extra = jax.device_put((np.int32(0), extra))
        return State({}, {}, (), {}, step, jax.random.key_data(key), extra)

    def solve(state: State, batch: Batch) -> State:
        data = _training_set(batch, task)
        with limit_threads(data.x.size, threads):
            fitted = fit(data, int(np.asarray(state.key)[-1]))
        before = {name: state.extra[name] for name in fitted}
        typed = jax.tree.map(
            lambda old, new: np.asarray(new, old.dtype if old.size else None), before, fitted
        )
        return state.replace(extra=state.extra | jax.device_put(typed))

    functions: Any = {"predict": predict, "features": features, "children": _child_values}
    return for_any_mesh(Solver(task=task, init=init, solve=solve, **functions))
