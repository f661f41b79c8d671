"""Batches that visit every example once, in order and unaugmented."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Examples, Rows
from idag_data.errors import InputError
from idag_data.images.files import ImageFiles
from idag_data.pipeline.nested import NestedRows, leaves, map_leaves
from idag_data.tables.formats import TableRows

Batch = dict[str, Any]

_VALUES_PER_BATCH = 16 * 224 * 224 * 3
_MAX_ROWS_PER_BATCH = 256


def as_floats(x: NDArray[Any]) -> NDArray[np.float32]:
    """Converts to float32, and bytes to values from 0 to 1."""
    return x * np.float32(1 / 255) if x.dtype == np.uint8 else x.astype(np.float32)


def as_array(x: Rows) -> NDArray[Any]:
    """Returns an array or image files as one array. A table that is not encoded is an error."""
    if isinstance(x, TableRows):
        raise InputError("A table must be encoded first: see idag_data.fit_encoding.")
    return x.pixels() if isinstance(x, ImageFiles) else np.asarray(x)


def as_tree(x: Rows) -> Any:
    """Returns the inputs as a tree of arrays, of the types in which they are stored."""
    return map_leaves(np.asarray, x.tree) if isinstance(x, NestedRows) else as_array(x)


def _default_batch_size(x: Rows) -> int:
    values = sum(leaf.size for leaf in leaves(as_tree(x[:1])))
    fitting = _VALUES_PER_BATCH // max(values, 1)
    return min(max(fitting, 1), _MAX_ROWS_PER_BATCH)


def stored_batches(x: Rows, batch_size: int | None = None, scale: int = 1) -> Iterator[Any]:
    """Yields every input once, in order and unaugmented, with pixels still as bytes.

    The default batch size is smaller for large inputs, and is multiplied by `scale`.
    """
    if len(x):
        batch_size = batch_size or scale * _default_batch_size(x)
        for start in range(0, len(x), batch_size):
            values = as_tree(x[start : start + batch_size])
            as_stored = isinstance(x, NestedRows) or values.dtype == np.uint8
            yield values if as_stored else as_floats(values)


def input_batches(x: Rows, batch_size: int | None = None) -> Iterator[Any]:
    """Yields `stored_batches` with pixels scaled to floats, as a model takes them."""
    batches = stored_batches(x, batch_size)
    return batches if isinstance(x, NestedRows) else map(as_floats, batches)


def evaluation_batches(examples: Examples, batch_size: int | None = None) -> Iterator[Batch]:
    """Yields one domain's examples once, in order and unaugmented, for `idag_jax.evaluate`.

    Args:
        examples: The examples. A table's must be encoded first, with `fit_encoding`.
        batch_size: The number of rows in a batch. By default up to 256, and fewer of large inputs.

    Yields:
        Batches with `x`, [rows, ...] in float32, and `y`, [rows]. The last may be short.
        `NestedRows` keep their structure and types.

    Example:
        >>> examples = idag_data.Examples(np.zeros((8, 5)), np.arange(8) % 2)
        >>> [batch["x"].shape for batch in idag_data.evaluation_batches(examples, 6)]
        [(6, 5), (2, 5)]
    """
    start = 0
    for x in input_batches(examples.x, batch_size):
        stop = start + len(leaves(x)[0])
        yield {"x": x, "y": examples.y[start:stop]}
        start = stop


def _with_views(examples: Examples, size: int, count: int) -> Iterator[Batch]:
    """Adds `count` views to each of `evaluation_batches`. Those that it lacks are zeros."""
    read = as_tree if isinstance(examples.x, NestedRows) else lambda x: as_floats(as_array(x))
    for number, batch in enumerate(evaluation_batches(examples, size)):
        if count:
            rows = number * size + np.arange(len(batch["y"]))
            views = [read(view[rows]) for view in list(examples.views.values())[:count]]
            views += [map_leaves(np.zeros_like, batch["x"])] * (count - len(views))
            batch["views"] = map_leaves(lambda *arrays: np.stack(arrays, axis=1), *views)
            batch["view_mask"] = examples.views_present(count, rows)
        yield batch


def _stack_padded(size: int, *columns: NDArray[Any]) -> NDArray[Any]:
    """Stacks each domain's rows as [size, domain, ...], padded with zeros."""
    stacked = np.zeros((size, len(columns), *columns[0].shape[1:]), columns[0].dtype)
    for domain, column in enumerate(columns):
        stacked[: len(column), domain] = column
    return stacked


def full_pass(
    domains: Mapping[str, Examples], multiple_of: int = 1, views: bool = False
) -> Iterator[Batch]:
    """Yields the examples of all domains once, unaugmented, for `idag_jax.fit(full_pass=...)`.

    Args:
        domains: Each domain's `Examples`, such as `Split.train`.
        multiple_of: The batch size is a multiple of this, such as the number of devices.
        views: Whether to add the examples' `views` and `view_mask` too.

    Yields:
        Batches of one size, with `x`, [batch, domain, ...], and `y` and `mask`, [batch, domain].
        The mask is False for padding.

    Example:
        >>> examples = idag_data.Examples(np.zeros((8, 5)), np.arange(8) % 2)
        >>> (only,) = idag_data.full_pass({"a": examples, "b": examples.take(slice(3))})
        >>> only["mask"].sum(0).tolist()
        [8, 3]
    """
    parts = list(domains.values())
    size = max(_default_batch_size(max(parts, key=len).x) // multiple_of, 1) * multiple_of
    count = max(len(part.views) for part in parts) if views else 0
    for batches in itertools.zip_longest(*(_with_views(part, size, count) for part in parts)):
        no_rows = map_leaves(lambda leaf: np.asarray(leaf)[:0], next(filter(None, batches)))
        columns = [map_leaves(np.asarray, part or no_rows) for part in batches]
        masked = [column | {"mask": np.ones(len(column["y"]), bool)} for column in columns]
        yield map_leaves(functools.partial(_stack_padded, size), *masked)
