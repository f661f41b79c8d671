"""A table of text and scores, independent of the format that it is rendered in."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from idag_data.errors import choose
from idag_jax.training.scores import LOWER_IS_BETTER

SCORES = {
    "accuracy": ("accuracy", ".1%"),
    "majority_rate": ("majority", ".1%"),
    "balanced_accuracy": ("balanced", ".1%"),
    "worst_group_accuracy": ("worst group", ".1%"),
    "auc": ("AUC", ".3f"),
    "calibration_error": ("calibration error", ".3f"),
    "rmse": ("RMSE", ".4g"),
    "mae": ("MAE", ".4g"),
    "r2": ("R²", ".3f"),
}
"""Each score's column title and format specification."""

_MOST_WARNINGS = 30


@dataclass(frozen=True)
class Table:
    """Holds a table to render. Every string in it is plain text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1
    runs: dict[str, Any] = field(default_factory=dict)
    """By title, the folders of the runs whose curves a page shows."""
    page: Callable[[], str] | None = None
    """Renders the table's own HTML page, in place of the standard one."""
    against_erm: "Table | None" = None
    """A sweep's paired tests, which follow it in every format but CSV."""

    @property
    def legend(self) -> list[str]:
        """The note that a format with bold type adds, if any cell is bold."""
        note = "Bold: the best mean of each column, and any that print the same."
        return [note] if any(is_best(cell) for row in self.rows for cell in row) else []


class Number(str):
    """Holds a cell's text, with the number and the standard error behind it."""

    value: float
    error: float
    is_best = False

    def __new__(cls, text: str, value: float = math.nan, error: float = math.nan) -> "Number":
        number = super().__new__(cls, text)
        number.value, number.error = value, error
        return number


def is_best(cell: str) -> bool:
    return isinstance(cell, Number) and cell.is_best


def data_name(data: str) -> str:
    """Returns the name of the data, without its parent folders."""
    if data.startswith("tfds:"):
        return data
    name = re.split(r"[/\\]", data.rstrip("/\\"))[-1]
    return "data" if name in ("", ".", "..") else name


def warning_lines(warnings: Sequence[str]) -> list[str]:
    """Returns a line for each warning. Of very many, it gives the first and counts the rest."""
    lines = [f"Warning: {warning}" for warning in warnings[:_MOST_WARNINGS]]
    if more := len(warnings) - len(lines):
        lines.append(f"There are {more:,} more warnings, which result.json lists.")
    return lines


def warning_notes(results: Iterable[Any]) -> list[str]:
    """Returns the distinct data warnings in these results. Earlier releases stored none."""
    stored = (warning for result in results if result for warning in result.get("warnings") or ())
    return warning_lines(list(dict.fromkeys(stored)))


def spread(values: Sequence[float], text: Callable[[float], str], ddof: int = 1) -> Number:
    """Summarises values as their mean ± its standard error. A single value has no error."""
    if not len(values):
        return Number("missing")
    mean = float(np.mean(values))
    if len(values) < 2 or math.isnan(mean):
        return Number(text(mean), mean)
    error = float(np.std(values, ddof=ddof) / np.sqrt(len(values)))
    return Number(f"{text(mean)} ± {text(error)}", mean, error)


class Score:
    """Describes the score that a table shows: by default accuracy, or for regression the RMSE."""

    def __init__(self, name: str | None, results: Iterable[Any], ddof: int = 1) -> None:
        self._ddof = ddof
        known = next((scores for r in results if r for scores in r["scores"].values()), SCORES)
        options = [key for key in (*SCORES, "loss") if key in known]
        self.name = choose(name, options, "score") if name else options[0]
        self.title, self._style = SCORES.get(self.name, (self.name, ".4g"))
        self.title += " in %" if "%" in self._style else ""
        self.sign = -1 if self.name in LOWER_IS_BETTER else 1

    def of(self, scores: dict[str, Any]) -> float:
        """Returns this score from one domain's scores, or NaN where it is undefined."""
        return math.nan if scores[self.name] is None else scores[self.name]

    def text(self, value: float) -> Number:
        """Formats one value as a cell."""
        text = "undefined" if math.isnan(value) else format(value, self._style).rstrip("%")
        return Number(text, value)

    def spread(self, values: Sequence[float]) -> Number:
        """Formats the values' mean ± its standard error as a cell."""
        return spread(values, self.text, self._ddof)

    def worst(self, columns: Sequence[Sequence[float]]) -> Sequence[float]:
        """Returns the column with the worst mean."""
        return columns[int(np.argmin([self.sign * np.mean(values) for values in columns]))]

    def mark_best(self, cells: Iterable[str]) -> None:
        """Marks the cells whose mean, as printed, is the best. A lone number is not marked."""
        numbers = [cell for cell in cells if isinstance(cell, Number) and math.isfinite(cell.value)]
        rounded = [self.sign * float(self.text(number.value)) for number in numbers]
        for number, value in zip(numbers, rounded, strict=True):
            number.is_best = len(numbers) > 1 and value == max(rounded)
