"""From a table's cells to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from idag_data.dataset import Dataset
from idag_data.errors import InputError, fold, listed
from idag_data.labels import labelled
from idag_data.options import Options
from idag_data.tables.cells import Cells, Kind
from idag_data.tables.reader import read_table

MAX_CATEGORIES = 1000
ONLY_DOMAIN = "all"


@dataclass(frozen=True)
class TableRows:
    """Typed columns: floats with NaN for blanks, or categories with "" for blanks."""

    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "TableRows":
        return TableRows(self.frame.iloc[rows])


def known_columns(
    frame: pd.DataFrame, source: object, kinds: Mapping[str, Kind], options: Options
) -> TableRows:
    """The columns that a model was trained on, matched by name. Others are not even looked at."""
    present = {fold(name) for name in frame.columns}
    if absent := [name for name in kinds if fold(name) not in present]:
        raise InputError(f"{source} lacks columns that the model needs: {listed(absent)}.")
    return TableRows(Cells(frame, source, _codes_for(frame, options), options.decimal).typed(kinds))


def _codes_for(frame: pd.DataFrame, options: Options) -> list[str]:
    present = {fold(name) for name in frame.columns}
    return [code for code in options.missing if fold(code.partition("=")[0]) in present]


def feature_columns(cells: Cells, options: Options, *others: str | None) -> TableRows:
    """Every column but the ignored and the `others`, as numbers or as categories."""
    left_out = {cells.find(name) for name in (*options.ignore, *others) if name}
    categorical = {cells.find(name) for name in options.categorical}
    names = [name for name in cells.frame.columns if name not in left_out]
    if not names:
        raise InputError(f"{cells.source} has no column left to predict from.")
    kinds: dict[str, Kind] = {n: "category" if n in categorical else cells.kind(n) for n in names}
    frame = cells.typed(kinds)
    for name, kind in kinds.items():
        if kind == "category" and (count := frame[name].nunique()) > MAX_CATEGORIES:
            raise InputError(
                f"Column {name!r} has {count:,} categories, and the limit is {MAX_CATEGORIES:,}. "
                f"If it is an id or free text, pass --ignore '{name}'."
            )
    return TableRows(frame)


def read_label(cells: Cells, name: str, options: Options) -> tuple[pd.Series, Any]:
    """The labels as text and, if that is what they are, as numbers."""
    if options.task != "regression" and not cells.is_all_numbers(name):
        return cells.text(name), None
    numbers = cells.numbers(name)
    return cells.text(name).where(numbers.notna(), ""), numbers.to_numpy()


def table_dataset(
    frame: pd.DataFrame, source: object, options: Options, kinds: Mapping[str, Kind] | None = None
) -> Dataset:
    """Given a trained model's `kinds`, it reads those columns, and the domain's may be absent."""
    if options.label is None:
        raise InputError(
            f"Name the column to predict with --label. Columns: {listed(frame.columns)}."
        )
    codes = options.missing if kinds is None else _codes_for(frame, options)
    cells = Cells(frame, source, codes, options.decimal)
    label, domain = cells.find(options.label), options.domain
    if domain and kinds is not None and fold(domain) not in map(fold, frame.columns):
        domain = None
    if domain and cells.find(domain) == label:
        raise InputError(f"Column {label!r} cannot be both the label and the domain.")

    labels, numbers = read_label(cells, label, options)
    if kinds is None:
        x = feature_columns(cells, options, label, domain)
    else:
        x = known_columns(frame, source, kinds, options)
    domains = cells.text(cells.find(domain)) if domain else [ONLY_DOMAIN] * len(frame)
    return labelled(x, labels, domains, options, numbers=numbers, training=kinds is None)


def load_table(path: Path, options: Options, kinds: Mapping[str, Kind] | None = None) -> Dataset:
    expected = [name for name in (options.label, options.domain, *(kinds or ())) if name]
    return table_dataset(read_table(path, expected), path, options, kinds)
