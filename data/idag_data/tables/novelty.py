"""Warns when a table's rows are unlike those of every training domain, column by column."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Rows
from idag_data.errors import listed
from idag_data.tables.formats import TableRows

_CUTS = np.linspace(0, 1, 9)
_MIN_GAP = 0.4  # Between two cumulative distributions. For normals, a shift of one deviation.
_NOISE = 1.7  # Over √rows, the gap that chance passes once in 150 times.
_MIN_ROWS = 20  # A smaller domain would be unlike the others by chance.


class _Encoding(Protocol):
    """The part of the pipeline's `Encoding` that is used here."""

    @property
    def columns(self) -> tuple[Any, ...]: ...

    def __call__(self, x: Rows) -> Rows: ...


def _cdf(x: NDArray[Any], cuts: NDArray[Any]) -> NDArray[np.float64]:
    return np.array([(x <= cut).mean(0) for cut in cuts])


class Profile(NamedTuple):
    """Holds bounds on each encoded feature's distribution in the training domains."""

    cuts: Any
    """[cuts, features]: just under the least value, then quantiles up to the greatest."""
    least: Any
    """[cuts, features]: over the domains, the least share of rows at or below each cut."""
    most: Any


class OutOfRange:
    """Encodes a model's inputs, a part at a time, and collects those unlike training's."""

    def __init__(self, encoding: _Encoding, profile: Profile | None) -> None:
        self._encoding, self._profile = encoding, profile
        self._values: dict[str, dict[Any, None]] = {c.name: {} for c in encoding.columns}
        self._rows = 0
        self._counts_below: Any = 0.0
        self._far = Counter[tuple[int, ...]]()
        """The rows that have far-out values, counted by which features those are."""

    def encode(self, rows: Rows) -> Rows:
        """Encodes the rows, and records their out-of-range values and their distribution."""
        encoded = self._encoding(rows)
        if isinstance(rows, TableRows):
            for column in self._encoding.columns:
                values = column.out_of_range(rows.frame[column.name])
                self._values[column.name] |= dict.fromkeys(values)
        if self._profile and len(rows):
            x, cuts = np.asarray(encoded), np.asarray(self._profile.cuts, np.float32)
            self._rows += len(x)
            self._counts_below += len(x) * _cdf(x, cuts)
            margin = np.where(cuts[-1] > cuts[1], (cuts[-1] - cuts[1]) / 2, np.inf)
            far = (x < cuts[1] - margin) | (x > cuts[-1] + margin)
            self._far.update(tuple(row.nonzero()[0].tolist()) for row in far[far.any(1)])
        return encoded

    def notices(self) -> Iterator[str]:
        """Yields warnings about out-of-range values, and about columns that have shifted."""
        for column in self._encoding.columns:
            if values := self._values[column.name]:
                yield column.notice(values)
        if not (self._profile and self._rows):
            return
        names = np.array([c.name for c in self._encoding.columns for _ in c.features])
        shares = self._counts_below / self._rows
        gaps = np.maximum(self._profile.least - shares, shares - self._profile.most).max(0)
        shifted = gaps > _MIN_GAP + _NOISE / np.sqrt(self._rows)
        if shifted.any():
            yield (
                f"These rows are unlike every training site in {_listed(names[shifted])}, "
                "so trust the predictions less."
            )
        reported = set(np.flatnonzero(np.isin(names, names[shifted])).tolist())
        if far := {key: count for key, count in self._far.items() if set(key) - reported}:
            features = sorted(set().union(*far) - reported)
            yield (
                f"{sum(far.values()):,} of {self._rows:,} rows are unlike every training site, "
                f"with values far outside the range seen in {_listed(names[features])}."
            )


def _listed(names: Iterable[str]) -> str:
    return listed(dict.fromkeys(map(str, names)))


def fit_profile(domains: Iterable[Any]) -> Profile:
    """Computes the `Profile` of the training domains, from each one's encoded rows."""
    pooled = np.concatenate(parts := list(domains))
    cuts = np.quantile(pooled, _CUTS, axis=0, method="nearest")
    cuts = np.vstack([np.nextafter(cuts[0], -np.inf, dtype=cuts.dtype), cuts])
    least = most = _cdf(pooled, cuts)
    for shares in (_cdf(x, cuts) for x in parts if len(x) >= _MIN_ROWS):
        least, most = np.minimum(least, shares), np.maximum(most, shares)
    return Profile(cuts.tolist(), least.round(2).tolist(), most.round(2).tolist())
