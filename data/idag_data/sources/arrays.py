"""Arrays `x`, `y` and, optionally, `domain`, in an `.npz` or in a mapping."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Rows
from idag_data.errors import InputError, fold, listed
from idag_data.options import EDITION, Options
from idag_data.pipeline.nested import is_nested, nested_rows
from idag_data.tables.cells import Cells
from idag_data.tables.formats import KnownColumns, TableRows
from idag_data.tables.identifiers import identifier_notice, identifiers
from idag_data.tables.labels import build_dataset
from idag_data.tables.parts import read_parts, table_split_columns
from idag_data.tables.reader import MAX_COLUMNS, check_unpacked_size, read_frame
from idag_data.tables.source import (
    ONLY_DOMAIN,
    feature_columns,
    known_columns,
    read_label,
)

MAX_NPZ_BYTES = 8 * 2**30

_KEYS: Sequence[str] = ("x", "y", "domain")


def read_npz(path: Path, *needed: str) -> dict[str, NDArray[Any]]:
    """Reads `x`, `y` and `domain` from an `.npz`, which must have the `needed` ones."""
    try:
        with np.load(path, allow_pickle=False) as file:
            names = {fold(name): name for name in file.files}
            wanted = [m for m in file.zip.infolist() if fold(Path(m.filename).stem) in _KEYS]
            check_unpacked_size(path, wanted, MAX_NPZ_BYTES)
            arrays = {key: file[name] for key, name in names.items() if key in _KEYS}
    except InputError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each fail in their own way.
        raise InputError(
            f"{path} is not an .npz of plain arrays ({error}). Save text with .astype(str)."
        ) from error
    if absent := [name for name in needed if name not in arrays]:
        raise InputError(f"{path} lacks the array {absent[0]}. It has: {listed(names.values())}.")
    return arrays


def as_rows(x: NDArray[Any], source: object, keep_integers: bool = False) -> Rows:
    """Checks an array `x`. Vectors become a table of x0, x1, …, and images get channels last."""
    if keep_integers and x.dtype.kind in "iu" and 1 <= x.ndim <= 2:
        return nested_rows(x, len(x), source)
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise InputError(
            f"x in {source} must hold numbers, as [rows, features] or [rows, height, width, "
            f"channels], not {x.dtype} of shape {x.shape}."
        )
    if np.isinf(x).any() or (x.ndim > 2 and np.isnan(x).any()):
        raise InputError(f"x in {source} holds values that are not finite.")
    if x.ndim == 2 and x.shape[1] > MAX_COLUMNS:
        raise InputError(
            f"x in {source} has {x.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}."
        )
    if x.ndim <= 2:
        frame = pd.DataFrame(x.reshape(len(x), -1).astype(float), index=range(1, len(x) + 1))
        return TableRows(frame.add_prefix("x"))
    if x.ndim == 3:
        return x[..., None]
    return np.moveaxis(x, 1, -1) if x.shape[1] <= 4 < x.shape[3] else x


def _array(values: Any, name: str, source: object) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} in {source} must have rows of one length.") from error


def _without_identifiers(x: TableRows, options: Options) -> tuple[TableRows, list[str]]:
    """Blanks an array's identifier columns, so that the others keep their positions."""
    names = [name for name in identifiers(x.frame) if name not in map(fold, options.keep)]
    if len(names) == x.frame.shape[1]:
        return x, []
    blanked = x.frame.assign(**dict.fromkeys(names, np.nan))
    return TableRows(blanked), list(map(identifier_notice, names))


def load_arrays(
    data: Mapping[str, Any],
    source: object,
    options: Options,
    training: bool,
    known: KnownColumns | None = None,
) -> Dataset:
    """Builds a data set from arrays. If `x` is a data frame, its columns keep their kinds.

    Of such a frame, a trained model reads its `known` columns.
    """
    arrays = {fold(str(name)): values for name, values in data.items() if values is not None}
    if absent := [name for name in ("x", "y") if name not in arrays]:
        raise InputError(f"There is no {absent[0]} in {source}, only: {listed(data)}.")
    x: Rows
    parts = None
    if isinstance(arrays["x"], pd.DataFrame):
        table = Cells(read_frame(arrays["x"], "x"), "x", options)
        splits = table_split_columns(table, options, known or ())
        if known:
            x, notices = known_columns(table.frame, "x", known, options), list[str]()
        else:
            x, notices = feature_columns(table, options, *splits)
        parts = read_parts(table, options, notices, splits)
    elif is_nested(arrays["x"], count := _array(arrays["y"], "y", source).size):
        x, notices = nested_rows(arrays["x"], count, source), []
    else:
        x, notices = as_rows(_array(arrays["x"], "x", source), source, options.keep_integers), []
        if training and isinstance(x, TableRows) and options.edition == EDITION:
            x, notices = _without_identifiers(x, options)
    if isinstance(x, TableRows):
        x = replace(x, edition=options.edition)
    columns = {}
    for name in (key for key in ("y", "domain") if key in arrays):
        values = _array(arrays[name], name, source)
        if values.size != len(x):
            raise InputError(
                f"{name} in {source} must have one value for each of x's {len(x):,} rows, "
                f"not shape {values.shape}."
            )
        columns[name] = (values.astype(str) if values.dtype.kind == "S" else values).ravel()
    options = replace(options, label="y", missing=())
    cells = Cells(pd.DataFrame({"domain": ONLY_DOMAIN} | columns), source, options)
    labels, numbers = read_label(cells, "y", options)
    domains = cells.text("domain")
    return build_dataset(x, labels, domains, options, training, notices, numbers, parts)
