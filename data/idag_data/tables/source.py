"""Builds a `Dataset` from a table's cells."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from idag_data.dataset import Dataset
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import SUFFIXES
from idag_data.options import EDITION, Options
from idag_data.tables.cells import AmbiguityError, Cells
from idag_data.tables.formats import KnownColumns, TableRows
from idag_data.tables.identifiers import identifier_notice, identifiers
from idag_data.tables.labels import build_dataset, looks_continuous
from idag_data.tables.parts import read_parts, table_split_columns
from idag_data.tables.reader import read_table

ONLY_DOMAIN = "all"


def is_table(dataset: Dataset) -> bool:
    """Tests whether a data set's inputs are a table's rows."""
    return isinstance(next(iter(dataset.domains.values())).x, TableRows)


def known_columns(
    frame: pd.DataFrame, source: object, known: KnownColumns, options: Options
) -> TableRows:
    """Reads the columns that a model uses, by name. Others may hold anything, or be absent."""
    return TableRows(Cells(frame, source, options, known).typed(known))


def known_columns_of_parts(
    frames: Iterable[pd.DataFrame], source: object, known: KnownColumns, options: Options
) -> Iterator[TableRows]:
    """Reads each part as `known_columns` would read it within the whole table.

    Raises:
        AmbiguityError: If only the whole can settle a column's decimal mark or date order.
    """
    spellings: dict[str, str] = {}
    for frame in frames:
        cells = Cells(frame, source, options, known)
        rows = TableRows(cells.typed(known))
        for name, read in cells.formats.items():
            if read.spelling and spellings.setdefault(name, read.spelling) != read.spelling:
                raise AmbiguityError(f"Column {name!r} of {source} changes its format partway.")
        yield rows


def feature_columns(
    cells: Cells, options: Options, *others: str | None, domains: Sequence[str] | None = None
) -> tuple[TableRows, list[str]]:
    """Returns the typed feature columns, and notices about those that were left out.

    The features are all columns but the ignored ones, the identifiers and the `others`.
    """
    left_out = {cells.find(name) for name in (*options.ignore, *others) if name}
    keep = [name for name in options.keep if fold(name) != "y" or cells.has(name)]
    kept = set(map(cells.find, (*options.categorical, *keep)))
    kinds = cells.kinds(name for name in cells.frame.columns if name not in left_out)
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
    return TableRows(frame, cells.formats, options.edition), notices + cells.na_notices(kinds)


def read_label(cells: Cells, name: str, options: Options) -> tuple[pd.Series, Any]:
    """Reads the labels as text and, if they are numeric, also as numbers.

    If the labels are a quantity, or `--positive` compares them with one, any cell that is not a
    number is an error.
    """
    if options.task != "regression" and not cells.is_all_numbers(name):
        if options.edition < EDITION:
            return cells.text(name), None
        embedded = cells.numbers_within(name)
        compares = any(re.fullmatch(r"[<>]=? *-?[\d.]+", rule.strip()) for rule in options.positive)
        names_a_class = bool(options.positive) and cells.text(name).isin(options.positive).any()
        is_undecided = not (options.task or options.positive or cells.is_declared_category(name))
        if not (
            (compares and len(embedded) and not names_a_class)
            or (is_undecided and looks_continuous(embedded))
        ):
            return cells.text(name), None
    numbers = cells.numbers(name)
    return cells.text(name).where(pd.notna(numbers), ""), numbers


def label_and_domain(cells: Cells, options: Options, training: bool) -> tuple[str, str | None]:
    """Returns the names of the label and domain columns. New data may lack the domain's."""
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
    known: KnownColumns | None = None,
    notices: Iterable[str] = (),
) -> Dataset:
    """Builds a data set from a table's cells.

    Given a trained model's `known` columns, it reads those, and the domain's may be absent.
    """
    cells, notices, training = Cells(frame, source, options, known), list(notices), known is None
    label, domain = label_and_domain(cells, options, training)
    if not options.task and cells.is_declared_category(label):
        options = replace(options, task="classification")
    labels, numbers = read_label(cells, label, options)
    domains = list(cells.text(domain)) if domain else [ONLY_DOMAIN] * len(frame)
    splits = table_split_columns(cells, options, known or ())
    parts = read_parts(cells, options, notices, splits)
    if known is None:
        x, left_out = feature_columns(cells, options, label, domain, *splits, domains=domains)
        notices += left_out
    else:
        x = TableRows(cells.typed(known))
    return build_dataset(x, labels, domains, options, training, notices, numbers, parts)


def read_cells(
    path: Path, options: Options, known: KnownColumns | None, notices: list[str]
) -> pd.DataFrame:
    """Reads a table's file, using the expected column names to find its sheet and header."""
    expected = filter(None, (options.label, options.domain, *(known or ())))
    trained_sheet, check_quotes = None if known is None else known.sheet, options.edition == EDITION
    return read_table(path, expected, options.sheet, trained_sheet, notices, check_quotes)
