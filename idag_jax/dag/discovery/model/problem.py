"""What discovery knows of the data: moments by domain, and which edges may or must exist."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Edges = NDArray[np.bool_]
"""[effect, cause], like an adjacency matrix."""
Score = Literal["least-squares", "likelihood", "invariance"]

_JITTER = 1e-10  # Keeps duplicate and constant columns solvable.


@dataclass(frozen=True)
class Moments:
    """Holds all that a linear Gaussian model needs, so that later steps never read the rows."""

    counts: Floats
    """[domain]: the number of rows in each."""
    within: Floats
    """[domain, n, n]: covariances about each domain's own mean."""
    pooled: Floats
    """[n, n]: the covariance of all rows together."""


def moments(X: Floats, domain: NDArray[np.integer]) -> Moments:
    def covariance(rows: Floats) -> Floats:
        centred = rows - rows.mean(0)
        return centred.T @ centred / len(rows) + _JITTER * np.eye(rows.shape[1])

    pooled, counts = covariance(X), np.bincount(domain)
    within = (
        [covariance(X[domain == e]) for e in range(len(counts))] if len(counts) > 1 else [pooled]
    )
    return Moments(counts.astype(float), np.stack(within), pooled)


@dataclass(frozen=True)
class Problem:
    """Holds the data and the constraints of a discovery.

    The rows are centred. For any score but least squares they are also standardised.
    """

    X: Floats
    domain: NDArray[np.integer]
    score: Score
    target: int | None
    allowed: Edges
    required: Edges

    @functools.cached_property
    def moments(self) -> Moments:
        return moments(self.X, self.domain)

    @functools.cached_property
    def binary_target(self) -> Floats | None:
        """The target as 0 and 1, if it takes two values."""
        if self.target is None or len(np.unique(y := self.X[:, self.target])) != 2:
            return None
        return (y == y.max()).astype(float)

    def resampled(self, rng: np.random.Generator) -> "Problem":
        """Rows drawn with replacement, within each domain."""
        groups = (np.flatnonzero(self.domain == e) for e in range(self.domain.max() + 1))
        rows = np.concatenate([rng.choice(group, len(group)) for group in groups])
        return dataclasses.replace(self, X=self.X[rows], domain=self.domain[rows])
