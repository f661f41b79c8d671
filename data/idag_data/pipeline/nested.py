"""Inputs that reach the model as they are: one array, or several in dicts, lists and tuples.

A run records their structure, so that the model can check new inputs against it.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError


def map_leaves(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Applies a function to each array of a tree, and to its counterparts in the other trees.

    Mappings, lists and tuples are branches, None is an empty one, and anything else is a leaf.

    Example:
        >>> map_leaves(max, {"a": 1, "b": (5, 2)}, {"a": 3, "b": (4, 4)})
        {'a': 3, 'b': (5, 4)}
    """
    if isinstance(tree, Mapping):
        return {
            key: map_leaves(function, branch, *(other[key] for other in rest))
            for key, branch in tree.items()
        }
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, *group) for group in zip(tree, *rest, strict=True)]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return None if tree is None else function(tree, *rest)


def leaves(tree: Any) -> list[Any]:
    """Lists a tree's arrays, in the order in which `map_leaves` visits them."""
    arrays: list[Any] = []
    map_leaves(arrays.append, tree)
    return arrays


def with_tuples(tree: Any) -> Any:
    """Turns a tree's lists into tuples, as tf.data needs and as JSON does not keep."""
    if isinstance(tree, Mapping):
        return {key: with_tuples(branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = map(with_tuples, tree)
        return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
    return tree


@dataclass(frozen=True, eq=False)
class NestedRows:
    """Holds inputs that reach the model with their structure and types, such as token ids.

    Attributes:
        tree: An array, or arrays in dicts, lists and tuples. Each is [rows, ...].

    Example:
        >>> ids = np.array([[5, 9, 0], [7, 0, 0]])
        >>> rows = NestedRows({"ids": ids, "attention": ids > 0})
        >>> len(rows), rows[1:].tree["ids"].tolist()
        (2, [[7, 0, 0]])
    """

    tree: Any

    def __len__(self) -> int:
        return len(leaves(self.tree)[0])

    def __getitem__(self, rows: Any, /) -> "NestedRows":
        return NestedRows(map_leaves(lambda leaf: leaf[rows], self.tree))


def is_nested(x: Any, rows: int) -> bool:
    """Tests for a mapping, or for a tuple or list of whole arrays rather than of rows."""
    if isinstance(x, Mapping):
        return True
    if not isinstance(x, list | tuple) or len(x) in (0, rows):
        return False
    arrays = [part for part in x if not isinstance(part, Mapping | tuple)]
    whole = all(getattr(part, "shape", ())[:1] == (rows,) for part in arrays)
    return whole and all(is_nested(part, rows) for part in x if isinstance(part, tuple))


def _checked_array(values: Any, source: object) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(
            f"x in {source} must have rows of one length. Pad them to the longest."
        ) from error
    if array.dtype.kind not in "biuf" or not (array.ndim and array.size):
        raise InputError(
            f"Each array of x in {source} must hold numbers, as [rows, ...], not {array.dtype} of "
            f"shape {array.shape}."
        )
    if not np.isfinite(array).all():
        raise InputError(f"x in {source} holds values that are not finite.")
    return array


def _checked_rows(tree: Any, source: object) -> NestedRows:
    if len(lengths := {len(leaf) for leaf in leaves(tree)}) != 1:
        raise InputError(
            f"The arrays of x in {source} must have one number of rows, not {sorted(lengths)}."
        )
    return NestedRows(tree)


def nested_rows(x: Any, rows: int, source: object) -> NestedRows:
    """Reads one array, or arrays in dicts and tuples. A list of whole arrays becomes a tuple."""

    def read(branch: Any) -> Any:
        if not is_nested(branch, rows):
            return _checked_array(branch, source)
        if hasattr(branch, "_fields") or (
            isinstance(branch, Mapping) and not all(isinstance(key, str) for key in branch)
        ):
            raise InputError(f"x in {source} may nest only plain tuples, and dicts with text keys.")
        if isinstance(branch, Mapping):
            return {key: read(branch[key]) for key in sorted(branch)}
        return tuple(map(read, branch))

    return _checked_rows(read(x), source)


def structure_of(tree: Any) -> Any:
    """Replaces each array with its type and row shape, as text such as "int32[16]"."""
    return map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", tree)


def zeros_of(structure: Any, rows: tuple[int, ...]) -> Any:
    """Builds inputs of this structure with the given leading axes. They take no memory."""

    def leaf(text: str) -> NDArray[Any]:
        dtype, _, shape = text.partition("[")
        return np.broadcast_to(np.zeros((), dtype), (*rows, *json.loads(f"[{shape}")))

    return map_leaves(leaf, structure)


def match_structure(structure: Any, x: Any) -> NestedRows:
    """Converts new inputs to the training structure and types. Extra dict keys are ignored."""
    wanted = f"This model takes inputs like {structure}, each with a row for each example"

    def leaf(like: NDArray[Any], values: Any) -> NDArray[Any]:
        array = _checked_array(values, "the inputs")
        if array.shape[1:] != like.shape or (array.dtype.kind == "f" and like.dtype.kind != "f"):
            raise InputError(f"{wanted}, not {array.dtype} of shape {array.shape}.")
        converted = array.astype(like.dtype, copy=False)
        if like.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(f"{wanted}, and some values do not fit {like.dtype}.")
        return converted

    try:
        return _checked_rows(map_leaves(leaf, zeros_of(structure, ()), x), "the inputs")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        actual = f"the keys {list(x)}" if isinstance(x, Mapping) else f"this {type(x).__name__}"
        raise InputError(f"{wanted}, not {actual}.") from error
