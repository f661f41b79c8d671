"""An `.npz` with `x`, `y` and, optionally, `domain`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Rows
from idag_data.errors import InputError, fold, listed
from idag_data.labels import labelled
from idag_data.options import Options
from idag_data.tables.cells import Cells
from idag_data.tables.source import ONLY_DOMAIN, TableRows

_KEYS: Sequence[str] = ("x", "y", "domain")


def read_npz(path: Path, *needed: str) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            names = {fold(name): name for name in file.files}
            arrays = {key: file[name] for key, name in names.items() if key in _KEYS}
    except Exception as error:  # NumPy, zipfile and zlib each fail in their own way.
        raise InputError(
            f"{path} is not an .npz of plain arrays ({error}). Save text with .astype(str)."
        ) from error
    if absent := [name for name in needed if name not in arrays]:
        raise InputError(f"{path} lacks the array {absent[0]}. It has: {listed(names.values())}.")
    return arrays


def as_rows(x: NDArray[Any], source: object) -> Rows:
    """Vectors become a table with columns x0, x1, …, and images get their channels last."""
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise InputError(
            f"x in {source} must hold numbers, as [rows, features] or [rows, height, width, "
            f"channels], not {x.dtype} of shape {x.shape}."
        )
    if np.isinf(x).any() or (x.ndim > 2 and np.isnan(x).any()):
        raise InputError(f"x in {source} holds values that are not finite.")
    if x.ndim <= 2:
        frame = pd.DataFrame(x.reshape(len(x), -1).astype(float), index=range(1, len(x) + 1))
        return TableRows(frame.add_prefix("x"))
    if x.ndim == 3:
        return x[..., None]
    return np.moveaxis(x, 1, -1) if x.shape[1] <= 4 < x.shape[3] else x


def load_npz(path: Path, options: Options, training: bool) -> Dataset:
    arrays = read_npz(path, "x", "y")
    x = as_rows(arrays.pop("x"), path)
    for name, values in arrays.items():
        if values.size != len(x):
            raise InputError(
                f"{name} in {path} must have one value for each of x's {len(x):,} rows, "
                f"not shape {values.shape}."
            )
    columns = {k: (v.astype(str) if v.dtype.kind == "S" else v).ravel() for k, v in arrays.items()}
    cells = Cells(pd.DataFrame({"domain": ONLY_DOMAIN} | columns), path)
    numbers = cells.numbers("y").to_numpy() if cells.is_all_numbers("y") else None
    return labelled(
        x, cells.text("y"), cells.text("domain"), options, numbers=numbers, training=training
    )
