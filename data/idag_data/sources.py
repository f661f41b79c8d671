"""From what a user calls the data to a `Dataset`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from idag_data import digit_sets
from idag_data.arrays import load_npz
from idag_data.dataset import Dataset
from idag_data.errors import InputError, choose, fold
from idag_data.folders import BENCHMARKS, load_benchmark, load_folder
from idag_data.mnist import load_bundled_digits, load_mnist
from idag_data.options import Options
from idag_data.tables.cells import Kind
from idag_data.tables.reader import SUFFIXES
from idag_data.tables.source import load_table
from idag_data.tfds_source import load_tfds

_FROM_MNIST = {
    "colored-mnist": digit_sets.colored,
    "palette-mnist": digit_sets.palette,
    "rotated-mnist": digit_sets.rotated,
}
DIGIT_SETS = (*_FROM_MNIST, "palette-digits")
NAMES = (*DIGIT_SETS, *BENCHMARKS)


def set_name(data: str, options: Options) -> str | None:
    """The named set that `data` means, or None for a path or `tfds:NAME`.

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
    if name == "palette-digits":
        return digit_sets.palette(load_bundled_digits(), rng)
    folder = None if options.data_dir is None else Path(options.data_dir).expanduser()
    return _FROM_MNIST[name](load_mnist(folder), rng)


def read_source(data: str, options: Options, kinds: Mapping[str, Kind] | None = None) -> Dataset:
    """`kinds` is given when the data is for a trained model: its columns, or none for images."""
    name, path, training = set_name(data, options), Path(data).expanduser(), kinds is None
    if data.startswith("tfds:"):
        return load_tfds(data.removeprefix("tfds:"), options, kinds)
    if not name and path.is_file() and path.suffix.lower() in SUFFIXES:
        return load_table(path, options, kinds)
    for key in ("label", "domain", "ignore", "categorical", "missing"):
        if training and getattr(options, key):
            raise InputError(
                f"--{key} is for tables, and {data} is not one ({', '.join(SUFFIXES)})."
            )
    if name:
        benchmark = name in BENCHMARKS
        return load_benchmark(name, options, training) if benchmark else _digit_set(name, options)
    if path.is_dir():
        return load_folder(path, options, training)
    if path.suffix.lower() == ".npz":
        return load_npz(path, options, training)
    raise InputError(f"{path} is not a folder, an .npz or a table ({', '.join(SUFFIXES)}).")


def load(data: str | Path, **options: Any) -> Dataset:
    """Loads a named set, `tfds:NAME`, a folder of images, a table or an `.npz`.

    The keywords are the fields of `idag_data.options.Options`.
    """
    for key in ("positive", "ignore", "categorical", "missing"):
        if isinstance(options.get(key), str):
            options[key] = (options[key],)
    return read_source(str(data), Options(**options))
