"""A table's typed rows, and the column formats that a trained model remembers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pandas as pd

from idag_data.errors import fold
from idag_data.options import EDITION

Kind = Literal["number", "date", "category"]

_SPREADSHEET_ERROR = re.compile(
    r"#(?:n/a|name\?|getting_data|(?:div/0|value|ref|num|null|spill|calc|field|blocked|connect"
    r"|busy|unknown|error)!)|err:5\d\d",
    re.IGNORECASE,
)


def is_spreadsheet_error(text: str) -> bool:
    """Tests for an error value such as #DIV/0!, which counts as a blank."""
    return bool(_SPREADSHEET_ERROR.fullmatch(text.strip()))


@dataclass(frozen=True, kw_only=True)
class ColumnFormat:
    """Records how a column of the training table was written, to settle ambiguous cells later."""

    spelling: str | None = None
    """A number's decimal mark, a date's order or a duration's format."""
    exact: tuple[str, ...] = ()
    """The `name_key`s whose spellings are different categories."""
    last_year: int | None = None
    """The latest year that two digits can stand for."""


class KnownColumns(dict[str, Kind]):
    """Maps a trained model's columns to their kinds, and records how training read them.

    Args:
        columns: The `Column`s of the model's encoding. A model of images has none.
        decimal: The `--decimal` option of training.
        sheet: The `--sheet` option of training.
    """

    def __init__(
        self, columns: Sequence[Any] = (), decimal: str | None = None, sheet: str | None = None
    ) -> None:
        super().__init__({column.name: column.kind for column in columns})
        self.decimal, self.sheet = decimal, sheet
        self._formats = {fold(column.name): column for column in columns}
        self.has_both_marks = {".", ","} <= {column.spelling for column in columns}
        self.unused = {column.name for column in columns if not column.is_used}
        self.with_error_categories = {
            fold(c.name) for c in columns if any(map(is_spreadsheet_error, c.shares or ()))
        }

    def format_of(self, name: str) -> ColumnFormat:
        return self._formats.get(fold(name), ColumnFormat())


@dataclass(frozen=True)
class TableRows:
    """Holds typed columns: floats, dates or categories, with NaN, NaT or "" for blanks."""

    frame: pd.DataFrame
    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    edition: int = EDITION

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "TableRows":
        return replace(self, frame=self.frame.iloc[rows])
