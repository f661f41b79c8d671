"""A run's `--missing` codes, as the values that an exported model would be fed for them."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from idag_data.errors import InputError, fold
from idag_data.options import Options
from idag_data.pipeline.encoding import Column
from idag_data.tables.cells import Cells


def _value(code: str, column: Column, options: Options) -> float:
    """Reads a code as training read the column's other cells. A word gives NaN."""
    key = "date_order" if column.kind == "date" else "decimal"
    spelling = {key: column.spelling} if column.spelling else {}
    options = dataclasses.replace(options, missing=(), **spelling)  # type: ignore[arg-type]
    cells = Cells(pd.DataFrame({column.name: [code]}, dtype=object), "--missing", options)
    with contextlib.suppress(InputError):
        if column.kind != "date":
            return float(cells.numbers(column.name)[0])
        return float((cells.dates(column.name)[0] - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    return np.nan


def missing_codes(columns: Sequence[Column], options: Options) -> dict[str, list[Any]]:
    """Gives each column's codes: texts for categories, and otherwise numbers."""
    by_name = {fold(column.name): column for column in columns}
    found: dict[str, list[Any]] = defaultdict(list)
    for name, _, code in (assignment.partition("=") for assignment in options.missing):
        if (column := by_name.get(fold(name))) and column.kind == "category":
            found[column.name].append(code)
        elif column:
            plain = np.nan if column.kind == "date" else pd.to_numeric(code, errors="coerce")
            value = _value(code, column, options) if np.isnan(plain) else float(plain)
            found[column.name] += [] if np.isnan(value) else [value]
    return found
