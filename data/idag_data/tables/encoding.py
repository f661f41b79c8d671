"""Encodes a table's columns as features, with statistics fitted on the training rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import listed
from idag_data.options import EDITION
from idag_data.tables import dates
from idag_data.tables.formats import ColumnFormat, Kind, TableRows
from idag_data.tables.scale import clip_outliers, varies

MAX_CATEGORIES = 1000  # In a column with more, the rare ones are pooled.
RARE = "(RARE)"  # No category has this key, as only short codes keep their capitals.
MAX_DEVIATIONS = 10_000  # In standard deviations. A value farther out is treated as blank.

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
            features = [np.where(np.abs(scaled) > MAX_DEVIATIONS, 0, scaled)]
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
        return values[np.abs(self._scaled(values)) > MAX_DEVIATIONS].drop_duplicates().tolist()

    def notice(self, out_of_range: Iterable[Any]) -> str:
        """Returns the warning about the values that `out_of_range` found."""
        if self.shares:
            new = listed(sorted(out_of_range))
            return f"{self.name} has values unseen in training, taken as blank: {new}."
        return (
            f"{self.name} has values over {MAX_DEVIATIONS:,} standard deviations from those in "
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
    values = pd.Series(clip_outliers(values.dropna().to_numpy(float))) if robust else values
    return Column(name, "number", float(values.mean()), float(values.std(ddof=0)))


def fit_columns(parts: list[TableRows], robust: bool) -> Iterator[Column]:
    """Fits each column's encoding on the training rows of all domains."""
    for name, values in pd.concat(part.frame for part in parts).items():
        tick_box = _fit_tick_box(name, values) if parts[0].edition == EDITION else None
        column_format = parts[0].formats.get(name, ColumnFormat())
        yield replace(tick_box or _fit_values(name, values, robust), **vars(column_format))
