"""A table whose columns each have a kind: continuous, binary, categorical, ordinal or count."""

import collections
import dataclasses
import functools
import typing
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from idag_jax.dag.discovery.model.problem import Edges, Floats, Rows

Kind = Literal["continuous", "binary", "categorical", "ordinal", "count"]
Scale = Literal["as given", "logarithm", "exponential", "ranks"]
KINDS = typing.get_args(Kind)

_MAX_LEVELS = 20
_MAX_ORDINAL_VALUES, _MAX_NUMBERED_CATEGORIES = 12, 6  # When the kind of numbers is inferred.


@dataclasses.dataclass(frozen=True)
class TypedColumn:
    """One variable of the graph.

    Attributes:
        values: The values on the column's `scale`. Text is coded by its index in `levels`.
        raw: The values before any change of scale.
        levels: The values of a text column, with the reference level first.
        other_kinds: What else a column of few distinct numbers may be. The likelihood decides.
        non_gaussian: Whether a continuous variable's noise may get a kernel density.
    """

    name: str
    kind: Kind
    values: Floats
    raw: Floats
    levels: tuple[str, ...] = ()
    other_kinds: tuple[Kind, ...] = ()
    scale: Scale = "as given"
    non_gaussian: bool = False

    @functools.cached_property
    def is_constant(self) -> bool:
        whole = not (self.values % 1).any()  # Other numbers may differ by rounding alone.
        return not np.ptp(self.values) > (0 if whole else 1e-13 * np.abs(self.values).max())

    @functools.cached_property
    def response(self) -> NDArray[Any]:
        """The values as a regression's response: standardised, counts, or codes from 0."""
        if self.kind == "continuous":
            return standardised(self.values)
        if self.kind == "count":
            return self.values.astype(int)
        return np.unique(self.values, return_inverse=True)[1]

    @property
    def num_levels(self) -> int:
        return int(self.response.max()) + 1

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
        codes = np.unique(self.values)[1:]
        return [f"{self.name}={self.levels[int(c)] if self.levels else f'{c:g}'}" for c in codes]


@dataclasses.dataclass(frozen=True)
class TypedTable:
    """The variables, and the background knowledge about their graph.

    Attributes:
        domain: [rows]: each row's domain, numbered from 0.
        intervened: [domain, variable]: whether an experiment set the variable in that domain.
        may_vary: Whether a mechanism may differ between the domains.
    """

    columns: tuple[TypedColumn, ...]
    domain: NDArray[np.integer]
    intervened: NDArray[np.bool_]
    may_vary: bool
    target: int | None
    allowed: Edges
    required: Edges

    @property
    def unscaled(self) -> "TypedTable":
        """The same rows, with every column on the scale that it came in."""
        table = self
        for node, column in enumerate(self.columns):
            if column.scale != "as given":
                table = table.with_column(node, values=column.raw, scale="as given")
        return table

    def with_column(self, node: int, **changes: Any) -> "TypedTable":
        """Returns the table with some fields of one column replaced."""
        columns = list(self.columns)
        columns[node] = dataclasses.replace(columns[node], **changes)
        return dataclasses.replace(self, columns=tuple(columns))

    def take(self, rows: Rows) -> "TypedTable":
        columns = (
            dataclasses.replace(c, values=c.values[rows], raw=c.raw[rows]) for c in self.columns
        )
        return dataclasses.replace(self, columns=tuple(columns), domain=self.domain[rows])

    def subsample(self, count: int, rng: np.random.Generator) -> "TypedTable":
        """Returns at most `count` random rows, in their order."""
        return self.take(np.sort(rng.permutation(len(self.domain))[:count]))

    def observational_rows(self, node: int) -> Rows:
        """Returns the rows in which no experiment set a variable, or all if there are none."""
        rows = np.flatnonzero(~self.intervened[self.domain, node])
        return rows if len(rows) else np.arange(len(self.domain))

    def domain_codes(self, rows: Rows) -> Rows:
        """Renumbers the domains of some rows from 0. All are 0 unless mechanisms may vary."""
        if not self.may_vary:
            return np.zeros(len(rows), int)
        return np.unique(self.domain[rows], return_inverse=True)[1]


def possible_edges(columns: tuple[TypedColumn, ...]) -> Edges:
    """Returns every pair of different columns of which neither is constant."""
    constant = np.array([column.is_constant for column in columns])
    return ~(constant | constant[:, None] | np.eye(len(columns), dtype=bool))


def standardised(values: Floats) -> Floats:
    """Standardises along the last axis. A constant becomes zero."""
    centred = values - values.mean(-1, keepdims=True)
    deviation = centred.std(-1, keepdims=True)
    return centred / np.where(deviation > 0, deviation, 1)


def indicators(codes: NDArray[np.integer]) -> Floats:
    """Returns [levels − 1, rows]: an indicator of each level but the first."""
    return (codes == np.arange(1, codes.max() + 1)[:, None]).astype(float)


def _plausible_kinds(values: Floats) -> list[Kind]:
    """Returns the kinds that a numeric column may be, with the default first."""
    distinct = len(np.unique(values))
    if distinct == 2:
        return ["binary"]
    counts = not (values % 1).any() and 0 <= values.min() <= 1 and np.median(values) <= 10
    if 2 < distinct <= min(_MAX_ORDINAL_VALUES, len(values) / 10):
        kinds: list[Kind] = ["ordinal", "count"] if counts else ["ordinal"]
        return [*kinds, "categorical"] if distinct <= _MAX_NUMBERED_CATEGORIES else kinds
    return ["count"] if counts and 2 < distinct <= len(values) / 4 else ["continuous"]


def _of_numbers(name: str, values: Floats, kind: Kind | None) -> TypedColumn:
    if not np.isfinite(values).all():
        raise ValueError(f"Variable {name} has missing or infinite values. Drop or fill them.")
    if kind == "count" and ((values % 1).any() or not 0 <= values.min() <= values.max() <= 1e6):
        raise ValueError(f"Variable {name} is not a count: a whole number from 0 to 1,000,000.")
    default, *others = _plausible_kinds(values) if kind is None else [kind]
    return TypedColumn(name, default, values, values, other_kinds=tuple(others))


def _of_text(name: str, cells: Any, kind: Kind | None) -> TypedColumn:
    if any(cell is None or str(cell) in ("nan", "<NA>", "NaT") for cell in cells):
        raise ValueError(f"Variable {name} has missing values. Drop or fill them.")
    text = [str(cell) for cell in cells]
    counts = collections.Counter(text)
    levels = sorted(counts, key=lambda level: (-counts[level], level))
    if ordered := getattr(cells.dtype, "ordered", False):
        levels = [level for level in map(str, cells.dtype.categories) if level in counts]
    inferred: Kind = "binary" if len(levels) == 2 else "ordinal" if ordered else "categorical"
    if kind not in (None, inferred, "categorical"):
        raise ValueError(f"Variable {name} is text. To make it {kind}, give its values as numbers.")
    code_of = {level: code for code, level in enumerate(levels)}
    codes = np.array([code_of[cell] for cell in text], float)
    return TypedColumn(name, kind or inferred, codes, codes, tuple(levels))


def read_column(name: str, cells: Any, kind: Kind | None) -> TypedColumn:
    """Reads an array or a data frame's column, and infers its kind unless that is given."""
    if kind not in (None, *KINDS):
        raise ValueError(f"A kind is one of {', '.join(KINDS)}, not {kind!r}.")
    try:
        values = None if hasattr(cells.dtype, "categories") else np.array(cells, np.float64)
    except (TypeError, ValueError):
        values = None
    column = _of_text(name, cells, kind) if values is None else _of_numbers(name, values, kind)
    if column.kind in ("continuous", "count"):
        return column
    levels, limit = column.num_levels, 2 if kind == "binary" else _MAX_LEVELS
    if levels > limit:
        raise ValueError(
            f"Variable {name} has {levels:,} values, and as {column.kind} it may have {limit}."
        )
    return dataclasses.replace(column, kind="binary") if levels == 2 else column
