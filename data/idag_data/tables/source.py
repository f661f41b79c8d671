"""From a table's cells to a `Dataset`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from idag_data.dataset import Dataset
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import SUFFIXES
from idag_data.options import EDITION, Options
from idag_data.tables.cells import AmbiguityError, Cells, Habits, Kind, is_spreadsheet_error
from idag_data.tables.identifiers import identifier_notice, identifiers
from idag_data.tables.labels import labelled, looks_continuous
from idag_data.tables.parts import read_parts, table_split_columns
from idag_data.tables.reader import read_table

ONLY_DOMAIN = "all"


@dataclass(frozen=True)
class TableRows:
    """Holds typed columns: floats, dates or categories, with NaN, NaT or "" for blanks."""

    frame: pd.DataFrame
    spellings: Mapping[str, str] = field(default_factory=dict)
    """By column, the decimal mark, date order or duration's spelling that it was read with."""
    exact: Mapping[str, frozenset[str]] = field(default_factory=dict)
    last_years: Mapping[str, int] = field(default_factory=dict)
    """As in `Habits`, by folded name."""
    edition: int = EDITION

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "TableRows":
        return replace(self, frame=self.frame.iloc[rows])


def is_table(dataset: Dataset) -> bool:
    return isinstance(next(iter(dataset.domains.values())).x, TableRows)


class KnownColumns(dict[str, Kind]):
    """Holds a trained model's columns and their kinds, and how its training table was read."""

    def __init__(self, kinds: Mapping[str, Kind], habits: Habits) -> None:
        super().__init__(kinds)
        self.habits = habits

    @classmethod
    def of(
        cls, columns: Sequence[Any], decimal: str | None = None, sheet: str | None = None
    ) -> "KnownColumns":
        """Takes an encoding's columns, then the decimal mark and sheet given to training."""
        spellings = {column.name: column.spelling for column in columns if column.spelling}
        unused = frozenset(column.name for column in columns if not column.is_used)
        habits = Habits(
            spellings,
            unused,
            decimal,
            sheet,
            exact={c.name: frozenset(c.exact) for c in columns},
            last_years={c.name: c.last_year for c in columns if c.last_year},
            named_errors=frozenset(
                c.name for c in columns if any(map(is_spreadsheet_error, c.shares or ()))
            ),
        )
        return cls({c.name: c.kind for c in columns}, habits)


def _habits(kinds: Mapping[str, Kind]) -> Habits:
    return kinds.habits if isinstance(kinds, KnownColumns) else Habits()


def known_columns(
    frame: pd.DataFrame, source: object, kinds: Mapping[str, Kind], options: Options
) -> TableRows:
    """Reads the columns that a model uses, by name. Others may hold anything, or be absent."""
    return _known(Cells(frame, source, options, _habits(kinds)), kinds)


def known_columns_of_parts(
    frames: Iterable[pd.DataFrame], source: object, kinds: Mapping[str, Kind], options: Options
) -> Iterator[TableRows]:
    """Reads each part as `known_columns` would read it within the whole table.

    Raises:
        AmbiguityError: If only the whole can settle a column's decimal mark or date order.
    """
    spellings: dict[str, str] = {}
    for frame in frames:
        rows = _known(cells := Cells(frame, source, options, _habits(kinds)), kinds)
        if any(spellings.setdefault(name, way) != way for name, way in cells.spellings.items()):
            raise AmbiguityError(f"The parts of {source} seem to be spelled differently.")
        yield rows


def _known(cells: Cells, kinds: Mapping[str, Kind]) -> TableRows:
    unused = _habits(kinds).unused
    if absent := [name for name in kinds if name not in unused and not cells.has(name)]:
        raise InputError(f"{cells.source} lacks columns that the model needs: {listed(absent)}.")
    return TableRows(cells.typed(kinds))


def feature_columns(
    cells: Cells, options: Options, *others: str | None, domains: Sequence[str] | None = None
) -> tuple[TableRows, list[str]]:
    """Reads and types every column but the ignored, the identifiers and the `others`.

    Also returns notices.
    """
    left_out = {cells.find(name) for name in (*options.ignore, *others) if name}
    categorical = {cells.find(name) for name in options.categorical}
    kept = categorical | {
        cells.find(name) for name in options.keep if fold(name) != "y" or cells.has(name)
    }
    names = [name for name in cells.frame.columns if name not in left_out]
    kinds: dict[str, Kind] = {n: "category" if n in categorical else cells.kind(n) for n in names}
    frame, notices = cells.typed(kinds, domains), []
    for name in identifiers(frame, domains) if options.edition == EDITION else ():
        if name not in kept:
            images = f" To train on the images that it lists, pass --set image_column='{name}'."
            has_images = str(frame[name].iloc[0]).endswith(SUFFIXES)
            notices.append(identifier_notice(name) + images * has_images)
            del kinds[name], frame[name]
    if not kinds:
        raise InputError(
            " ".join([f"{cells.source} has no column left to predict from.", *notices])
        )
    rows = TableRows(frame, cells.spellings, cells.exact, cells.last_years, options.edition)
    return rows, notices + cells.na_notices(kinds)


def read_label(cells: Cells, name: str, options: Options) -> tuple[pd.Series, Any]:
    """Reads the labels as text and, if they are numeric, also as numbers.

    Among labels that are a quantity, or are compared with one, a cell that is no number is refused.
    """
    if options.task != "regression" and not cells.is_all_numbers(name):
        if options.edition < EDITION:
            return cells.text(name), None
        within = cells.numbers_within(name)
        compares = any(re.fullmatch(r"[<>]=? *-?[\d.]+", each.strip()) for each in options.positive)
        is_named = bool(options.positive) and cells.text(name).isin(options.positive).any()
        is_open = not (options.task or options.positive or cells.is_declared_category(name))
        if not (
            (compares and len(within) and not is_named) or (is_open and looks_continuous(within))
        ):
            return cells.text(name), None
    numbers = cells.numbers(name)
    return cells.text(name).where(pd.notna(numbers), ""), numbers


def with_declared_task(cells: Cells, label: str, options: Options) -> Options:
    """A label of pandas's `category` type holds classes, whatever they are called."""
    is_classes = not options.task and cells.is_declared_category(label)
    return replace(options, task="classification") if is_classes else options


def label_and_domain(cells: Cells, options: Options, training: bool) -> tuple[str, str | None]:
    """Finds the two columns. Data that is not for `training` may lack the domain's."""
    if options.label is None:
        raise InputError(
            f"Name the column to predict with --label. Columns: {listed(cells.frame.columns)}."
        )
    label, domain = cells.find(options.label), options.domain
    if not domain or not (training or cells.has(domain)):
        return label, None
    if cells.find(domain) == label:
        raise InputError(f"Column {label!r} cannot be both the label and the domain.")
    return label, cells.find(domain)


def table_dataset(
    frame: pd.DataFrame,
    source: object,
    options: Options,
    kinds: Mapping[str, Kind] | None = None,
    notices: Iterable[str] = (),
) -> Dataset:
    """Builds a data set from a table's cells.

    Given a trained model's `kinds`, it reads those columns, and the domain's column may be absent.
    """
    cells = Cells(frame, source, options, None if kinds is None else _habits(kinds))
    label, domain = label_and_domain(cells, options, training=kinds is None)
    options, notes = with_declared_task(cells, label, options), list(notices)
    labels, numbers = read_label(cells, label, options)
    domains = list(cells.text(domain)) if domain else [ONLY_DOMAIN] * len(frame)
    splits = table_split_columns(cells, options, kinds or ())
    parts = read_parts(cells, options, notes, splits)
    if kinds is None:
        x, found = feature_columns(cells, options, label, domain, *splits, domains=domains)
    else:
        x, found = _known(cells, kinds), []
    return labelled(
        x,
        labels,
        domains,
        options,
        numbers=numbers,
        parts=parts,
        notices=[*notes, *found],
        training=kinds is None,
        columns=x.frame,
    )


def read_cells(
    path: Path, options: Options, kinds: Mapping[str, Kind] | None, notices: list[str]
) -> pd.DataFrame:
    """Reads a table's file, with the columns that are expected as a guide to its header."""
    expected = filter(None, (options.label, options.domain, *(kinds or ())))
    usual_sheet, check_quotes = _habits(kinds or {}).sheet, options.edition == EDITION
    return read_table(path, expected, options.sheet, usual_sheet, notices, check_quotes)
