"""Loads listings: tables of image paths, with labels, domains and perhaps a split."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import SUFFIXES
from idag_data.options import Options
from idag_data.sources.folders import Entry, image_dataset
from idag_data.tables.cells import Cells
from idag_data.tables.formats import KnownColumns
from idag_data.tables.parts import read_parts, split_columns
from idag_data.tables.source import ONLY_DOMAIN, label_and_domain, read_label

ANY_COLUMN = "auto"

_ROWS_TO_INSPECT = 12
_ID = re.compile(r"column 1|unnamed: 0|index|(.* |image|img)?id")


def _is_image_name(text: str) -> bool:
    return text.strip().lower().endswith(SUFFIXES)


def _path(text: str, folder: Path) -> Path:
    """Resolves a listed path. A backslash is a separator, unless a file has it in its name."""
    path = folder / os.path.expanduser(text := text.strip())  # noqa: PTH111  # Path's can raise.
    return folder / text.replace("\\", "/") if "\\" in text and not _exists(path) else path


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  # Path's raises for a name that is too long.


def _path_columns(frame: pd.DataFrame, folder: Path, options: Options) -> dict[str, bool]:
    """Maps each column that mostly names images to whether any of those files exists."""
    taken = (options.label, options.domain, *options.ignore, *options.categorical)
    rows = np.unique(np.linspace(0, len(frame) - 1, _ROWS_TO_INSPECT).astype(int))
    sample, columns = frame.iloc[rows].select_dtypes(exclude="number"), {}
    for name, cells in zip(sample.columns, sample.to_numpy(object).T, strict=True):
        texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
        names = list(filter(_is_image_name, texts))
        if 2 * len(names) > len(texts) and fold(name) not in map(fold, filter(None, taken)):
            columns[name] = any(_exists(_path(text, folder)) for text in names)
    return columns


def _other_columns(cells: Cells, options: Options, used: Iterable[str]) -> list[str]:
    """Lists the columns that could be features: those with no other role, except row ids."""
    named = filter(None, (options.label, options.domain, *options.ignore, *used))
    taken = set(map(fold, (*named, *split_columns(cells, options))))
    return [
        name
        for name, column in cells.frame.items()
        if fold(name) not in taken and not (_ID.fullmatch(fold(name)) and column.is_unique)
    ]


def is_listing(frame: pd.DataFrame, folder: Path, options: Options, notices: list[str]) -> bool:
    """Tests whether a table lists images: the options say so, or it has no other features.

    If it is not, though it names images that exist, this adds a line to `notices`.
    """
    if options.image_column not in (None, ANY_COLUMN):
        return True
    if not (columns := _path_columns(frame, folder, options)):
        return False
    if options.image_column or not _other_columns(Cells(frame, "The table"), options, columns):
        return True
    notices += [
        f"The images in column {name!r} are not read, as the table has other columns to learn "
        f"from. To train on the images, pass --set image_column='{name}'."
        for name in columns
        if columns[name]
    ][:1]
    return False


def image_column(cells: Cells, folder: Path, options: Options, training: bool) -> str:
    """Finds the column of paths. A trained model's may have another name in a new table."""
    named = options.image_column
    if named and (cells.has(named) or (training and named != ANY_COLUMN)):
        return cells.find(named)
    columns = _path_columns(cells.frame, folder, options)
    if not columns:
        raise InputError(f"This model takes images, and no column of {cells.source} names any.")
    first, *others = [name for name in columns if columns[name]] or columns
    if others:
        advice = "Name one with --set image_column=COLUMN" if training else "Keep only one"
        raise InputError(
            f"{cells.source} has several columns of images: {listed([first, *others])}. {advice}."
        )
    if _is_image_name(first):
        raise InputError(f"{cells.source} starts with the image {first}: give it a header line.")
    return first


def listed_paths(cells: Cells, column: str, folder: Path) -> list[Path | None]:
    """Reads a column as paths from `folder`, with None for blanks."""
    return [_path(text, folder) if text.strip() else None for text in cells.text(column)]


def listing_dataset(
    frame: pd.DataFrame,
    source: object,
    folder: Path,
    options: Options,
    training: bool,
    notices: Iterable[str] = (),
) -> Dataset:
    """Builds a data set of the images that a table lists. Relative paths start at `folder`."""
    cells = Cells(frame, source, options, None if training else KnownColumns())
    notes = list(notices)
    column = image_column(cells, folder, options, training)
    label, domain = label_and_domain(cells, options, training)
    for name in options.ignore if training else ():
        cells.find(name)
    paths = listed_paths(cells, column, folder)
    if not any(path and _exists(path) for path in paths):
        raise InputError(
            f"None of the images in column {column!r} of {source} is there, such as "
            f"{next(filter(None, paths), 'a blank')}. A path is absolute, or starts at "
            f"{folder.absolute()}."
        )
    if blank := [line for line, path in zip(frame.index, paths, strict=True) if path is None]:
        problem = f"Column {column!r} of {source} names no image in line {listed(blank)}."
        if not options.skip_unreadable:
            raise InputError(f"{problem} Fix it, or pass --skip-unreadable.")
        rest = frame.drop(index=blank)
        return listing_dataset(rest, source, folder, options, training, [*notes, problem])
    if training and (unused := _other_columns(cells, options, [column])):
        notes.append(f"Only the images are learned from, and not the columns {listed(unused)}.")

    labels, numbers = read_label(cells, label, options)
    domains = cells.text(domain) if domain else [ONLY_DOMAIN] * len(frame)
    entries = list(map(Entry, filter(None, paths), labels, domains))
    if (parts := read_parts(cells, options, notes)) is not None and training:
        _check_no_test_leak(cells, [entry.path for entry in entries], parts)
    return image_dataset(entries, options, training, notes, numbers=numbers, parts=parts)


def _check_no_test_leak(cells: Cells, paths: Sequence[Path], parts: NDArray[np.int8]) -> None:
    """Refuses an image that is listed both for testing and for something else."""
    seen: dict[str, tuple[int, bool]] = {}
    for line, path, tests in zip(cells.frame.index, paths, parts == Part.TEST, strict=True):
        first, tested = seen.setdefault(os.path.abspath(path), (line, tests))  # noqa: PTH100
        if tested != tests:
            raise InputError(
                f"{cells.source}, lines {first} and {line}: {path} is a test image in only one of "
                "them, so it would leak into training. Keep one."
            )
