"""Interprets a table's cells as numbers, dates, categories or blanks."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import InputError, choose, fold, listed
from idag_data.options import EDITION, Options
from idag_data.tables import dates, durations
from idag_data.tables.formats import ColumnFormat, Kind, KnownColumns, is_spreadsheet_error
from idag_data.tables.names import BLANKS, category_key, exact_keys, name_key
from idag_data.tables.numerals import NUMBER, NUMBER_WITH_UNIT, TO_FLOAT, normalise, parse_simple

T = TypeVar("T")

_BLANKS_AMONG_NUMBERS = BLANKS | {"none", "-", "–", "—", "--", ".", "missing", "unknown"}
_MAX_SHOWN = 60
_CELLS_CACHED = 4096  # A column of categories repeats its cells.


class AmbiguityError(InputError):
    """Raised for a cell that can be read two ways. Other rows of the table might settle it."""


def _raw_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, (float, np.floating)) else str(cell)


def _cell_text(cell: object) -> str:
    return "" if is_spreadsheet_error(text := _raw_text(cell)) else text


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | np.number) and not isinstance(cell, bool | np.timedelta64)


def _cached_per_column(method: Callable[["Cells", str], T]) -> Callable[["Cells", str], T]:
    """Caches a method by column, with no reference cycle to delay freeing the table."""

    @functools.wraps(method)
    def cached(cells: "Cells", name: str) -> T:
        if (method, name) not in cells._cache:
            cells._cache[method, name] = method(cells, name)
        result: T = cells._cache[method, name]
        return result

    return cached


class Cells:
    """Reads the columns of one table, whose index gives the line numbers for messages.

    `known` holds a trained model's columns. It is None for a training table.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        source: object,
        options: Options | None = None,
        known: KnownColumns | None = None,
    ) -> None:
        self.frame, self.source = frame, source
        self.formats = defaultdict[str, ColumnFormat](ColumnFormat)
        """The formats of the columns that have been read so far."""
        self._options = options or Options()
        self._known = KnownColumns() if known is None else known
        self._is_trained = known is not None
        self._is_current = self._options.edition == EDITION
        self._columns = dict(frame.items())
        self._folded = {fold(name): name for name in self._columns}
        self._cache: dict[tuple[object, str], Any] = {}
        self._missing_codes: dict[str, list[str]] = {}
        for assignment in self._options.missing:
            name, equals, code = assignment.partition("=")
            if not equals:
                raise InputError(f"--missing takes COLUMN=VALUE, not {assignment!r}.")
            if known is None or self.has(name):
                self._missing_codes.setdefault(self.find(name), []).append(name_key(code))

    def _record(self, name: str, **fields: Any) -> None:
        self.formats[name] = replace(self.formats[name], **fields)

    def _training_format(self, name: str) -> ColumnFormat:
        return self._known.format_of(name) if self._is_trained else self.formats[name]

    def has(self, name: str) -> bool:
        """Tests whether the table has this column, in any letter case."""
        return fold(name) in self._folded

    def find(self, name: str) -> str:
        """Returns a column's name as the table spells it, or raises an error with suggestions."""
        try:
            return self._folded.get(fold(name)) or choose(name, self._columns, "column")
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None

    def _texts(self, name: str) -> list[str]:
        cells = self._columns[name].to_numpy(object)
        keeps_errors = self._options.edition < 3 or fold(name) in self._known.with_error_categories
        as_text = _raw_text if keeps_errors else _cell_text
        if pd.api.types.infer_dtype(cells, skipna=False) == "string":
            texts = list(map(functools.lru_cache(_CELLS_CACHED)(as_text), cells.tolist()))
        else:
            pairs = zip(cells.tolist(), pd.isna(cells).tolist(), strict=True)
            texts = ["" if blank else as_text(cell) for cell, blank in pairs]
        if name in self._missing_codes:
            coded = {text for text in set(texts) if name_key(text) in self._missing_codes[name]}
            return ["" if text in coded else text for text in texts]
        return texts

    def text(self, name: str) -> pd.Series:
        """Returns a column as written, with "" for blanks, cell errors and `--missing` codes."""
        return pd.Series(self._texts(name), self.frame.index, object)

    def categories(self, name: str, domains: Sequence[str] | None = None) -> pd.Series:
        """Reads a column as category keys. The rows' `domains` help to tell codes from typos."""
        texts = self._texts(name)
        if self._is_current and not self._is_trained:
            self._record(name, exact=tuple(sorted(exact_keys(texts, domains or [""] * len(texts)))))
        exact = set(self._training_format(name).exact)
        keys = {t: "" if (key := category_key(t, exact)) in BLANKS else key for t in set(texts)}
        return pd.Series(list(map(keys.__getitem__, texts)), self.frame.index, object)

    def na_notices(self, kinds: Mapping[str, Kind]) -> list[str]:
        """Returns a warning if a categorical column has NA, which may be meant as a name."""
        counts = {
            name: sum(text.strip().casefold() == "na" for text in self._texts(name))
            for name, kind in kinds.items()
            if kind == "category"
        }
        where = [f"{count:,} cells of {name!r}" for name, count in counts.items() if count]
        advice = "If it is a name, such as North America, spell it another way."
        return [f"NA was taken as blank in {listed(where)}. {advice}"] if where else []

    @_cached_per_column
    def _filled_cells(self, name: str) -> dict[int, str]:
        """Returns the normalised text of each cell that is not blank, by row position."""
        texts = map(functools.lru_cache(_CELLS_CACHED)(normalise), self._texts(name))
        return {row: text for row, text in enumerate(texts) if text not in _BLANKS_AMONG_NUMBERS}

    def _distinct(self, name: str) -> set[str]:
        return set(self._filled_cells(name).values())

    def _text_cells(self, name: str) -> dict[int, str]:
        """Returns the filled cells, except those that the source already holds as numbers."""
        cells = self._columns[name].to_numpy(object)
        return {
            row: text
            for row, text in self._filled_cells(name).items()
            if isinstance(cells[row], str) or not _is_number(cells[row])
        }

    @_cached_per_column
    def _simple_numbers(self, name: str) -> tuple[NDArray[np.float64], list[str]] | None:
        return None if name in self._missing_codes else parse_simple(self._columns[name].tolist())

    @_cached_per_column
    def _valid_marks(self, name: str) -> list[str]:
        """Returns the decimal marks under which every cell is a number."""
        if simple := self._simple_numbers(name):
            return simple[1]
        texts = set(self._text_cells(name).values())
        return [mark for mark, pattern in NUMBER.items() if all(map(pattern.fullmatch, texts))]

    @functools.cached_property
    def _table_wide_mark(self) -> str | None:
        """The decimal mark, if some columns prove one and none proves the other."""
        names = (name for name, column in self._columns.items() if not _is_numeric(column))
        proven = {marks[0] for marks in map(self._valid_marks, names) if len(marks) == 1}
        return proven.pop() if len(proven) == 1 else None

    def _cell_error(
        self, name: str, row: Any, problem: str, error: type[InputError] = InputError
    ) -> InputError:
        line, value = self.frame.index[row], _cell_text(self._columns[name].iloc[row]).strip()
        value = value if len(value) <= _MAX_SHOWN else f"{value[:_MAX_SHOWN]}…"
        return error(f"{self.source}, line {line}: {value!r} in column {name!r} {problem}")

    def _wrong_kind_error(self, name: str, row: Any, wanted: str) -> InputError:
        is_label = fold(name) == fold(self._options.label or "")
        other = f"--categorical '{name}' or --ignore '{name}'"
        return self._cell_error(
            name,
            row,
            f"is not {wanted}. Fix it, or pass --missing '{name}=VALUE' if it means unknown, or "
            f"train with {'--task classification if these are classes' if is_label else other}.",
        )

    @_cached_per_column
    def _duration_spelling(self, name: str) -> str | None:
        """Returns the format of a column of durations, or None. A trained model's is kept."""
        if (trained := self._known.format_of(name).spelling) in durations.SPELLINGS:
            return trained
        is_new = not self._is_trained or fold(name) == fold(self._options.label or "")
        if not (self._is_current and is_new) or _is_numeric(self._columns[name]):
            return None
        if self._columns[name].dtype.kind == "m":
            return durations.HOURS_FIRST
        return None if self._valid_marks(name) else durations.spelling_of(self._distinct(name))

    def _seconds(self, name: str, spelling: str) -> NDArray[np.float64]:
        filled, values = self._filled_cells(name), np.full(len(self.frame), np.nan)
        seconds = {text: durations.seconds(text, spelling) for text in self._distinct(name)}
        for row, text in filled.items():
            if seconds[text] is None and text != "0":
                raise self._wrong_kind_error(name, row, "a duration, such as 3 days or 1:30:00")
            values[row] = seconds[text] or 0
        return values

    def _decimal_mark(self, name: str, text_cells: dict[int, str]) -> str | None:
        """Returns a column's decimal mark, or None if nothing shows it and no cell needs it."""
        marks = self._valid_marks(name)
        if not marks:
            misfits = (
                [r for r, t in text_cells.items() if not p.fullmatch(t)] for p in NUMBER.values()
            )
            raise self._wrong_kind_error(name, min(misfits, key=len)[0], "a plain number")
        if len(marks) == 1:
            return marks[0]
        if self._options.decimal:
            return self._options.decimal
        trained, option = self._known.format_of(name).spelling, self._known.decimal
        if trained and self._known.has_both_marks:
            return trained
        mark = self._table_wide_mark or trained or option
        ambiguous = [row for row, text in text_cells.items() if "," in text or "." in text]
        if not ambiguous:
            return mark
        if option and self._table_wide_mark not in (None, option):
            hint = f" The model was trained with --decimal {option} and other columns here differ."
        elif not mark and (ambiguous := [row for row in ambiguous if "," in text_cells[row]]):
            hint = ""
        else:
            return mark or "."
        problem = f"can be read two ways: pass --decimal , or --decimal .{hint}"
        raise self._cell_error(name, ambiguous[0], problem, AmbiguityError)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Reads a column as numbers, with NaN for blanks. Any other cell is an error."""
        column = self._columns[name]
        mark: str | None = self._options.decimal
        if spelling := self._duration_spelling(name):
            self._record(name, spelling=spelling)
            return self._seconds(name, spelling)
        if _is_numeric(column):
            values = column.to_numpy(float, copy=True, na_value=np.nan)
        elif simple := self._simple_numbers(name):
            values, mark = simple[0].copy(), self._decimal_mark(name, {})
        else:
            text_cells, values = self._text_cells(name), np.full(len(column), np.nan)
            mark = self._decimal_mark(name, text_cells)
            filled, table = self._filled_cells(name), TO_FLOAT[mark or "."]
            values[list(filled)] = [
                float(text.translate(table) if row in text_cells else text)
                for row, text in filled.items()
            ]
        if mark:
            self._record(name, spelling=mark)
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise self._cell_error(name, huge.argmax(), "is too large to compute with.")
        if name in self._missing_codes:
            codes = pd.to_numeric(pd.Series(self._missing_codes[name]), errors="coerce")
            values[np.isin(values, codes)] = np.nan
        return values

    def _date_order(self, name: str, rows: dict[str, int]) -> str | None:
        evidence = dates.order_evidence(list(rows))
        ambiguous = evidence.pop("ambiguous", None)
        expected = self._options.date_order or self._known.format_of(name).spelling
        if expected == "year-first":
            return expected
        if len(evidence) > 1:
            first, other = evidence.values()
            raise self._cell_error(
                name, rows[other], f"has day and month the other way round from {first!r}."
            )
        order = next(iter(evidence), expected)
        if ambiguous and not order:
            raise self._cell_error(
                name,
                rows[ambiguous],
                "is a date whose day and month are ambiguous: pass --date-order day-first or "
                "--date-order month-first.",
                AmbiguityError,
            )
        return order

    def _with_centuries(
        self, name: str, rows: dict[str, int], times: NDArray[np.datetime64]
    ) -> NDArray[np.datetime64]:
        short = dates.lack_a_century(list(rows), times)
        if not self._is_trained:
            years = dates.years(times[short] if short.any() else times)
            if (last := dates.last_year(years, bool(short.any()))) is None:
                raise self._cell_error(
                    name,
                    list(rows.values())[short.argmax()],
                    "has a year of two digits, and the column's years fill a whole century, so it "
                    "could be in either of two. Write the years with four digits.",
                )
            self._record(name, last_year=last)
        if last := self._training_format(name).last_year:
            times[short] = dates.in_century(times[short], last)
        return times

    def dates(self, name: str) -> NDArray[np.datetime64]:
        """Reads a column as dates, with NaT for blanks. Any other cell is an error."""
        filled, rows = self._filled_cells(name), dict[str, int]()
        for row, text in filled.items():
            rows.setdefault(text, row)
        if order := self._date_order(name, rows):
            self._record(name, spelling=order)
        parsed = dates.parse(list(rows), order)
        if (failed := np.isnat(parsed)).any():
            row = list(rows.values())[failed.argmax()]
            raise self._wrong_kind_error(name, row, "a date that can be read, such as 2024-05-31")
        if self._is_current and rows:
            parsed = self._with_centuries(name, rows, parsed)
        times = np.full(len(self.frame), "NaT", parsed.dtype)
        times[list(rows.values())] = parsed
        times[list(filled)] = times[[rows[text] for text in filled.values()]]
        return times

    def is_all_numbers(self, name: str) -> bool:
        """Tests whether a column has numbers, and otherwise only blanks."""
        is_numeric = _is_numeric(self._columns[name])
        return is_numeric or bool(self._valid_marks(name) and self._filled_cells(name))

    def is_declared_category(self, name: str) -> bool:
        """Tests whether a column has pandas's `category` type."""
        return self._is_current and isinstance(self._columns[name].dtype, pd.CategoricalDtype)

    def numbers_within(self, name: str) -> NDArray[np.float64]:
        """Returns the distinct numbers of a mostly numeric column, ignoring units and text."""
        texts = self._distinct(name)
        if spelling := self._duration_spelling(name):
            return np.array([durations.seconds(text, spelling) for text in texts], float)
        numeric = list(filter(NUMBER_WITH_UNIT.fullmatch, texts))
        matches = (re.search(r"\d+(?:[.,]\d+)?", text) for text in numeric)
        numbers = [float(match[0].replace(",", ".")) for match in matches if match]
        return np.array(numbers if 2 * len(numeric) > len(texts) else [], float)

    def kind(self, name: str) -> Kind:
        """Decides a column's kind. If numbers are common it is numeric, whatever else it holds."""
        column = self._columns[name]
        if self.is_declared_category(name):
            return "category"
        if _is_numeric(column):
            return "number"
        if pd.api.types.is_list_like(column.iloc[0]):
            raise InputError(
                f"Column {name!r} of {self.source} holds lists: pass --ignore '{name}'."
            )
        if self._valid_marks(name) or self._duration_spelling(name):
            return "number"
        texts = list(self._filled_cells(name).values())
        dated = set(filter(dates.DATE.fullmatch, set(texts)))
        if sum(text in dated for text in texts) > len(texts) / 2:
            return "date"
        numeric = set(filter(NUMBER_WITH_UNIT.fullmatch, set(texts)))
        common = sum(text in numeric for text in texts) >= len(texts) / 2
        return "number" if common or len(numeric) > len(set(texts) - numeric) else "category"

    def kinds(self, names: Iterable[str]) -> dict[str, Kind]:
        """Decides the kinds of these columns, except where `--categorical` has."""
        categorical = set(map(self.find, self._options.categorical))
        return {name: "category" if name in categorical else self.kind(name) for name in names}

    def typed(
        self, kinds: Mapping[str, Kind], domains: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Reads the named columns as their kinds, finding them in any order and letter case."""
        unused = self._known.unused
        if absent := [name for name in kinds if name not in unused and not self.has(name)]:
            raise InputError(f"{self.source} lacks columns that the model needs: {listed(absent)}.")
        categories = functools.partial(self.categories, domains=domains)
        read: dict[Kind, Callable[[str], Any]]
        read = {"number": self.numbers, "date": self.dates, "category": categories}
        blank = {"number": np.nan, "date": np.datetime64("NaT", "us"), "category": ""}
        columns = {
            name: blank[kind] if name in unused else read[kind](self.find(name))
            for name, kind in kinds.items()
        }
        return pd.DataFrame(columns, self.frame.index)
