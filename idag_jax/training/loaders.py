"""Reads the batches of tf.data, PyTorch and Grain, without importing any of those libraries."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from idag_jax.core.contract import Batch

_TUPLE_KEYS = ("x", "y", "domain")
_NEEDS_NUMBERS = ("x", "y", "mask", "views", "view_mask")


def _is_plain_list(value: Any) -> bool:
    """Tests for Python numbers or strings in lists, as PyTorch collates names."""
    if not (isinstance(value, list | tuple) and value):
        return False
    first = value[0]
    return isinstance(first, str | bytes | int | float | np.generic) or _is_plain_list(first)


def _array(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray | jax.Array):
        return tensor
    if isinstance(tensor, Mapping):  # Such as a tokenizer's output, which JAX takes for a leaf.
        return as_arrays(dict(tensor))
    if hasattr(tensor, "detach"):  # PyTorch's may be on a GPU, or of a type that NumPy lacks.
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def as_arrays(tree: Any) -> Any:
    """Converts the tensors in a pytree to NumPy arrays. JAX arrays stay on their devices."""
    if isinstance(tree, np.ndarray):
        return tree
    return jax.tree.map(_array, tree, is_leaf=_is_plain_list)


def _is_numeric(tree: Any) -> bool:
    return all(
        getattr(leaf.dtype, "kind", "") not in tuple("OSUT") for leaf in jax.tree.leaves(tree)
    )


def as_batch(item: Any) -> dict[str, Any]:
    """Turns a loader's dict, `(x, y)` or `(x, y, domain)` into a dict of arrays.

    Text other than the `domain`, such as file names, is left out.
    """
    if isinstance(item, tuple) and {"x", "y"} <= set(getattr(item, "_fields", ())):
        item = item._asdict()  # type: ignore[attr-defined]
    if isinstance(item, list | tuple) and len(item) in (2, 3):
        item = dict(zip(_TUPLE_KEYS, item, strict=False))
    if not isinstance(item, Mapping):
        size = f" of {len(item)}" if isinstance(item, list | tuple) else ""
        raise ValueError(
            "A batch must be a dict with x and y, or (x, y), or (x, y, domain), not a "
            f"{type(item).__name__}{size}. To give one batch, put it in a list."
        )
    batch = {}
    for name, value in item.items():
        arrays = as_arrays(value)
        if value is not None and (name == "domain" or _is_numeric(arrays)):
            batch[name] = arrays
        elif value is not None and name in _NEEDS_NUMBERS:
            raise ValueError(
                f"A batch's {name} must hold numbers in rows of one length, not text or objects."
            )
    if labels := jax.tree.leaves(batch.get("y")):
        if not labels[0].ndim:
            raise ValueError(
                "The loader gives single examples. Batch them first, as with .batch(32) or "
                "DataLoader(batch_size=32)."
            )
        if labels[0].dtype == bool:
            batch["y"] = jax.tree.map(lambda y: y.astype(np.int32), batch["y"])
    return batch


def without_names(batch: dict[str, Any]) -> Batch:
    """Drops a `domain` of text, which a batch with a domain axis does not need."""
    if "domain" in batch and not _is_numeric(batch["domain"]):
        del batch["domain"]
    return batch


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """Starts a pass over a loader. tf.data is asked for NumPy arrays, which saves a copy."""
    as_numpy = getattr(loader, "as_numpy_iterator", None)
    return iter(as_numpy() if as_numpy else loader)


def peek(items: Iterator[Any]) -> tuple[Batch | None, Iterator[Any]]:
    """Returns the first item as a batch, if there is one, and an iterator that still has it."""
    for first in items:
        return as_batch(first), itertools.chain([first], items)
    return None, items
