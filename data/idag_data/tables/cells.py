"""What a table's cells mean: numbers, categories, or nothing."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd

from idag_data.errors import InputError, choose
from idag_data.labels import name_key

Kind = Literal["number", "category"]

_BLANKS = {"", "na", "n/a", "nan", "null", "#n/a", "<na>", "?"}
_BLANKS_AMONG_NUMBERS = _BLANKS | {"none", "-", "–", "—", "--", ".", "missing", "unknown"}
_NUMBER = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:e[+-]?\d+)?"
    for mark, group in (".,", ",.")
}
_NUMBER_WITH_UNIT = r"[<>≤≥~(]?=? ?[+-]?[$€£¥]? ?[+-]?[.,]?\d[\d.,' ]*(?:e[+-]?\d+)?[^\d]{0,8}"
_DATE = r"(?:\d{1,4}[-/.](?:\d{1,2}|[a-z]{3,9})[-/.]\d{1,4}|(?:\d{1,2} [a-z]{3,9}|[a-z]{3,9}\.? \d{1,2}),? \d{4})\b.*"  # noqa: E501


def _cell_text(cell: object) -> str:
    return re.sub(r"\.0$", "", str(cell)) if isinstance(cell, float | np.floating) else str(cell)


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


class Cells:
    """Reads the columns of one table. Its index gives the line numbers for messages."""

    def __init__(
        self,
        frame: pd.DataFrame,
        source: object,
        missing: Iterable[str] = (),
        decimal: str | None = None,
    ) -> None:
        self.frame, self.source, self.decimal = frame, source, decimal
        self._codes: dict[str, list[str]] = {}
        for assignment in missing:
            name, equals, code = assignment.partition("=")
            if not equals:
                raise InputError(f"--missing takes COLUMN=VALUE, not {assignment!r}.")
            self._codes.setdefault(self.find(name), []).append(name_key(code))
        self._written = functools.cache(self._find_written)

    def find(self, name: str) -> str:
        if name in self.frame.columns:
            return name
        try:
            return choose(name, self.frame.columns, "column")
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None

    def text(self, name: str) -> pd.Series:
        """The cells as written, with "" for the empty ones and for `--missing` codes."""
        column = self.frame[name].astype(object)
        text = column.where(column.notna(), "").map(_cell_text)
        if name in self._codes:
            text = text.where(~self._keys(text).isin(self._codes[name]), "")
        return text

    @staticmethod
    def _keys(text: pd.Series) -> pd.Series:
        return text.map({value: name_key(value) for value in text.unique()})

    def categories(self, name: str) -> pd.Series:
        keys = self._keys(self.text(name))
        return keys.where(~keys.isin(_BLANKS), "").astype(object)

    def _find_written(self, name: str) -> pd.Series:
        """The cells that are not blank, in one spelling of spaces, signs and letter case."""
        text = self.text(name).astype(str).str.lower().str.replace("−", "-").str.replace("’", "'")
        text = text.str.replace("[\u00a0\u202f]", " ", regex=True).str.strip()
        return text[~text.isin(_BLANKS_AMONG_NUMBERS)]

    def _marks(self, name: str) -> set[str]:
        """The decimal marks under which every cell is a number."""
        written = self._written(name)
        return {mark for mark, pattern in _NUMBER.items() if written.str.fullmatch(pattern).all()}

    @functools.cached_property
    def _marks_elsewhere(self) -> set[str]:
        marks = (self._marks(name) for name in self.frame if not _is_numeric(self.frame[name]))
        return {next(iter(own)) for own in marks if len(own) == 1}

    def _refuse(self, name: str, cells: pd.Series, problem: str) -> InputError:
        line = cells.index[0]
        value = _cell_text(self.frame[name][line]).strip()
        return InputError(f"{self.source}, line {line}: {value!r} in column {name!r} {problem}")

    def _mark(self, name: str) -> str:
        written, marks = self._written(name), self._marks(name)
        if not marks:
            fits = max((written.str.fullmatch(p) for p in _NUMBER.values()), key=lambda f: f.sum())
            raise self._refuse(
                name,
                written[~fits],
                f"is not a plain number. Mend it, or pass --missing '{name}=VALUE' if it means "
                f"unknown, or train with --categorical '{name}' or --ignore '{name}'.",
            )
        if len(marks) == 1:
            return marks.pop()
        if self.decimal or not written.str.contains("[.,]").any():
            return self.decimal or "."
        commas = written[written.str.contains(",")]
        if len(self._marks_elsewhere) == 1:
            return next(iter(self._marks_elsewhere))
        if len(commas):
            raise self._refuse(
                name, commas, "can be read two ways: pass --decimal , or --decimal ."
            )
        return "."

    def numbers(self, name: str) -> pd.Series:
        """Floats, with NaN for blanks. Anything else in the column is an error."""
        column = self.frame[name].infer_objects()
        if not _is_numeric(column):
            mark = self._mark(name)
            digits = self._written(name).str.replace(f"[^-+0-9e{mark}]", "", regex=True)
            column = digits.str.replace(",", ".").astype(float).reindex(self.frame.index)
        column = column.astype(float)
        if (huge := column.abs() > np.finfo(np.float32).max).any():
            raise self._refuse(name, column[huge], "is too large to compute with.")
        codes = pd.to_numeric(pd.Series(self._codes.get(name, [])), errors="coerce")
        return column.where(~column.isin(codes))

    def is_all_numbers(self, name: str) -> bool:
        return _is_numeric(self.frame[name]) or (
            bool(self._marks(name)) and len(self._written(name)) > 0
        )

    def kind(self, name: str) -> Kind:
        """A column in which numbers are common is a number column, whatever else is in it."""
        if _is_numeric(self.frame[name]):
            return "number"
        if not pd.api.types.is_scalar(self.frame[name].iloc[0]):
            raise InputError(
                f"Column {name!r} of {self.source} holds lists: pass --ignore '{name}'."
            )
        written = self._written(name)
        if not len(written):
            return "number"
        if (dates := written.str.fullmatch(_DATE)).mean() > 0.5:
            raise self._refuse(
                name,
                written[dates],
                f"is a date. Make it a number, or pass --ignore '{name}' or --categorical.",
            )
        numeric = written.str.fullmatch(_NUMBER_WITH_UNIT)
        mostly = numeric.mean() >= 0.5 or written[numeric].nunique() > written[~numeric].nunique()
        return "number" if mostly else "category"

    def typed(self, kinds: Mapping[str, Kind]) -> pd.DataFrame:
        """The named columns, found in any order and letter case, under the names given."""
        read = {"number": self.numbers, "category": self.categories}
        return pd.DataFrame({name: read[kind](self.find(name)) for name, kind in kinds.items()})
