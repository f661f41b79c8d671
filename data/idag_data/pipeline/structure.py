"""Reads a user's nested inputs, and records their structure so that a model can check new ones."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError
from idag_data.pipeline.nested import NestedRows, leaves, map_leaves


def is_nested(x: Any, rows: int) -> bool:
    """Tests for a mapping, or for a tuple or list of whole arrays as opposed to one of rows."""
    if isinstance(x, Mapping):
        return True
    if not isinstance(x, list | tuple) or len(x) in (0, rows):
        return False
    arrays = [part for part in x if not isinstance(part, Mapping | tuple)]
    whole = all(getattr(part, "shape", ())[:1] == (rows,) for part in arrays)
    return whole and all(is_nested(part, rows) for part in x if isinstance(part, tuple))


def _leaf(values: Any, source: object) -> NDArray[Any]:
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


def _rows(tree: Any, source: object) -> NestedRows:
    if len(lengths := {len(leaf) for leaf in leaves(tree)}) != 1:
        raise InputError(
            f"The arrays of x in {source} must have one number of rows, not {sorted(lengths)}."
        )
    return NestedRows(tree)


def nested_rows(x: Any, rows: int, source: object) -> NestedRows:
    """Reads one array, or arrays in dicts and tuples. A list of whole arrays becomes a tuple."""

    def read(branch: Any) -> Any:
        if not is_nested(branch, rows):
            return _leaf(branch, source)
        if hasattr(branch, "_fields") or (
            isinstance(branch, Mapping) and not all(isinstance(key, str) for key in branch)
        ):
            raise InputError(f"x in {source} may nest only plain tuples, and dicts with text keys.")
        if isinstance(branch, Mapping):
            return {key: read(branch[key]) for key in sorted(branch)}
        return tuple(map(read, branch))

    return _rows(read(x), source)


def structure_of(tree: Any) -> Any:
    """Puts its type and one row's shape in each array's place, as text such as "int32[16]"."""
    return map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", tree)


def from_json(structure: Any) -> Any:
    """Restores a structure's tuples, which JSON stores as lists."""
    if isinstance(structure, dict):
        return {key: from_json(branch) for key, branch in structure.items()}
    return tuple(map(from_json, structure)) if isinstance(structure, list) else structure


def zeros(structure: Any, rows: tuple[int, ...]) -> Any:
    """Builds inputs of this structure with the given leading axes. They take no memory."""

    def leaf(text: str) -> NDArray[Any]:
        dtype, _, shape = text.partition("[")
        return np.broadcast_to(np.zeros((), dtype), (*rows, *json.loads(f"[{shape}")))

    return map_leaves(leaf, structure)


def matched(structure: Any, x: Any) -> NestedRows:
    """Reads new inputs as the structure and types of training. A dict may have further keys."""
    wanted = f"This model takes inputs like {structure}, each with a row for each example"

    def leaf(like: NDArray[Any], values: Any) -> NDArray[Any]:
        array = _leaf(values, "the inputs")
        if array.shape[1:] != like.shape or (array.dtype.kind == "f" and like.dtype.kind != "f"):
            raise InputError(f"{wanted}, not {array.dtype} of shape {array.shape}.")
        converted = array.astype(like.dtype, copy=False)
        if like.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(f"{wanted}, and some values do not fit {like.dtype}.")
        return converted

    try:
        return _rows(map_leaves(leaf, zeros(structure, ()), x), "the inputs")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        given = f"the keys {list(x)}" if isinstance(x, Mapping) else f"this {type(x).__name__}"
        raise InputError(f"{wanted}, not {given}.") from error
