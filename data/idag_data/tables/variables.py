"""Reads a table for DAG discovery, which needs numbers and categories with no empty cell."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import InputError
from idag_data.options import Options
from idag_data.tables.cells import Cells
from idag_data.tables.checks import row_id_warnings
from idag_data.tables.dates import days
from idag_data.tables.identifiers import identifier_notice, identifiers
from idag_data.tables.labels import code_names, make_binary, unknown_labels
from idag_data.tables.names import exact_keys
from idag_data.tables.reader import read_table
from idag_data.tables.scale import varies
from idag_data.tables.source import read_label

MAX_LEVELS = 10
_MIN_COMPLETE = 0.7


@dataclass(frozen=True)
class Variables:
    """Holds a table in which each column is a variable, of floats or of categories."""

    values: pd.DataFrame
    domains: NDArray[np.str_] | None
    target: str | None
    notices: list[str]


def _read_columns(
    cells: Cells, names: list[str], options: Options, notices: list[str]
) -> pd.DataFrame:
    kinds = cells.kinds(names)
    frame = cells.typed(kinds)
    notices += cells.na_notices(kinds)
    kept = set(map(cells.find, options.keep))
    for name in identifiers(frame):
        if name not in kept and kinds[name] == "number":
            notices.append(identifier_notice(name))
            del frame[name]
    dated = {name: days(frame.pop(name)) for name in names if kinds[name] == "date"}
    notices += [f"Column {name!r} is a date, taken as days since 1970." for name in dated]
    frame = frame.mask(frame == "")
    for name in list(frame):
        if frame[name].nunique() == 1 and 1 < frame[name].count() < len(frame):
            notices.append(f"Column {name!r} has one value or none, taken as 1 and 0.")
            frame[name] = frame[name].notna().astype(float)
        if frame[name].dtype == object and (levels := frame[name].nunique()) > MAX_LEVELS:
            notices.append(
                f"Left out {name!r}: it is text with {levels:,} values, over {MAX_LEVELS}."
            )
            del frame[name]
    notices += row_id_warnings({"": frame}).values()
    return frame.assign(**dated)


def _target(cells: Cells, name: str, options: Options) -> NDArray[Any]:
    """Returns the target as numbers, as 0 and 1 for two classes, or as class names for more."""
    labels, numbers = read_label(cells, name, options)
    labels = labels.mask(labels.isin(unknown_labels(labels, options)), "")
    if numbers is not None and not options.positive:
        return np.where(labels == "", np.nan, numbers)
    coded = code_names(labels, exact_keys(list(labels)))
    coded = make_binary(coded, numbers, options.positive, True) if options.positive else coded
    if len(coded.names) > MAX_LEVELS:
        raise InputError(
            f"The target {name!r} has {len(coded.names):,} classes, and the limit is {MAX_LEVELS}. "
            "Make it binary with --positive."
        )
    if len(coded.names) > 2:
        return np.array([*coded.names, None], object)[coded.codes]
    return np.where(coded.codes < 0, np.nan, coded.codes)


def _complete_rows(
    frame: pd.DataFrame, domain: pd.Series, target: str | None, notices: list[str]
) -> pd.DataFrame:
    """Drops the emptiest columns until most rows, and some of each domain, are complete."""

    def enough() -> bool:
        complete = frame.notna().all(axis=1)
        return complete.mean() >= _MIN_COMPLETE and complete.groupby(domain).mean().min() >= 0.25

    while len(frame.columns) > 2 and not enough():
        empty = frame.drop(columns=[target] if target else []).isna()
        name = (empty.mean() + empty.groupby(domain).mean().max()).idxmax()
        notices.append(f"Left out {name!r}: {empty[name].mean():.0%} of it is empty.")
        frame = frame.drop(columns=name)
    return frame.dropna()


def _deduplicated(values: pd.DataFrame, target: str | None, notices: list[str]) -> pd.DataFrame:
    """Drops each column that repeats another, in other units or with renamed categories."""
    text = (values.dtypes == "category").to_numpy()
    codes = values.apply(lambda column: pd.factorize(column)[0])
    numbers = values.assign(**codes.loc[:, text])
    equal = [np.abs(np.corrcoef(form.to_numpy(float).T)) > 1 - 1e-9 for form in (codes, numbers)]
    same = np.where(text | text[:, None], *equal)
    kept: list[int] = []
    for index in sorted(range(len(same)), key=lambda index: values.columns[index] != target):
        if originals := [values.columns[other] for other in kept if same[index, other]]:
            notices.append(f"Left out {values.columns[index]!r}: it duplicates {originals[0]!r}.")
        else:
            kept.append(index)
    return values.iloc[:, sorted(kept)]


def read_variables(path: Path, options: Options, most: int) -> Variables:
    """Reads a table of up to `most` columns for discovery, with a notice of all it leaves out.

    `options.label` is the target, if there is one.
    """
    notices: list[str] = []
    expected = filter(None, (options.label, options.domain))
    table = read_table(path, expected, options.sheet, notices=notices)
    cells = Cells(table, path, options)
    target, by = (cells.find(name) if name else None for name in (options.label, options.domain))
    if target and target == by:
        raise InputError(f"Column {target!r} cannot be both the target and the domain.")
    left_out = {target, by, *map(cells.find, options.ignore)}
    names = [name for name in table.columns if name not in left_out]
    if len(names) > most:
        raise InputError(
            f"{path} has {len(names):,} columns, and the limit is {most}. Leave some out with "
            "--ignore."
        )
    frame = _read_columns(cells, names, options, notices).reindex(table.index)
    if target:
        values = _target(cells, target, options)
        frame[target] = pd.Series(values, table.index, values.dtype)
    codes, sites = code_names(cells.text(by) if by else ["all"] * len(table))
    domain = pd.Series(codes, table.index)
    frame = frame[[name for name in table.columns if name in frame]][domain >= 0]
    frame = _complete_rows(frame.dropna(subset=[target] if target else []), domain, target, notices)
    if len(frame) < len(table):
        notices.append(
            f"Left out {len(table) - len(frame):,} of {len(table):,} rows, for empty cells."
        )
    for name, column in list(frame.items()):
        if column.nunique() > 1 if column.dtype == object else varies(column):
            continue
        if name == target:
            raise InputError(f"The target {name!r} does not vary in the complete rows.")
        notices.append(f"Left out {name!r}: it is constant.")
        frame = frame.drop(columns=name)
    if len(frame.columns) < 2:
        raise InputError(
            " ".join([f"{path} needs two columns that vary in complete rows.", *notices])
        )
    values = frame.astype({n: "category" if frame[n].dtype == object else float for n in frame})
    domains = np.array(sites)[domain[frame.index]] if by else None
    return Variables(_deduplicated(values, target, notices), domains, target, notices)
