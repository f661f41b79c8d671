"""What a table's cells mean: numbers, dates, categories, or nothing."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import InputError, choose, fold, listed
from idag_data.options import EDITION, Options
from idag_data.tables import dates, durations
from idag_data.tables.names import BLANKS, category_key, exact_keys, name_key

T = TypeVar("T")
Kind = Literal["number", "date", "category"]

_SPREADSHEET_ERROR = re.compile(
    r"#(?:n/a|name\?|getting_data|(?:div/0|value|ref|num|null|spill|calc|field|blocked|connect"
    r"|busy|unknown|error)!)|err:5\d\d",
    re.IGNORECASE,
)
_BLANKS_AMONG_NUMBERS = BLANKS | {"none", "-", "–", "—", "--", ".", "missing", "unknown"}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_TO_FLOAT = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_NUMBER_WITH_UNIT = re.compile(
    r"[<>≤≥~(]?=? ?[+-]?[$€£¥]? ?[+-]?[.,]?\d[\d.,' ]*+(?:e[+-]?\d+)?[^\d]{0,8}"
)
_NOT_PLAIN = str.maketrans("", "", "0123456789.+-eE")  # Deletes all that a plain number holds.
_LEDGER_NEGATIVE = re.compile(r"\((\.?\d[\d.,' ]*)\)|(\.?\d[\d.,' ]*)-")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("−’\u00a0\u202f\u2009\u3000", "-'    ")
_LONGEST_SHOWN = 60
_REMEMBERED = 4096  # A column of categories repeats its cells.


class AmbiguityError(InputError):
    """Raised for a cell that can be read two ways, which more of the table might settle."""


@dataclass(frozen=True)
class Habits:
    """Records how a model's training table was read, to settle ambiguities in a new table."""

    spellings: Mapping[str, str] = field(default_factory=dict)
    """By column, a number's decimal mark, a date's order or a duration's spelling."""
    unused: frozenset[str] = frozenset()
    """Columns that told the model nothing, and are not read again."""
    decimal: str | None = None
    sheet: str | None = None
    """The options that training was given."""
    exact: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By column, the `name_key`s whose spellings are different categories."""
    last_years: Mapping[str, int] = field(default_factory=dict)
    """By column, the latest year that two digits can stand for."""
    named_errors: frozenset[str] = frozenset()
    """Columns that have a spreadsheet's error among their categories."""


def is_spreadsheet_error(text: str) -> bool:
    return bool(_SPREADSHEET_ERROR.fullmatch(text.strip()))


def _raw_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, (float, np.floating)) else str(cell)


def _cell_text(cell: object) -> str:
    return "" if is_spreadsheet_error(text := _raw_text(cell)) else text


def _plain(text: str) -> str:
    """Normalises a text's digits, signs, spaces and letter case."""
    text = (text if text.isascii() else text.translate(_TO_ASCII)).lower().strip()
    if text.endswith((")", "-")) and (negative := _LEDGER_NEGATIVE.fullmatch(text)):
        return f"-{negative[1] or negative[2]}"
    return text


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | np.number) and not isinstance(cell, bool | np.timedelta64)


def _once_a_column(method: Callable[["Cells", str], T]) -> Callable[["Cells", str], T]:
    """Caches without a cycle of references, so that a table's memory is freed with it."""

    @functools.wraps(method)
    def cached(cells: "Cells", name: str) -> T:
        if (method, name) not in cells._found:
            cells._found[method, name] = method(cells, name)
        found: T = cells._found[method, name]
        return found

    return cached


class Cells:
    """Reads the columns of one table. Its index gives the line numbers for messages."""

    def __init__(
        self,
        frame: pd.DataFrame,
        source: object,
        options: Options | None = None,
        habits: Habits | None = None,
    ) -> None:
        self.frame, self.source = frame, source
        self._options, self._habits = options or Options(), habits or Habits()
        self._is_trained = habits is not None
        self._is_current = self._options.edition == EDITION
        self._columns = dict(frame.items())
        self._folded = {fold(name): name for name in self._columns}
        self._codes: dict[str, list[str]] = {}
        for assignment in self._options.missing:
            name, equals, code = assignment.partition("=")
            if not equals:
                raise InputError(f"--missing takes COLUMN=VALUE, not {assignment!r}.")
            if habits is None or self.has(name):
                self._codes.setdefault(self.find(name), []).append(name_key(code))
        self._found: dict[tuple[object, str], Any] = {}
        self._usual = {fold(name): way for name, way in self._habits.spellings.items()}
        self.spellings: dict[str, str] = {}
        """The decimal mark or the date order of the columns read so far, where there is one."""
        self.exact = {fold(name): keys for name, keys in self._habits.exact.items()}
        self.last_years = {fold(name): year for name, year in self._habits.last_years.items()}
        """As in `Habits`, by folded name. A training table fills them as it is read."""
        self._named_errors = set(map(fold, self._habits.named_errors))

    def has(self, name: str) -> bool:
        return fold(name) in self._folded

    def find(self, name: str) -> str:
        try:
            return self._folded.get(fold(name)) or choose(name, self._columns, "column")
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None

    def _texts(self, name: str) -> list[str]:
        cells = self._columns[name].to_numpy(object)
        keeps_errors = self._options.edition < 3 or fold(name) in self._named_errors
        as_text = _raw_text if keeps_errors else _cell_text
        if pd.api.types.infer_dtype(cells, skipna=False) == "string":
            texts = list(map(functools.lru_cache(_REMEMBERED)(as_text), cells.tolist()))
        else:
            pairs = zip(cells.tolist(), pd.isna(cells).tolist(), strict=True)
            texts = ["" if blank else as_text(cell) for cell, blank in pairs]
        if name in self._codes:
            coded = {text for text in set(texts) if name_key(text) in self._codes[name]}
            return ["" if text in coded else text for text in texts]
        return texts

    def text(self, name: str) -> pd.Series:
        """Returns a column as written, with "" for blanks, cell errors and `--missing` codes."""
        return pd.Series(self._texts(name), self.frame.index, object)

    def categories(self, name: str, domains: Sequence[str] | None = None) -> pd.Series:
        """Reads a column as categories. The rows' `domains` help to tell codes from slips."""
        texts = self._texts(name)
        if self._is_current and not self._is_trained:
            self.exact[fold(name)] = exact_keys(texts, domains or [""] * len(texts))
        exact = self.exact.get(fold(name), ())
        keys = {t: "" if (key := category_key(t, exact)) in BLANKS else key for t in set(texts)}
        return pd.Series(list(map(keys.__getitem__, texts)), self.frame.index, object)

    def na_notices(self, kinds: Mapping[str, Kind]) -> list[str]:
        """Warns of NA in a column of categories, where it may have been meant as a name."""
        counts = {
            name: sum(text.strip().casefold() == "na" for text in self._texts(name))
            for name, kind in kinds.items()
            if kind == "category"
        }
        found = [f"{count:,} cells of {name!r}" for name, count in counts.items() if count]
        advice = "If it is a name, such as North America, spell it another way."
        return [f"NA was taken as blank in {listed(found)}. {advice}"] if found else []

    @_once_a_column
    def _written(self, name: str) -> dict[int, str]:
        """Returns the cells that are not blank, by position, as `_plain` spells them."""
        plain = map(functools.lru_cache(_REMEMBERED)(_plain), self._texts(name))
        return {row: text for row, text in enumerate(plain) if text not in _BLANKS_AMONG_NUMBERS}

    def _spelled(self, name: str) -> dict[int, str]:
        """Returns `_written` without the cells that the source already holds as numbers."""
        cells = self._columns[name].to_numpy(object)
        return {
            row: text
            for row, text in self._written(name).items()
            if isinstance(cells[row], str) or not _is_number(cells[row])
        }

    @_once_a_column
    def _plain_numbers(self, name: str) -> tuple[NDArray[np.float64], list[str]] | None:
        """Reads at once a column whose cells are empty or like -12.5, if its mark is in no doubt.

        That is most columns. Returns the numbers and the marks that fit, or None for any other.
        """
        cells = self._columns[name].tolist()
        try:
            if name in self._codes or (text := "".join(cells)).translate(_NOT_PLAIN):
                return None
            values = np.array([cell or "nan" for cell in cells] if "" in cells else cells, float)
        except (TypeError, ValueError):
            return None
        if "." not in text:
            return values, list(_NUMBER)
        may_be_thousands = all(map(_NUMBER[","].fullmatch, map(str.lower, filter(None, cells))))
        return None if may_be_thousands else (values, ["."])

    @_once_a_column
    def _marks(self, name: str) -> list[str]:
        """Returns the decimal marks under which every cell is a number."""
        if plain := self._plain_numbers(name):
            return plain[1]
        texts = set(self._spelled(name).values())
        return [mark for mark, pattern in _NUMBER.items() if all(map(pattern.fullmatch, texts))]

    @functools.cached_property
    def _tables_mark(self) -> str | None:
        """The decimal mark, if some columns prove one and none proves the other."""
        marks = (self._marks(n) for n, column in self._columns.items() if not _is_numeric(column))
        proven = {own[0] for own in marks if len(own) == 1}
        return proven.pop() if len(proven) == 1 else None

    @functools.cached_property
    def _trained_on_both_marks(self) -> bool:
        return set(_NUMBER) <= set(self._usual.values())

    def _refuse(
        self, name: str, row: Any, problem: str, error: type[InputError] = InputError
    ) -> InputError:
        line, value = self.frame.index[row], _cell_text(self._columns[name].iloc[row]).strip()
        value = value if len(value) <= _LONGEST_SHOWN else f"{value[:_LONGEST_SHOWN]}…"
        return error(f"{self.source}, line {line}: {value!r} in column {name!r} {problem}")

    def _refuse_stray(self, name: str, row: Any, wanted: str) -> InputError:
        is_label = fold(name) == fold(self._options.label or "")
        other = f"--categorical '{name}' or --ignore '{name}'"
        return self._refuse(
            name,
            row,
            f"is not {wanted}. Mend it, or pass --missing '{name}=VALUE' if it means unknown, or "
            f"train with {'--task classification if these are classes' if is_label else other}.",
        )

    @_once_a_column
    def _duration_spelling(self, name: str) -> str | None:
        """Returns None unless a column holds durations. For a trained model's, training decides."""
        if (usual := self._usual.get(fold(name))) in durations.SPELLINGS:
            return usual
        is_new = not self._is_trained or fold(name) == fold(self._options.label or "")
        if not (self._is_current and is_new) or _is_numeric(self._columns[name]):
            return None
        if self._columns[name].dtype.kind == "m":
            return durations.HOURS_FIRST
        return None if self._marks(name) else durations.spelling_of({*self._written(name).values()})

    def _seconds(self, name: str, spelling: str) -> NDArray[np.float64]:
        written, values = self._written(name), np.full(len(self.frame), np.nan)
        read = {text: durations.seconds(text, spelling) for text in set(written.values())}
        for row, text in written.items():
            if read[text] is None and text != "0":
                raise self._refuse_stray(name, row, "a duration, such as 3 days or 1:30:00")
            values[row] = read[text] or 0
        return values

    def _mark(self, name: str, spelled: dict[int, str]) -> str | None:
        """Returns a column's decimal mark, or None if nothing shows it and no cell needs it."""
        marks = self._marks(name)
        if not marks:
            strays = (
                [r for r, t in spelled.items() if not p.fullmatch(t)] for p in _NUMBER.values()
            )
            raise self._refuse_stray(name, min(strays, key=len)[0], "a plain number")
        if len(marks) == 1:
            return marks[0]
        if self._options.decimal:
            return self._options.decimal
        usual, told = self._usual.get(fold(name)), self._habits.decimal
        if usual and self._trained_on_both_marks:
            return usual
        mark = self._tables_mark or usual or told
        open_ = [row for row, text in spelled.items() if "," in text or "." in text]
        if not open_:
            return mark
        if told and self._tables_mark not in (None, told):
            doubt = f" The model was trained with --decimal {told} and other columns here differ."
        elif not mark and (open_ := [row for row in open_ if "," in spelled[row]]):
            doubt = ""
        else:
            return mark or "."
        problem = f"can be read two ways: pass --decimal , or --decimal .{doubt}"
        raise self._refuse(name, open_[0], problem, AmbiguityError)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Reads a column as numbers, with NaN for blanks. Any other cell is an error."""
        column = self._columns[name]
        mark: str | None = self._options.decimal
        if spelling := self._duration_spelling(name):
            self.spellings[name] = spelling
            return self._seconds(name, spelling)
        if _is_numeric(column):
            values = column.to_numpy(float, copy=True, na_value=np.nan)
        elif plain := self._plain_numbers(name):
            values, mark = plain[0].copy(), self._mark(name, {})
        else:
            spelled, values = self._spelled(name), np.full(len(column), np.nan)
            mark = self._mark(name, spelled)
            written, table = self._written(name), _TO_FLOAT[mark or "."]
            values[list(written)] = [
                float(text.translate(table) if row in spelled else text)
                for row, text in written.items()
            ]
        if mark:
            self.spellings[name] = mark
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise self._refuse(name, huge.argmax(), "is too large to compute with.")
        if name in self._codes:
            codes = pd.to_numeric(pd.Series(self._codes[name]), errors="coerce")
            values[np.isin(values, codes)] = np.nan
        return values

    def _date_order(self, name: str, rows: dict[str, int]) -> str | None:
        shown = dates.orders_shown(list(rows))
        either, told = shown.pop("open", None), self._options.date_order
        usual = told or self._usual.get(fold(name))
        if usual == "year-first":
            return usual
        if len(shown) > 1:
            first, other = shown.values()
            raise self._refuse(
                name, rows[other], f"has day and month the other way round from {first!r}."
            )
        order = next(iter(shown), usual)
        if either and not order:
            raise self._refuse(
                name,
                rows[either],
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
            found = dates.years(times[short] if short.any() else times)
            if (last := dates.last_year(found, bool(short.any()))) is None:
                raise self._refuse(
                    name,
                    list(rows.values())[short.argmax()],
                    "has a year of two digits, and the column's years fill a whole century, so it "
                    "could be in either of two. Write the years with four digits.",
                )
            self.last_years[fold(name)] = last
        if last := self.last_years.get(fold(name)):
            times[short] = dates.in_century(times[short], last)
        return times

    def dates(self, name: str) -> NDArray[np.datetime64]:
        """Reads a column as dates, with NaT for blanks. Any other cell is an error."""
        written, rows = self._written(name), dict[str, int]()
        for row, text in written.items():
            rows.setdefault(text, row)
        if order := self._date_order(name, rows):
            self.spellings[name] = order
        parsed = dates.parse(list(rows), order)
        if (failed := np.isnat(parsed)).any():
            row = list(rows.values())[failed.argmax()]
            raise self._refuse_stray(name, row, "a date that can be read, such as 2024-05-31")
        if self._is_current and rows:
            parsed = self._with_centuries(name, rows, parsed)
        times = np.full(len(self.frame), "NaT", parsed.dtype)
        times[list(rows.values())] = parsed
        times[list(written)] = times[[rows[text] for text in written.values()]]
        return times

    def is_all_numbers(self, name: str) -> bool:
        return _is_numeric(self._columns[name]) or bool(self._marks(name) and self._written(name))

    def is_declared_category(self, name: str) -> bool:
        return self._is_current and isinstance(self._columns[name].dtype, pd.CategoricalDtype)

    def numbers_within(self, name: str) -> NDArray[np.float64]:
        """Gives the distinct numbers of a column that is mostly numbers, with units or strays."""
        texts = set(self._written(name).values())
        if spelling := self._duration_spelling(name):
            return np.array([durations.seconds(text, spelling) for text in texts], float)
        numeric = list(filter(_NUMBER_WITH_UNIT.fullmatch, texts))
        found = (re.search(r"\d+(?:[.,]\d+)?", text) for text in numeric)
        numbers = [float(match[0].replace(",", ".")) for match in found if match]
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
        if self._marks(name) or self._duration_spelling(name):
            return "number"
        texts = list(self._written(name).values())
        dated = set(filter(dates.DATE.fullmatch, set(texts)))
        if sum(text in dated for text in texts) > len(texts) / 2:
            return "date"
        numeric = set(filter(_NUMBER_WITH_UNIT.fullmatch, set(texts)))
        common = sum(text in numeric for text in texts) >= len(texts) / 2
        return "number" if common or len(numeric) > len(set(texts) - numeric) else "category"

    def typed(
        self, kinds: Mapping[str, Kind], domains: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Reads the named columns as their kinds, finding them in any order and letter case."""
        categories = functools.partial(self.categories, domains=domains)
        read: dict[Kind, Callable[[str], Any]]
        read = {"number": self.numbers, "date": self.dates, "category": categories}
        blank = {"number": np.nan, "date": np.datetime64("NaT", "us"), "category": ""}
        columns = {
            name: blank[kind] if name in self._habits.unused else read[kind](self.find(name))
            for name, kind in kinds.items()
        }
        return pd.DataFrame(columns, self.frame.index)
