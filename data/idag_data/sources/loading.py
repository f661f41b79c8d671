"""Loads a `Dataset` from a name, a path, a data frame or arrays."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from idag_data.dataset import Dataset
from idag_data.errors import InputError, choose, fold
from idag_data.options import Options
from idag_data.sources.arrays import load_arrays, read_npz
from idag_data.sources.digit_sets import DIGIT_SETS, load_digit_set
from idag_data.sources.folders import load_folder
from idag_data.sources.image_sets import IMAGE_SETS
from idag_data.sources.listing import is_listing, listing_dataset
from idag_data.sources.tfds_source import load_tfds
from idag_data.tables.formats import KnownColumns
from idag_data.tables.reader import SUFFIXES, read_frame
from idag_data.tables.source import read_cells, table_dataset

NAMES = (*DIGIT_SETS, *IMAGE_SETS)

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]


def set_name(data: str, options: Options) -> str | None:
    """Returns the named set that `data` means, or None for a path or `tfds:NAME`.

    A folder that is called like a set is taken as a folder, unless there is a `data_dir`.
    """
    path = Path(data).expanduser()
    if data in DIGIT_SETS or (options.data_dir and fold(data) in NAMES):
        return fold(data)
    if data.startswith("tfds:") or (data and path.exists()):
        return None
    if path.suffix or path.name != data:
        raise InputError(f"There is no file or folder {data}.")
    return choose(data, NAMES, "data set or folder")


def _refuse_table_options(options: Options, what: str) -> None:
    for key in ("label", "domain", "ignore", "categorical", "missing", "sheet"):
        if getattr(options, key):
            raise InputError(
                f"--{key} is for tables, and {what} is not one ({', '.join(SUFFIXES)})."
            )


def _table_or_listing(
    frame: pd.DataFrame,
    path: Path | None,
    options: Options,
    known: KnownColumns | None,
    notices: list[str],
) -> Dataset:
    """Loads a table of features or a listing of images. A model with no columns takes images."""
    source, folder = path or "The table", path.parent if path else Path()
    if is_listing(frame, folder, options, notices) if known is None else not known:
        return listing_dataset(frame, source, folder, options, known is None, notices)
    return table_dataset(frame, source, options, known, notices)


def _in_memory(data: Any, options: Options, known: KnownColumns | None) -> Dataset:
    if isinstance(data, Mapping) and not options.label:
        if known is None and not any(isinstance(value, pd.DataFrame) for value in data.values()):
            _refuse_table_options(options, "a mapping of arrays")
        return load_arrays(data, "the arrays", options, known is None, known)
    if not isinstance(data, pd.DataFrame | Mapping):
        raise InputError(
            "The data must be a name, a path, a pandas data frame, or arrays as "
            f"{{'x': ..., 'y': ..., 'domain': ...}}, not {type(data).__name__}."
        )
    try:
        frame = pd.DataFrame(data)
    except ValueError as error:
        raise InputError(
            f"With a label named, the mapping must hold columns of one length ({error}). "
            "Arrays x, y and domain need no label."
        ) from error
    return _table_or_listing(read_frame(frame, "The table"), None, options, known, [])


def read_source(data: Source, options: Options, known: KnownColumns | None = None) -> Dataset:
    """Reads any source. For a trained model, `known` holds its columns (none for images)."""
    dataset = _read(data, options, known)
    is_named = isinstance(data, str | os.PathLike) and set_name(os.fspath(data), options)
    keeps_copies = bool(is_named) or options.as_released
    return dataclasses.replace(dataset, keeps_copies=keeps_copies, as_released=options.as_released)


def _read(data: Source, options: Options, known: KnownColumns | None) -> Dataset:
    if not isinstance(data, str | os.PathLike):
        return _in_memory(data, options, known)
    data = os.fspath(data)
    name, path, training = set_name(data, options), Path(data).expanduser(), known is None
    if data.startswith("tfds:"):
        return load_tfds(data.removeprefix("tfds:"), options, known)
    if not name and path.is_file() and path.suffix.lower() in SUFFIXES:
        notices: list[str] = []
        frame = read_cells(path, options, known, notices)
        return _table_or_listing(frame, path, options, known, notices)
    if training:
        _refuse_table_options(options, data)
    if name:
        load_set = IMAGE_SETS.get(name)
        return load_set(options, training) if load_set else load_digit_set(name, options)
    if path.is_dir():
        return load_folder(path, options, training)
    if path.suffix.lower() == ".npz":
        return load_arrays(read_npz(path, "x", "y"), path, options, training)
    raise InputError(f"{path} is not a folder, an .npz or a table ({', '.join(SUFFIXES)}).")


def load(data: Source, **options: Any) -> Dataset:
    """Loads labelled data and groups it by domain.

    Args:
        data: The name of a built-in set, `tfds:NAME`, a folder of images, a table's file, an
            `.npz`, a pandas data frame, or a mapping of arrays `x`, `y` and `domain`. A table or
            a data frame may list image files. `x` may be a dict of arrays, which keep their types.
        **options: The fields of `idag_data.options.Options`, such as `label` and `domain`.

    Returns:
        A `Dataset`.

    Raises:
        InputError: If the data cannot be read with these options.

    Example:
        >>> dataset = idag_data.load(patients, label="ill", domain="site")
        >>> sum(len(examples) for examples in dataset.domains.values())
        300
    """
    for key in ("positive", "ignore", "keep", "categorical", "missing"):
        if isinstance(options.get(key), str):
            options[key] = (options[key],)
        elif options.get(key) is not None:
            options[key] = tuple(map(str, options[key]))
    for key in ("label", "domain", "sheet", "image_column"):
        if isinstance(options.get(key), int):  # A data frame's columns may be numbered.
            options[key] = str(options[key])
    return read_source(data, Options(**options))
