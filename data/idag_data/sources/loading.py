"""Loads a `Dataset` from a name, a path, a data frame or arrays."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from idag_data.dataset import Dataset
from idag_data.errors import InputError, choose, fold
from idag_data.options import Options
from idag_data.sources import digit_sets
from idag_data.sources.arrays import load_arrays, load_npz
from idag_data.sources.camera_traps import load_terra_incognita
from idag_data.sources.folders import BENCHMARKS, load_benchmark, load_folder
from idag_data.sources.listing import is_listing, listing_dataset
from idag_data.sources.mnist import load_bundled_digits, load_mnist
from idag_data.sources.tfds_source import load_tfds
from idag_data.sources.wilds import load_camelyon17, load_waterbirds
from idag_data.tables.cells import Kind
from idag_data.tables.reader import SUFFIXES, read_frame
from idag_data.tables.source import read_cells, table_dataset

_FROM_MNIST: dict[str, Callable[..., Dataset]] = {
    "colored-mnist": digit_sets.colored,
    "palette-mnist": digit_sets.palette,
    "rotated-mnist": digit_sets.rotated,
}
_FROM_BUNDLED_DIGITS: dict[str, Callable[..., Dataset]] = {
    "colored-digits": functools.partial(digit_sets.colored, few=True),
    "palette-digits": digit_sets.palette,
}
DIGIT_SETS = (*_FROM_MNIST, *_FROM_BUNDLED_DIGITS)
IMAGE_SETS: dict[str, Callable[[Options, bool], Dataset]] = {
    **{name: functools.partial(load_benchmark, name) for name in BENCHMARKS},
    "terra-incognita": load_terra_incognita,
    "camelyon17": load_camelyon17,
    "waterbirds": load_waterbirds,
}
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


def _digit_set(name: str, options: Options) -> Dataset:
    if options.positive or options.task == "regression":
        raise InputError(f"{name} has its own classes, so --positive and --task do not apply.")
    rng = np.random.default_rng(options.seed)
    if name in _FROM_BUNDLED_DIGITS:
        return _FROM_BUNDLED_DIGITS[name](load_bundled_digits(), rng)
    folder = None if options.data_dir is None else Path(options.data_dir).expanduser()
    return _FROM_MNIST[name](load_mnist(folder), rng)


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
    kinds: Mapping[str, Kind] | None,
    notices: list[str],
) -> Dataset:
    """A trained model settles which it is: one that has no columns takes images."""
    source, folder = path or "The table", path.parent if path else Path()
    if is_listing(frame, folder, options, notices) if kinds is None else not kinds:
        return listing_dataset(frame, source, folder, options, kinds is None, notices)
    return table_dataset(frame, source, options, kinds, notices)


def _in_memory(data: Any, options: Options, kinds: Mapping[str, Kind] | None) -> Dataset:
    if isinstance(data, Mapping) and not options.label:
        if kinds is None and not any(isinstance(each, pd.DataFrame) for each in data.values()):
            _refuse_table_options(options, "a mapping of arrays")
        return load_arrays(data, "the arrays", options, kinds is None, kinds)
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
    return _table_or_listing(read_frame(frame, "The table"), None, options, kinds, [])


def read_source(data: Source, options: Options, kinds: Mapping[str, Kind] | None = None) -> Dataset:
    """Reads any source. For a trained model, `kinds` gives its columns (none for images)."""
    dataset = _read(data, options, kinds)
    is_named = isinstance(data, str | os.PathLike) and set_name(os.fspath(data), options)
    keeps_copies = bool(is_named) or options.as_released
    return dataclasses.replace(dataset, keeps_copies=keeps_copies, as_released=options.as_released)


def _read(data: Source, options: Options, kinds: Mapping[str, Kind] | None) -> Dataset:
    if not isinstance(data, str | os.PathLike):
        return _in_memory(data, options, kinds)
    data = os.fspath(data)
    name, path, training = set_name(data, options), Path(data).expanduser(), kinds is None
    if data.startswith("tfds:"):
        return load_tfds(data.removeprefix("tfds:"), options, kinds)
    if not name and path.is_file() and path.suffix.lower() in SUFFIXES:
        notices: list[str] = []
        frame = read_cells(path, options, kinds, notices)
        return _table_or_listing(frame, path, options, kinds, notices)
    if training:
        _refuse_table_options(options, data)
    if name:
        load_set = IMAGE_SETS.get(name)
        return load_set(options, training) if load_set else _digit_set(name, options)
    if path.is_dir():
        return load_folder(path, options, training)
    if path.suffix.lower() == ".npz":
        return load_npz(path, options, training)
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
