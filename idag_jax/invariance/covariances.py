"""The features' and the label's covariances within domains, and the signal in them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.moments import Floats, Moments, whitening

Flags = NDArray[np.bool_]

RIDGE = 1e-3  # The indicators of a categorical column are collinear.

_ROUNDING = 1e-5  # Variances are summed in float32, so any smaller share of one is zero.


class Covariances(NamedTuple):
    """Covariances about each domain's own mean, averaged over the rows.

    The features are standardised, and the label is whitened.

    Attributes:
        rows: The number of rows.
        features: [features, features]
        with_label: [features, label]
        scales: The factor that standardised each feature: 0 if it varies within no domain.
    """

    rows: float
    features: Floats
    with_label: Floats
    scales: Floats

    def only(self, columns: Flags) -> "Covariances":
        """Returns the covariances of some columns."""
        features = self.features[np.ix_(columns, columns)]
        return Covariances(self.rows, features, self.with_label[columns], self.scales[columns])

    def signal(self, without: Floats | None = None) -> float:
        """Returns how far the label moves the features: a debiased squared Mahalanobis distance.

        `without` is the `write` of any children that are first projected out.
        """
        moves = self.with_label[:, :0] if without is None else self.scales[:, None] * without
        noise = self.features - self.with_label @ self.with_label.T + RIDGE * np.eye(len(moves))
        both, count = np.hstack([moves, self.with_label]), moves.shape[1]
        products = both.T @ np.linalg.solve(noise, both)
        cross = products[:count, count:]
        lost = np.sum(cross * (np.linalg.pinv(products[:count, :count]) @ cross))
        return float(np.trace(products[count:, count:]) - lost - self.with_label.size / self.rows)


def within_domains(pooled: Moments, counts: Any, means: Floats) -> Covariances:
    """Returns the covariances, from pooled moments and each domain's count and `Moments.means`."""
    width, rows = len(pooled.squares) - 1, max(float(pooled.counts), 1)
    shifts = means - pooled.means
    covariance = (pooled.scatter() - shifts.T * counts @ shifts) / rows
    variances = np.diag(covariance)
    squares = np.append(np.diag(pooled.squares)[:width], pooled.label_squares) / rows
    varies = variances > _ROUNDING * squares
    scales = varies / np.sqrt(np.where(varies, variances, 1))
    covariance *= np.outer(scales, scales)
    axes = whitening(covariance[width:, width:])
    if axes.shape[1] == 1:  # So that a slope is positive toward the larger number or later class.
        axes *= np.sign(axes[np.flatnonzero(np.abs(axes) > 1e-6)[-1]])
    with_label = covariance[:width, width:] @ axes
    return Covariances(rows, covariance[:width, :width], with_label, scales[:width])


def projected(moments: Moments, axes: Floats, centre: Any = 0.0) -> Moments:
    """Returns the moments that `(x − centre) @ axes` would have had."""
    matrix = np.pad(axes, (0, 1))
    matrix[-1] = np.append(-np.broadcast_to(centre, len(axes)) @ axes, 1)
    squares, with_label = matrix.T @ moments.squares @ matrix, matrix.T @ moments.with_label
    return Moments(squares, with_label, moments.label_squares)
