"""Tells when a table's rows are unlike those of every training domain, column by column."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Rows
from idag_data.errors import listed
from idag_data.pipeline.encoding import Encoding
from idag_data.tables.source import TableRows

_CUTS = np.linspace(0, 1, 9)
_LEAST_GAP = 0.4  # Between two cumulative distributions. For normals, a shift of one deviation.
_NOISE = 1.7  # Over √rows, the gap that chance passes once in 150 times.
_LEAST_ROWS = 20  # A smaller domain would be unlike the others by chance.


def _shares_up_to(x: NDArray[Any], cuts: NDArray[Any]) -> NDArray[np.float64]:
    return np.array([(x <= cut).mean(0) for cut in cuts])


class Profile(NamedTuple):
    """Holds bounds on each encoded feature's distribution in the training domains."""

    cuts: Any
    """[cuts, features]: just under the least value, then quantiles up to the greatest."""
    least: Any
    """[cuts, features]: over the domains, the least share of rows at or below each cut."""
    most: Any


class Surprises:
    """Gathers what is unlike training in a model's inputs, which may come a part at a time."""

    def __init__(self, encoding: Encoding, profile: Profile | None) -> None:
        self._encoding, self._profile = encoding, profile
        self._strange: dict[str, dict[Any, None]] = {name: {} for name in encoding.kinds}
        self._rows = 0
        self._up_to_cuts: Any = 0.0
        self._far = Counter[tuple[int, ...]]()
        """The rows that have far-out values, counted by which features those are."""

    def encode(self, rows: Rows) -> Rows:
        """Encodes the rows, and takes note of them."""
        encoded = self._encoding(rows)
        if isinstance(rows, TableRows):
            for column in self._encoding.columns:
                self._strange[column.name] |= dict.fromkeys(column.strange(rows.frame[column.name]))
        if self._profile and len(rows):
            x, cuts = np.asarray(encoded), np.asarray(self._profile.cuts, np.float32)
            self._rows += len(x)
            self._up_to_cuts += len(x) * _shares_up_to(x, cuts)
            reach = np.where(cuts[-1] > cuts[1], (cuts[-1] - cuts[1]) / 2, np.inf)
            far = (x < cuts[1] - reach) | (x > cuts[-1] + reach)
            self._far.update(tuple(row.nonzero()[0].tolist()) for row in far[far.any(1)])
        return encoded

    def notices(self) -> Iterator[str]:
        """Names the columns that have strange values, or are like no mixture of the domains."""
        for column in self._encoding.columns:
            if strange := self._strange[column.name]:
                yield column.notice(strange)
        if not (self._profile and self._rows):
            return
        names, shares = np.array(self._encoding.origins), self._up_to_cuts / self._rows
        gaps = np.maximum(self._profile.least - shares, shares - self._profile.most).max(0)
        shifted = gaps > _LEAST_GAP + _NOISE / np.sqrt(self._rows)
        if shifted.any():
            yield (
                f"These rows are unlike every training site in {_listed(names[shifted])}, "
                "so trust the predictions less."
            )
        named = set(np.flatnonzero(np.isin(names, names[shifted])).tolist())
        if far := {which: count for which, count in self._far.items() if set(which) - named}:
            features = sorted(set().union(*far) - named)
            yield (
                f"{sum(far.values()):,} of {self._rows:,} rows are unlike every training site, "
                f"with values far outside the range seen in {_listed(names[features])}."
            )


def _listed(names: Iterable[str]) -> str:
    return listed(dict.fromkeys(map(str, names)))


def profile_of(domains: Iterable[Any]) -> Profile:
    """Takes each training domain's encoded rows."""
    whole = np.concatenate(parts := list(domains))
    cuts = np.quantile(whole, _CUTS, axis=0, method="nearest")
    cuts = np.vstack([np.nextafter(cuts[0], -np.inf, dtype=cuts.dtype), cuts])
    least = most = _shares_up_to(whole, cuts)
    for shares in (_shares_up_to(x, cuts) for x in parts if len(x) >= _LEAST_ROWS):
        least, most = np.minimum(least, shares), np.maximum(most, shares)
    return Profile(cuts.tolist(), least.round(2).tolist(), most.round(2).tolist())
