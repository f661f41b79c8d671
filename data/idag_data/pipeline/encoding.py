"""Preprocessing that is fitted on the training split and stored with a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Rows
from idag_data.errors import InputError, listed
from idag_data.images.array_scale import fit_scale, like_training_arrays, like_training_files
from idag_data.images.bit_depth import Ranges
from idag_data.images.files import ImageFiles, fit_ranges
from idag_data.options import EDITION
from idag_data.pipeline.nested import (
    NestedRows,
    match_structure,
    structure_of,
    with_tuples,
    zeros_of,
)
from idag_data.tables import dates
from idag_data.tables.formats import ColumnFormat, Kind, TableRows
from idag_data.tables.scale import tamed, varies

MAX_FEATURES = 100_000
MAX_CATEGORIES = 1000  # In a column with more, the rare ones are pooled.
RARE = "(RARE)"  # No category has this key, as only short codes keep their capitals.
FARTHEST = 10_000  # In standard deviations. A value farther out is treated as blank.

_MIN_ROWS_UNPOOLED = 10
_MIN_TICKS = 2


@dataclass(frozen=True)
class Column(ColumnFormat):
    """Encodes one column of a table as features.

    A number is standardised. A category becomes centred indicators. A date becomes a standardised
    number of days, and centred waves for the year, the week and the day.

    A blank or an unseen category is encoded as zeros: the training average. But in a tick box,
    which has one value or none, the blank is a value too. And where rare categories are pooled, an
    unseen one is among them.
    """

    name: str
    kind: Kind
    mean: float = 0.0
    spread: float = 0.0
    """0 for a column that did not vary in training, which is then always encoded as 0."""
    shares: dict[str, float] | None = None
    waves: dict[str, float] | None = None
    """The training mean of each of a date's waves that varied."""
    blank: float | None = None
    """In a tick box of numbers or dates, the number that a blank stands for."""

    @property
    def features(self) -> list[str]:
        if self.shares is None:
            return [self.name, *(f"{self.name}:{wave}" for wave in self.waves or ())]
        return [f"{self.name}={key}" for key in self.shares]

    @property
    def is_used(self) -> bool:
        return bool(self.spread or self.shares)

    def _numbers(self, values: pd.Series) -> NDArray[np.float64]:
        numbers = dates.days(values) if self.kind == "date" else values.to_numpy(float)
        return numbers if self.blank is None else np.where(np.isnan(numbers), self.blank, numbers)

    def _scaled(self, values: pd.Series) -> NDArray[np.float64]:
        return (self._numbers(values) - self.mean) / (self.spread or np.inf)

    def encode(self, values: pd.Series) -> NDArray[np.floating]:
        if self.shares is None:
            scaled = self._scaled(values)
            features = [np.where(np.abs(scaled) > FARTHEST, 0, scaled)]
            if self.waves:
                waves = dates.waves(self._numbers(values))
                features += [waves[wave] - mean for wave, mean in self.waves.items()]
            return np.nan_to_num(np.column_stack(features))
        codes = pd.Index(list(self.shares)).get_indexer(pd.Index(values))[:, None]
        if RARE in self.shares:
            is_rare = (codes < 0) & (values != "").to_numpy()[:, None]
            codes = np.where(is_rare, list(self.shares).index(RARE), codes)
        centred = (codes == np.arange(len(self.shares))) - np.array([*self.shares.values()], "f")
        return np.where(codes < 0, 0, centred)

    def out_of_range(self, values: pd.Series) -> list[Any]:
        """Returns the distinct values that `encode` treats as blank though they are not."""
        if self.shares:
            return [] if RARE in self.shares else list(set(values.tolist()) - {"", *self.shares})
        if not self.spread:
            return []
        return values[np.abs(self._scaled(values)) > FARTHEST].drop_duplicates().tolist()

    def notice(self, out_of_range: Iterable[Any]) -> str:
        """Returns the warning about the values that `out_of_range` found."""
        if self.shares:
            new = listed(sorted(out_of_range))
            return f"{self.name} has values unseen in training, taken as blank: {new}."
        return (
            f"{self.name} has values over {FARTHEST:,} standard deviations from those in "
            f"training, taken as blank: {listed(out_of_range)}."
        )


def _shares(values: pd.Series) -> dict[str, float]:
    filled = values[values != ""]
    if len(counts := filled.value_counts().sort_index()) > MAX_CATEGORIES:
        common = counts[counts >= _MIN_ROWS_UNPOOLED].nlargest(MAX_CATEGORIES - 1).sort_index()
        counts = pd.concat([common, pd.Series({RARE: len(filled) - common.sum()})])
    return {str(key): float(count / len(filled)) for key, count in counts.items()}


def _fit_tick_box(name: str, values: pd.Series) -> Column | None:
    """Fits a column that has one value or a blank. Returns None for any other."""
    is_text = values.dtype.kind not in "fM"
    ticks = values[values != ""] if is_text else values.dropna()
    if not _MIN_TICKS <= len(ticks) < len(values) or (ticks != ticks.iloc[0]).any():
        return None
    share = len(ticks) / len(values)
    if is_text:
        return Column(name, "category", shares={"": 1 - share, str(ticks.iloc[0]): share})
    kind: Kind = "date" if values.dtype.kind == "M" else "number"
    tick = float(dates.days(ticks)[0] if kind == "date" else ticks.iloc[0])
    blank = 0.0 if tick else -1.0
    mean, spread = blank + share * (tick - blank), abs(tick - blank) * (share * (1 - share)) ** 0.5
    return Column(name, kind, mean, spread, blank=blank)


def _fit_values(name: str, values: pd.Series, robust: bool) -> Column:
    if values.dtype.kind == "M":
        if not varies(days := dates.days(values.dropna())):
            return Column(name, "date")
        waves = {key: float(w.mean()) for key, w in dates.waves(days).items() if np.ptp(w) > 1e-6}
        return Column(name, "date", float(days.mean()), float(days.std()), waves=waves)
    if not pd.api.types.is_numeric_dtype(values):
        return Column(name, "category", shares=_shares(values))
    if not varies(values.to_numpy(float)):
        return Column(name, "number")
    values = pd.Series(tamed(values.dropna().to_numpy(float))) if robust else values
    return Column(name, "number", float(values.mean()), float(values.std(ddof=0)))


def fit_columns(parts: list[TableRows], robust: bool) -> Iterator[Column]:
    """Fits each column's encoding on the training rows of all domains."""
    for name, values in pd.concat(part.frame for part in parts).items():
        tick_box = _fit_tick_box(name, values) if parts[0].edition == EDITION else None
        column_format = parts[0].formats.get(name, ColumnFormat())
        yield replace(tick_box or _fit_values(name, values, robust), **vars(column_format))


@dataclass(frozen=True)
class Encoding:
    """Turns a source's inputs into the arrays or files that the pipeline takes."""

    kind: Literal["images", "array", "table", "nested"]
    shape: tuple[int, ...]
    """The shape of one encoded example. It is empty for nested inputs."""
    scale: float = 1.0
    """The divisor of arrays that are not uint8."""
    columns: tuple[Column, ...] = ()
    structure: Any = None
    """For nested inputs, each array's type and the shape of one of its rows."""
    ranges: Ranges | None = None
    """The values that are black and white in deep image files and in arrays.

    It is None for tables, nested inputs, and runs that began before run format 4.
    """

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        columns = tuple(
            Column(**c | {"exact": tuple(c.get("exact", ()))}) for c in stored["columns"]
        )
        structure = with_tuples(stored.get("structure"))
        shape, ranges = tuple(stored["shape"]), Ranges.from_json(stored.get("ranges"))
        return cls(stored["kind"], shape, stored["scale"], columns, structure, ranges)

    def zeros(self, *rows: int) -> Any:
        """Builds encoded inputs with these leading axes, to trace a model on."""
        return zeros_of(self.structure or f"float32{list(self.shape)}", rows)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {column.name: column.kind for column in self.columns}

    @property
    def features(self) -> list[str]:
        """A table's encoded columns, by name."""
        return [name for column in self.columns for name in column.features]

    @property
    def origins(self) -> list[str]:
        """For each of a table's features, the column that it comes from."""
        return [column.name for column in self.columns for _ in column.features]

    def notices(self, x: Rows) -> Iterator[str]:
        """Yields warnings about a table's out-of-range values, which are encoded as blanks."""
        columns = dict(x.frame.items()) if isinstance(x, TableRows) else {}
        for column in self.columns:
            if column.name in columns and (values := column.out_of_range(columns[column.name])):
                yield column.notice(values)

    def __call__(self, x: Rows) -> Rows:
        if self.kind == "nested":
            return match_structure(self.structure, x.tree if isinstance(x, NestedRows) else x)
        if isinstance(x, NestedRows) or isinstance(x, TableRows) != (self.kind == "table"):
            raise InputError(f"This model takes {'table rows' if self.columns else 'images'}.")
        if isinstance(x, TableRows):
            if list(x.frame.columns) != list(self.kinds):
                raise InputError(f"This model takes the columns {listed(self.kinds)}.")
            encoded = [column.encode(x.frame[column.name]) for column in self.columns]
            return np.concatenate(encoded, axis=1, dtype=np.float32)
        if isinstance(x, ImageFiles):
            x = x.read_with(self.ranges)
            return x if self.kind == "images" else self.match_channels(x.pixels(*self.shape[:2]))
        array = np.asarray(x)
        if array.shape[1:] != self.shape:
            raise InputError(
                f"This model takes examples of shape {self.shape}, not {array.shape[1:]}."
            )
        if self.ranges and self.kind == "images":
            return like_training_files(array, self.ranges)
        if self.ranges and self.ranges.floats:
            return like_training_arrays(array, self.ranges.floats)
        return array if array.dtype == np.uint8 else (array / self.scale).astype(np.float32)

    def match_channels(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Converts RGB images to grey if the model takes one channel."""
        if self.shape[-1] not in (1, 3):
            raise InputError(f"This model takes arrays of shape {self.shape}, not image files.")
        if self.shape[-1] == 3:
            return rgb
        return (rgb @ [[0.299], [0.587], [0.114]]).round().astype(np.uint8)


def fit_encoding(
    inputs: Iterable[Any], robust: bool = False, as_released: bool = False
) -> Encoding:
    """Learns from the training inputs how to turn any inputs into arrays for a model.

    A table's numbers and dates are standardised, and its categories become centred indicators.
    Arrays are scaled to at most 1 in absolute value. Nested inputs and token ids are not changed.

    Args:
        inputs: The `x` of each training domain. Leave out validation and test data.
        robust: Whether a column's mean and spread ignore how far out its outliers are.
        as_released: Whether to scale arrays as releases before run format 4 did.

    Returns:
        An `Encoding`. Call it on any `x`. Its `shape` is that of one encoded row.

    Example:
        >>> parts = idag_data.split(idag_data.load(patients, label="ill", domain="site"))
        >>> encoding = idag_data.fit_encoding(domain.x for domain in parts.train.values())
        >>> encoding.features, encoding(parts.validation["a"].x).shape[1:]
        (['age', 'dose'], (2,))
    """
    parts = list(inputs)
    if isinstance(parts[0], ImageFiles):
        return Encoding("images", (parts[0].size, parts[0].size, 3), ranges=fit_ranges(parts))
    if isinstance(parts[0], NestedRows):
        return Encoding("nested", (), structure=structure_of(parts[0].tree))
    if isinstance(parts[0], TableRows):
        columns = tuple(fit_columns(parts, robust))
        width = sum(len(column.features) for column in columns)
        if not 0 < width <= MAX_FEATURES:
            advice = (
                "Leave some out with --ignore." if width else "Give a column that is not blank."
            )
            raise InputError(
                f"The columns make {width:,} features, not 1 to {MAX_FEATURES:,}. {advice}"
            )
        return Encoding("table", (width,), columns=columns)
    scale, ranges = fit_scale(parts, as_released)
    return Encoding("array", parts[0].shape[1:], scale, ranges=ranges)
