"""Checks and reshapes a batch, whose `x` is an array or any pytree of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from idag_jax.core.contract import Batch, Inputs
from idag_jax.core.tasks import Classification, Task


def as_arrays(x: Inputs) -> Inputs:
    """Converts each leaf to a JAX array. A list of plain numbers is one array."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list | tuple) and all(map(_is_number, jax.tree.leaves(node)))

    return jax.tree.map(jnp.asarray, x, is_leaf=is_numbers)


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float)


def leading_shape(x: Inputs, axes: int = 2) -> tuple[int, ...]:
    """Returns the lengths of the first axes, which all the leaves share."""
    return jax.tree.leaves(x)[0].shape[:axes]


def is_vectors(x: Inputs) -> bool:
    """Tests whether [rows, ...] inputs are one matrix of measurements, as opposed to token ids."""
    return hasattr(x, "ndim") and x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.floating)


def flat_rows(x: Inputs) -> Inputs:
    """Turns [batch, domain, ...] into [rows, ...]."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), x)


def where_rows(condition: Array, chosen: Array, other: Array | int) -> Array:
    """`jnp.where`, with a condition on the leading axes."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, chosen.ndim)), chosen, other)


def check_batch(batch: Batch, task: Task, num_domains: int | None) -> None:
    """Refuses a training batch whose keys, shapes or labels do not fit the task."""
    if "x" not in batch or "y" not in batch:
        raise ValueError(f"A training batch needs 'x' and 'y', but has {sorted(batch)}.")
    x, y = batch["x"], batch["y"]
    rows, leaves = leading_shape(x), jax.tree.leaves(x)
    y_shapes = [rows] if isinstance(task, Classification) else [rows, (*rows, 1)]
    aligned = all(leaf.shape[:2] == rows for leaf in leaves)
    if max(leaf.ndim for leaf in leaves) < 3 or not aligned or y.shape not in y_shapes:
        raise ValueError(
            "x must be [batch, domain, ...] and y [batch, domain], not "
            f"{jax.tree.map(jnp.shape, x)} and {y.shape}. "
            "With one domain, add the axis: x[:, None]."
        )
    if num_domains not in (None, rows[1]):
        raise ValueError(f"num_domains is {num_domains}, but axis 1 of the batch has {rows[1]}.")
    if isinstance(task, Classification) and not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(f"Class labels must be integers, not {y.dtype}.")


def check_labels(task: Task, batch: Batch) -> Batch:
    """Refuses a label that is not a class, in a batch on the host. On a device its loss is NaN."""
    y = batch.get("y")
    if isinstance(task, Classification) and isinstance(y, np.ndarray) and y.dtype.kind in "iu":
        last = task.num_classes - 1
        invalid = y[((y < 0) | (y > last)) & np.asarray(batch.get("mask", True), bool)]
        if invalid.size:
            raise ValueError(
                f"There is a label {invalid[0]}, but the classes are 0 to {last}. Number them "
                "from 0, and leave out or mask the rows that have no label."
            )
    return batch


def _stand_ins(mask: Bool[Array, "batch domain"]) -> Array:
    """Returns the row that each flat row copies: itself or, for padding, the real rows in turn."""
    real = mask.ravel()
    turn = (jnp.cumsum(~real) - 1) % jnp.maximum(real.sum(), 1)
    return jnp.where(real, jnp.arange(real.size), jnp.argsort(~real, stable=True)[turn])


def with_mask(batch: Batch) -> dict[str, Any]:
    """Adds `mask` if absent, and replaces the padding's inputs with those of real rows.

    A NaN in the padding then reaches no gradient, and batch norm sees only real examples.
    """
    arrays = {name: as_arrays(value) for name, value in batch.items()}
    if "mask" not in arrays:
        return arrays | {"mask": jnp.ones(leading_shape(arrays["x"]), bool)}
    mask = arrays["mask"].astype(bool)
    sources = _stand_ins(mask)

    def filled(leaf: Array) -> Array:
        return flat_rows(where_rows(mask, leaf, jnp.zeros_like(leaf)))[sources].reshape(leaf.shape)

    x, y = jax.tree.map(filled, arrays["x"]), where_rows(mask, arrays["y"], 0)
    return arrays | {"x": x, "y": y, "mask": mask}
