"""Reads a table's file into raw cells under a header. `cells.py` interprets them."""

import contextlib
import csv
import itertools
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from idag_data.errors import InputError, choose, fold, listed
from idag_data.tables.quotes import swallowing_cell

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx")
MAX_COLUMNS = 100_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_WORKBOOK_BYTES = 2 * 2**30

_END = "\0"  # Follows the text, and is a row of its own unless a quote is still open.
_SEPARATORS = ",;\t|"
_ROWS_TO_INSPECT = 60
_BLOCK_CHARACTERS = 2**20
_CELLS_IN_A_PART = 2**18

Line = tuple[int, list[Any]]


def _filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if (text := str(cell).strip())]


def _split_lines(text: Iterable[str], separator: str) -> Iterator[Line]:
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if "".join(cells).strip())


def _find_header(lines: Sequence[Line], expected: set[str]) -> tuple[tuple[int, int, int], int]:
    """Returns a score of how much the lines look like a table, and the header's position.

    The header is the first line with the most expected names or, failing that, the first that is
    not much emptier than the rest.
    """
    filled = [_filled(cells) for _, cells in lines]
    hits = [len(expected & set(map(fold, cells))) for cells in filled]
    widest = max(map(len, filled))
    if max(hits):
        header = max(range(len(lines)), key=lambda row: (hits[row], len(filled[row]), -row))
    else:
        header = next(row for row, cells in enumerate(filled) if len(cells) > 0.6 * widest)
    width = len(lines[header][1])
    same_width = Counter(len(cells) for _, cells in lines[header:])[width]
    return (hits[header], same_width if width > 1 else 0, width), header


def _blocks(path: Path, file: TextIO) -> Iterator[list[str]]:
    """Yields a file's lines, many at a time, without the fence around a table from Markdown."""
    before = 0
    try:
        while block := file.readlines(_BLOCK_CHARACTERS):
            if not before and "".join(block).lstrip().startswith("```"):
                text = "".join(block) + file.read()
                text = re.sub(r"\A\s*```\w*(\n.*\n)```\s*\Z", r"\1", text, flags=re.DOTALL)
                block = re.findall(r".*\n|.+", text)
            if "\0" in "".join(block):
                line = next(at for at, text in enumerate(block, before + 1) if "\0" in text)
                raise InputError(
                    f"{path}, line {line}: a NUL character, so the file is damaged or is not "
                    'UTF-8 text. Save it as "CSV UTF-8".'
                )
            before += len(block)
            block[-1] = block[-1].removesuffix("\n") + "\n"
            yield block
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8".') from error


def _find_separator(text: Iterator[str], expected: set[str]) -> tuple[str, Iterator[str]]:
    """Returns the separator that gives the most table-like top rows, and the whole text."""
    text, *copies = itertools.tee(text, 1 + len(_SEPARATORS))

    def fit(separator: str) -> tuple[int, ...]:
        lines = list(itertools.islice(_split_lines(copies.pop(), separator), _ROWS_TO_INSPECT))
        return _find_header(lines, expected)[0] if lines else ()

    return max(_SEPARATORS, key=fit), text


def _with_quotes_checked(path: Path, lines: Iterator[Line], separator: str) -> Iterator[Line]:
    """Yields the lines, and raises an error at a quoted cell that holds whole rows."""
    top = list(itertools.islice(lines, _ROWS_TO_INSPECT))
    widths, before = {len(cells) for _, cells in top} - {1}, 0
    for end, cells in itertools.chain(top, lines):
        for width in widths if end > before + 1 and not cells[-1].endswith(_END) else ():
            if (index := swallowing_cell(cells, separator, width)) is not None:
                start = end - "".join(cells[index:]).count("\n")
                raise InputError(
                    f"{path}, line {start}: the quote in column {index + 1} is closed only in line "
                    f"{start + cells[index].count(chr(10))}, and swallows the rows between. Remove "
                    'the two quotes, or write such a cell as "5"" pipe".'
                )
        before = end
        yield end, cells


def _text_lines(path: Path, expected: set[str], check_quotes: bool = True) -> Iterator[Line]:
    """Yields the number and the cells of each line of a text table that is not blank."""
    with path.open(encoding="utf-8-sig") as file:
        text: Iterator[str] = itertools.chain.from_iterable(_blocks(path, file))
        before = csv.field_size_limit(2**31 - 1)  # Under a wrong separator a line is one cell.
        try:
            separator, text = _find_separator(text, expected)
            lines = _split_lines(itertools.chain(text, [_END]), separator)
            lines = _with_quotes_checked(path, lines, separator) if check_quotes else lines
            line = next(lines)
            for following in lines:
                yield line
                line = following
        finally:
            csv.field_size_limit(before)
    end, last = line
    if last != [_END]:
        start = end - last[-1].count("\n")
        raise InputError(f"{path}, line {start}: the quote in column {len(last)} is never closed.")


def _check_width(source: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer, or "
            "transpose the table if its columns are the examples."
        )


def _check_cells(source: object, line: int, cells: Iterable[Any], names: Iterable[Any]) -> None:
    for cell, name in zip(cells, names, strict=False):
        if isinstance(cell, str) and len(cell) > MAX_CELL_CHARACTERS:
            raise InputError(
                f"{source}, line {line}: the cell in column {name!r} has {len(cell):,} characters, "
                f"and the limit is {MAX_CELL_CHARACTERS:,}. Shorten it, or remove the column."
            )


def _frames(
    path: Path, lines: Iterable[Line], expected: set[str], most_cells: float = math.inf
) -> Iterator[pd.DataFrame]:
    """Builds data frames from lines. A workbook's line may omit its last, empty cells."""
    lines, ragged = iter(lines), path.suffix.lower() == ".xlsx"
    if not (top := list(itertools.islice(lines, _ROWS_TO_INSPECT))):
        raise InputError(f"{path} is empty.")
    start = _find_header(top, expected)[1]
    header = top[start][1]
    width = max(column for column, name in enumerate(header, 1) if str(name).strip())
    _check_width(path, width)
    _check_cells(path, *top[start], itertools.count(1))
    rows: dict[int, list[Any]] = {}
    names = header[:width]

    def frame() -> pd.DataFrame:
        cells = np.fromiter(itertools.chain.from_iterable(rows.values()), object).reshape(-1, width)
        return tidy_header(pd.DataFrame(cells, list(rows), names, object, copy=False), path)

    for line, cells in itertools.chain(top[start + 1 :], lines):
        if ragged or len("".join(cells)) > MAX_CELL_CHARACTERS:
            _check_cells(path, line, cells, header)
        if ragged:
            cells.extend([""] * (width - len(cells)))
        if len(cells) != width and (len(cells) < width or _filled(cells[width:])):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                "Look for a note, a missing separator, or a separator that needs quotes."
            )
        del cells[width:]
        if cells == names:  # Files joined end to end repeat the header.
            continue
        if len(rows) * width >= most_cells:
            yield frame()
            rows = {}
        rows[line] = cells
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    yield frame()


def _sheet_lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if _filled(row := ["" if cell is None else cell for cell in cells]):
            yield line, row


def _best_sheet(
    sheets: dict[str, Any], expected: set[str], trained: str | None, notices: list[str]
) -> str:
    """Picks the sheet with the most expected columns. Ties go to training's, then the first."""

    def fit(name: str) -> tuple[int, bool, bool]:
        lines = list(itertools.islice(_sheet_lines(sheets[name]), _ROWS_TO_INSPECT))
        if len(lines) < 2:
            return len(lines) - 2, False, False
        (hits, _, _), header = _find_header(lines, expected)
        at_top = header <= _find_header(lines, set())[1]  # Not so in a list of the columns.
        return hits, len(_filled(lines[header][1])) > 1, at_top

    fits = {name: fit(name) for name in sheets}
    best = [name for name in fits if fits[name] == max(fits.values())]
    if same := [name for name in best if trained and name == _sheet_named(trained, sheets)]:
        return same[0]
    if len(best) > 1:
        notices.append(f"Read the sheet {best[0]!r}. For {listed(best[1:])}, pass --sheet.")
    return best[0]


def _sheet_named(name: str, sheets: Iterable[str]) -> str | None:
    numbered = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
    return (numbered | {fold(sheet): sheet for sheet in sheets}).get(fold(name))


def _workbook_lines(
    path: Path, expected: set[str], sheet: str | None, trained_sheet: str | None, notices: list[str]
) -> list[Line]:
    import openpyxl  # type: ignore[import-untyped]  # Slow to import, and seldom needed.

    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(path, archive.infolist(), MAX_WORKBOOK_BYTES)
    book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    with contextlib.closing(book):
        sheets = {worksheet.title: worksheet for worksheet in book.worksheets}
        if sheet:
            name = _sheet_named(sheet, sheets) or choose(sheet, sheets, "sheet")
        else:
            name = _best_sheet(sheets, expected, trained_sheet, notices)
        return list(_sheet_lines(sheets[name]))


@contextlib.contextmanager
def _library_errors(path: Path) -> Iterator[None]:
    """Turns a file library's exceptions into an `InputError` that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library fails in its own way.
        raise InputError(f"{path} cannot be read as {path.suffix}: {error}") from error


def tidy_header(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Trims the names, numbers the unnamed columns, and drops those that are empty as well."""
    names = [" ".join(str(name).split()) for name in frame.columns]
    kept = [i for i, name in enumerate(names) if name or _filled(frame.iloc[:, i].dropna())]
    names = [names[i] or f"column {i + 1}" for i in kept]
    counts = Counter(map(fold, names))
    if twice := [name for name in names if counts[fold(name)] > 1]:
        raise InputError(f"{source} has more than one column named {twice[0]!r}.")
    return frame.iloc[:, kept].set_axis(names, axis=1)


def read_frame(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Tidies a data frame as `read_table` tidies a file. A named index becomes columns."""
    _check_width(source, frame.shape[1])
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.empty:
        raise InputError(f"{source} has no rows under its header.")
    frame = tidy_header(frame.set_axis(range(1, len(frame) + 1)), source)
    texts = frame.select_dtypes(exclude=["number", "bool"])
    names = list(texts.columns)
    for line, cells in enumerate(texts.to_numpy(object), 1):
        _check_cells(source, line, cells, names)
    return frame


def read_table(
    path: Path,
    expected: Iterable[str] = (),
    sheet: str | None = None,
    trained_sheet: str | None = None,
    notices: list[str] | None = None,
    check_quotes: bool = True,
) -> pd.DataFrame:
    """Reads a file's cells, indexed by line. `expected` names help find the sheet and header.

    If several sheets fit and none is the `trained_sheet`, it adds a line to `notices`.
    """
    names, suffix = set(map(fold, expected)), path.suffix.lower()
    if sheet and suffix != ".xlsx":
        raise InputError(f"--sheet is for workbooks, and {path} is not an .xlsx file.")
    if suffix == ".parquet":
        with _library_errors(path):
            return read_frame(pd.read_parquet(path), path)
    if suffix == ".xlsx":
        with _library_errors(path):
            notices = [] if notices is None else notices
            lines = _workbook_lines(path, names, sheet, trained_sheet, notices)
    else:
        lines = list(_text_lines(path, names, check_quotes))
    (frame,) = _frames(path, lines, names)
    return frame


def read_in_parts(path: Path, expected: Iterable[str]) -> Iterator[pd.DataFrame]:
    """Yields the rows that `read_table` gives for a text file, some thousands at a time."""
    names = set(map(fold, expected))
    return _frames(path, _text_lines(path, names), names, _CELLS_IN_A_PART)


def check_unpacked_size(path: Path, members: Iterable[zipfile.ZipInfo], limit: int) -> None:
    """Checks an archive's unpacked size against a limit, from its directory alone."""
    if (size := sum(member.file_size for member in members)) > limit:
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:g} GiB."
        )
