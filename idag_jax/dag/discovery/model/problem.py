"""The linear Gaussian discovery problem: the data's covariances, and constraints on the edges."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Rows = NDArray[np.intp]
Edges = NDArray[np.bool_]
"""Indexed [effect, cause], like an adjacency matrix."""
Score = Literal["least-squares", "likelihood", "invariance"]

JITTER = 1e-10  # Added to variances, so that duplicate and constant columns stay solvable.


def rows_by_group(codes: NDArray[np.integer]) -> list[Rows]:
    """Returns the rows that have each code, for codes numbered from 0."""
    return [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]


def _covariance(X: Floats) -> Floats:
    centred = X - X.mean(0)
    return centred.T @ centred / len(X) + JITTER * np.eye(X.shape[1])


class DomainCovariances(NamedTuple):
    """The sufficient statistics of a linear Gaussian model.

    Attributes:
        counts: [domain]: the number of rows in each.
        within: [domain, n, n]: covariances about each domain's own mean.
        pooled: [n, n]: the covariance of all rows together.
    """

    counts: Floats
    within: Floats
    pooled: Floats


@dataclasses.dataclass(frozen=True)
class LinearProblem:
    """Numeric data, the score to minimise, and the edges that may or must exist.

    `X` is centred. For any score but least squares it is also standardised.
    """

    X: Floats
    domain: NDArray[np.integer]
    score: Score
    target: int | None
    allowed: Edges
    required: Edges

    @functools.cached_property
    def moments(self) -> DomainCovariances:
        pooled, groups = _covariance(self.X), rows_by_group(self.domain)
        within = [_covariance(self.X[rows]) for rows in groups] if len(groups) > 1 else [pooled]
        return DomainCovariances(np.bincount(self.domain).astype(float), np.stack(within), pooled)

    @functools.cached_property
    def binary_target(self) -> Rows | None:
        """The target as 0 and 1, if it takes two values."""
        if self.target is None or len(np.unique(y := self.X[:, self.target])) != 2:
            return None
        return (y == y.max()).astype(int)

    def resampled(self, rng: np.random.Generator) -> "LinearProblem":
        """Returns a bootstrap resample, stratified by domain."""
        rows = np.concatenate([rng.choice(rows, len(rows)) for rows in rows_by_group(self.domain)])
        return dataclasses.replace(self, X=self.X[rows], domain=self.domain[rows])
