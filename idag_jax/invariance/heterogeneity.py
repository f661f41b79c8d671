"""Cochran's test of whether the domains' estimates differ by more than their sampling errors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from idag_jax.invariance.moments import Floats


def group_mean_matrix(group: NDArray[np.integer]) -> Any:
    """Returns the sparse [groups, rows] matrix that takes each group's mean."""
    from scipy.sparse import csr_array  # Slow to import.

    return csr_array((1 / np.bincount(group)[group], (group, np.arange(len(group)))))


class Heterogeneity(NamedTuple):
    """The result of Cochran's test.

    Attributes:
        mean: The estimates' mean, weighted by their precisions.
        q: Cochran's Q: the sum of their squared distances from that mean, in standard errors.
        p_value: Q's, under the hypothesis that all estimate one value.
        between: Their variance beyond sampling error (DerSimonian and Laird). It may be negative.
    """

    mean: Floats
    q: float
    p_value: float
    between: float

    def exceeds(self, spread: Any, level: float) -> bool:
        """Tests that they differ significantly at `level`, with a deviation of `spread` or more."""
        return bool(self.p_value < level and self.between >= spread**2)


def heterogeneity(estimates: Floats, precisions: Floats) -> Heterogeneity:
    """Compares [domain] estimates, or [domain, k] ones whose precisions are [domain, k, k]."""
    values = estimates.reshape(len(estimates), -1, 1)
    weights = precisions.reshape(*values.shape[:2], -1)
    inverse, freedom = np.linalg.pinv(weights.sum(0), hermitian=True), values[1:].size
    mean = inverse @ np.sum(weights @ values, 0)
    q = float(np.sum((values - mean).mT @ weights @ (values - mean)))
    scale = np.trace(np.sum(weights - weights @ inverse @ weights, 0))
    between = (q - freedom) / scale if scale > 0 else 0.0
    return Heterogeneity(mean.reshape(estimates.shape[1:]), q, float(chdtrc(freedom, q)), between)
