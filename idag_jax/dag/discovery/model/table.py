"""A table as discovery sees it: one variable for each column, each of its own kind."""

import collections
import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from idag_jax.dag.discovery.model.problem import Edges, Floats

Kind = Literal["continuous", "binary", "categorical", "ordinal", "count"]
KINDS = typing.get_args(Kind)
MOST_LEVELS = 20

Rows = NDArray[np.intp]

_FEW_VALUES = 12
_FEW_CATEGORIES = 6


@dataclass(frozen=True)
class Column:
    """Holds a variable. Text is coded by its place in `levels`, whose first is the reference."""

    name: str
    kind: Kind
    values: Floats
    levels: tuple[str, ...] = ()
    other_kinds: tuple[Kind, ...] = ()
    """What else a column of few numbers may be. Its likelihood decides."""
    any_noise: bool = False
    """Whether a continuous variable's noise may have any density."""

    @functools.cached_property
    def varies(self) -> bool:
        whole = not (self.values % 1).any()  # Others may differ by rounding, in the 15th digit.
        return bool(np.ptp(self.values) > (0 if whole else 1e-13 * np.abs(self.values).max()))

    @functools.cached_property
    def response(self) -> NDArray[Any]:
        """The values as the variable's likelihood takes them."""
        if self.kind == "continuous":
            return standardised(self.values)
        if self.kind == "count":
            return self.values.astype(int)
        return np.unique(self.values, return_inverse=True)[1]

    @functools.cached_property
    def regressors(self) -> Floats:
        """[k, rows]: the values, or an indicator of each category but the reference."""
        if self.kind == "categorical" and self.response.any():
            return indicators(self.response)
        return self.values[None]

    @property
    def regressor_names(self) -> list[str]:
        if self.kind != "categorical" and not (self.kind == "binary" and self.levels):
            return [self.name]
        found = np.unique(self.values)[1:]
        return [f"{self.name}={self.levels[int(v)] if self.levels else f'{v:g}'}" for v in found]


@dataclass(frozen=True)
class Table:
    """Holds the variables, and all that is known about their graph."""

    columns: tuple[Column, ...]
    domain: NDArray[np.integer]
    intervened: NDArray[np.bool_]
    """[domain, variable]: whether an experiment set the variable there."""
    may_vary: bool
    """Whether a mechanism may differ between the domains."""
    target: int | None
    allowed: Edges
    required: Edges

    def take(self, rows: Rows) -> "Table":
        columns = tuple(dataclasses.replace(c, values=c.values[rows]) for c in self.columns)
        return dataclasses.replace(self, columns=columns, domain=self.domain[rows])

    def at_most(self, count: int, rng: np.random.Generator) -> Rows:
        """Draws no more than `count` rows."""
        return np.sort(rng.permutation(len(self.domain))[:count])

    def observed(self, node: int) -> Rows:
        """Returns the rows in which a variable follows its own mechanism, or all if in none."""
        rows = np.flatnonzero(~self.intervened[self.domain, node])
        return rows if len(rows) else np.arange(len(self.domain))

    def sites(self, rows: Rows) -> Rows:
        """Numbers the domains of some rows from 0. They are all one unless mechanisms may vary."""
        if not self.may_vary:
            return np.zeros(len(rows), int)
        return np.unique(self.domain[rows], return_inverse=True)[1]


def standardised(values: Floats) -> Floats:
    """Standardises along the last axis. A constant becomes zero."""
    centred = values - values.mean(-1, keepdims=True)
    spread = centred.std(-1, keepdims=True)
    return centred / np.where(spread > 0, spread, 1)


def indicators(codes: NDArray[np.integer]) -> Floats:
    """Returns [levels − 1, rows], without the first level."""
    return (codes == np.arange(1, codes.max() + 1)[:, None]).astype(float)


def groups(codes: NDArray[np.integer]) -> list[Rows]:
    return [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]


def _kinds_of_numbers(values: Floats) -> tuple[Kind, ...]:
    distinct = len(np.unique(values))
    if distinct == 2:
        return ("binary",)
    counts = not (values % 1).any() and 0 <= values.min() <= 1 and np.median(values) <= 10
    if 2 < distinct <= min(_FEW_VALUES, len(values) / 10):
        possible: dict[Kind, bool] = {
            "count": bool(counts),
            "categorical": distinct <= _FEW_CATEGORIES,
        }
        return ("ordinal", *(kind for kind, may_be in possible.items() if may_be))
    return ("count",) if counts and 2 < distinct <= len(values) / 4 else ("continuous",)


def _of_numbers(name: str, values: Floats, kind: Kind | None) -> Column:
    if not np.isfinite(values).all():
        raise ValueError(f"Variable {name} has missing or infinite values.")
    first, *others = _kinds_of_numbers(values) if kind is None else (kind,)
    if kind == "count" and ((values % 1).any() or not 0 <= values.min() <= values.max() <= 1e6):
        raise ValueError(
            f"Variable {name} is no count: it needs whole numbers from 0 to 1,000,000."
        )
    return Column(name, first, values, other_kinds=tuple(others))


def _of_text(name: str, cells: Any, kind: Kind | None) -> Column:
    if any(cell is None or str(cell) in ("nan", "<NA>", "NaT") for cell in cells):
        raise ValueError(f"Variable {name} has missing or infinite values.")
    text = [str(cell) for cell in cells]
    counts = collections.Counter(text)
    levels = sorted(counts, key=lambda level: (-counts[level], level))
    if ordered := getattr(cells.dtype, "ordered", False):
        levels = [level for level in map(str, cells.dtype.categories) if level in counts]
    found: Kind = "binary" if len(levels) == 2 else "ordinal" if ordered else "categorical"
    if kind not in (None, found, "categorical"):
        raise ValueError(f"Variable {name} is text, which is {kind} only if its dtype says so.")
    place = {level: index for index, level in enumerate(levels)}
    return Column(name, kind or found, np.array([place[cell] for cell in text], float), (*levels,))


def read_column(name: str, cells: Any, kind: Kind | None) -> Column:
    """Reads an array or a data frame's column, and tells its kind unless that is given."""
    if kind not in (None, *KINDS):
        raise ValueError(f"A kind is one of {', '.join(KINDS)}, not {kind!r}.")
    try:
        numbers = None if hasattr(cells.dtype, "categories") else np.array(cells, np.float64)
    except (TypeError, ValueError):
        numbers = None
    column = _of_text(name, cells, kind) if numbers is None else _of_numbers(name, numbers, kind)
    if column.kind in ("continuous", "count"):
        return column
    levels, most = len(np.unique(column.values)), 2 if kind == "binary" else MOST_LEVELS
    if levels > most:
        raise ValueError(
            f"Variable {name} has {levels:,} values, and as {column.kind} it may have {most}."
        )
    return dataclasses.replace(column, kind="binary") if levels == 2 else column


def as_numbers(table: Table) -> Floats:
    """Returns [rows, variables]. Categories get the numbers that the other columns predict best."""
    X = np.column_stack([column.values for column in table.columns])
    others = standardised(X.T)
    for index, column in enumerate(table.columns):
        if column.kind == "categorical" and len(table.columns) > 1 and column.varies:
            codes, counts = column.response, np.bincount(column.response)
            sums = np.array([np.bincount(codes, row) for row in np.delete(others, index, 0)])
            scores = np.linalg.svd(sums / np.sqrt(counts), full_matrices=False)[2][0]
            X[:, index] = (scores / np.sqrt(counts))[codes]
    return X
