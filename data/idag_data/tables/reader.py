"""From a file to cells under a header. Nothing here decides what a cell means."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from idag_data.errors import InputError, fold

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".xlsx")

_SEPARATORS = ",;\t|"
_ROWS_TO_INSPECT = 60

Line = tuple[int, list[Any]]


def _filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if (text := str(cell).strip())]


def _split(text: str, separator: str) -> Iterable[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if "".join(cells).strip())


def _find_header(lines: Sequence[Line], expected: set[str]) -> tuple[tuple[int, int, int], int]:
    """How well these lines look like a table, and which is its header: the first that has the most
    expected names or, failing that, the first that is not much emptier than the rest."""
    filled = [_filled(cells) for _, cells in lines]
    hits = [len(expected & set(map(fold, cells))) for cells in filled]
    widest = max(map(len, filled))
    if max(hits):
        header = max(range(len(lines)), key=lambda row: (hits[row], len(filled[row]), -row))
    else:
        header = next(row for row, cells in enumerate(filled) if len(cells) > 0.6 * widest)
    width = len(lines[header][1])
    alike = Counter(len(cells) for _, cells in lines[header:])[width]
    return (hits[header], alike if width > 1 else 0, width), header


def _text_lines(path: Path, expected: set[str]) -> list[Line]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8".')

    def fit(separator: str) -> tuple[int, ...]:
        lines = list(itertools.islice(_split(text, separator), _ROWS_TO_INSPECT))
        return _find_header(lines, expected)[0] if lines else ()

    try:
        return list(_split(text, max(_SEPARATORS, key=fit)))
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read, perhaps for an unclosed quote: {error}."
        ) from error


def _frame(path: Path, lines: list[Line], expected: set[str]) -> pd.DataFrame:
    if not lines:
        raise InputError(f"{path} is empty.")
    start = _find_header(lines[:_ROWS_TO_INSPECT], expected)[1]
    header = lines[start][1]
    width = max(column for column, name in enumerate(header, 1) if str(name).strip())
    rows = {}
    for line, cells in lines[start + 1 :]:
        if len(cells) != width and (len(cells) < width or _filled(cells[width:])):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                "Look for a note, a missing separator, or a separator that needs quotes."
            )
        if cells != header:  # Files joined end to end repeat it.
            rows[line] = cells[:width]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=header[:width], dtype=object)


def _binary_frame(path: Path, expected: set[str]) -> pd.DataFrame:
    try:
        if path.suffix.lower() == ".parquet":
            frame = pd.read_parquet(path)
            frame = frame.reset_index(drop=not any(frame.index.names))
            return frame.set_axis(range(1, len(frame) + 1))
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False).fillna("")
    except Exception as error:  # Each library fails in its own way.
        raise InputError(f"{path} cannot be read as {path.suffix}: {error}") from error
    lines = [
        (line, cells) for line, cells in enumerate(sheet.to_numpy().tolist(), 1) if _filled(cells)
    ]
    return _frame(path, lines, expected)


def tidy_header(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Trims the names, numbers the unnamed columns, and drops those that are empty as well."""
    names = [" ".join(str(name).split()) for name in frame.columns]
    kept = [i for i, name in enumerate(names) if name or _filled(frame.iloc[:, i].dropna())]
    names = [names[i] or f"column {i + 1}" for i in kept]
    counts = Counter(map(fold, names))
    if twice := [name for name in names if counts[fold(name)] > 1]:
        raise InputError(f"{source} has more than one column named {twice[0]!r}.")
    return frame.iloc[:, kept].set_axis(names, axis=1)


def read_table(path: Path, expected: Iterable[str] = ()) -> pd.DataFrame:
    """The cells, indexed by line. `expected` column names help to tell the header from a title."""
    names = set(map(fold, expected))
    if path.suffix.lower() in (".parquet", ".xlsx"):
        frame = _binary_frame(path, names)
    else:
        frame = _frame(path, _text_lines(path, names), names)
    if frame.empty:
        raise InputError(f"{path} has no rows under its header.")
    return tidy_header(frame, path)
