"""What the algorithms share that are solved on all the training rows at once, and take no steps."""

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
from idag_jax.solvers.linear.solver import Rows
from idag_jax.solvers.shortcuts import Shortcuts, child_values, without_children


def _rows(batch: Batch, task: Task) -> Rows:
    """Flattens a [batch, domain, ...] batch, and leaves out its padding."""
    mask = np.asarray(batch.get("mask", np.ones(batch["x"].shape[:2])), bool)
    x = np.asarray(batch["x"])[mask].reshape(mask.sum(), -1)
    kind = int if isinstance(task, Classification) else float
    y = np.asarray(batch["y"])[mask].ravel().astype(kind)
    views = []
    for index in range(batch["views"].shape[2] if "views" in batch else 0):
        present = np.asarray(batch.get("view_mask", np.ones(batch["views"].shape[:3])), bool)
        own = np.flatnonzero(present[:, :, index][mask])
        views.append(
            (own, np.asarray(batch["views"])[:, :, index][mask][own].reshape(-1, x.shape[1]))
        )
    domain = np.asarray(batch["domain"])[mask] if "domain" in batch else np.nonzero(mask)[1]
    domain = np.unique(domain, return_inverse=True)[1]
    return Rows(x, y, domain, tuple(view for view in views if len(view[0])))


def solved(
    task: Task,
    blank: Callable[[int, Any], dict[str, Any]],
    find: Callable[[Rows, int], dict[str, Any]],
    predict: Callable[[State, Array], Array],
    features: Callable[[State, Array], Array] = without_children,
    finds_children: bool = True,
) -> Solver:
    """Builds an algorithm whose `solve` puts what `find(rows, seed)` gives into `state.extra`.

    `blank(features, dtype)` is the first `extra`. An empty array in it may take any shape later.
    """

    def init(key: PRNGKeyArray, batch: Batch) -> State:
        if not hasattr(batch["x"], "shape"):
            raise ValueError("This method takes one array of features as x, not a pytree.")
        x = jax.lax.collapse(jnp.asarray(batch["x"]), 2)
        if x.shape[-1] > MAX_FEATURES:
            raise ValueError(
                f"This method takes at most {MAX_FEATURES:,} features, not {x.shape[-1]:,}."
            )
        extra = blank(x.shape[-1], jnp.promote_types(x.dtype, "f"))
        extra |= {"conformal": Conformal(), "shortcuts": Shortcuts()}
        step, extra = jnp.zeros((), jnp.int32), jax.tree.map(jnp.asarray, extra)
        return State({}, {}, (), {}, step, jax.random.key_data(key), extra)

    def solve(state: State, batch: Batch) -> State:
        found = find(_rows(batch, task), int(np.asarray(state.key)[-1]))
        blanks = {name: state.extra[name] for name in found}
        typed = jax.tree.map(
            lambda old, new: np.asarray(new, old.dtype if old.size else None), blanks, found
        )
        return state.replace(extra=state.extra | jax.device_put(typed))

    children = child_values if finds_children else None
    return for_any_mesh(
        Solver(
            task=task, init=init, solve=solve, predict=predict, features=features, children=children
        )
    )
