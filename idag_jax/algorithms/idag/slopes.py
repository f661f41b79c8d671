"""Measures the label's slopes on the inputs, and how they vary between domains. NumPy, in float64.

A domain's slopes are θ = W⁻¹B, where B regresses the inputs on the label and W is the covariance
that this leaves. For classes they are linear discriminant analysis's estimate of the log odds. A
cause's θ stays the same when its own distribution shifts, and an effect's follows its strength.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, cg

Floats = NDArray[np.floating]

_ROUNDING = 1e-5  # Variances are summed in float32, so any smaller share of one is zero.
_RIDGE = 1e-3  # Keeps the slope of an input that is a copy of the label finite.
_ROWS_TO_A_DIRECTION = 5


def _whitening(covariance: Floats, most: int | None = None) -> Floats:
    """Returns [n, rank] directions, of variance 1 and uncorrelated: the `most` largest."""
    variances, axes = np.linalg.eigh(covariance)
    real = np.flatnonzero(variances > _ROUNDING * variances.max(initial=1))[::-1][:most]
    return axes[:, real] / np.sqrt(variances[real])


class Domains(NamedTuple):
    """Holds each domain's covariances, for standardised inputs and a whitened label."""

    counts: Floats
    """[domain]"""
    inputs: Floats
    """[domain, input, input]"""
    with_label: Floats
    """[domain, input, label]"""
    label: Floats
    """[domain, label, label]"""

    def pooled(self, values: Floats) -> Floats:
        return np.tensordot(self.counts / self.counts.sum(), values, 1)

    def along(self, directions: Floats) -> "Domains":
        """Returns the same for the new inputs `x @ directions`."""
        inputs = directions.T @ self.inputs @ directions
        return self._replace(inputs=inputs, with_label=directions.T @ self.with_label)

    def only(self, columns: NDArray[np.bool_]) -> "Domains":
        inputs = self.inputs[:, columns][:, :, columns]
        return self._replace(inputs=inputs, with_label=self.with_label[:, columns])


def standardised(products: Floats, width: int) -> tuple[Domains, Floats]:
    """Reads each domain's summed products of (inputs, label, 1).

    Also returns the factor that standardises each input: 0 if it varies within no domain.
    """
    products = products[products[:, -1, -1] > 0]
    counts = products[:, -1, -1]
    moments = products / counts[:, None, None]
    spread = moments[:, :-1, :-1] - moments[:, :-1, -1:] * moments[:, -1:, :-1]
    variances, squares = (counts @ np.einsum("dii->di", each) for each in (spread, moments))
    varies = variances > _ROUNDING * squares[:-1]
    scales = varies * np.sqrt(counts.sum() / np.where(varies, variances, 1))
    spread *= np.outer(scales, scales)
    label = spread[:, width:, width:]
    code = _whitening(np.tensordot(counts / counts.sum(), label, 1))
    if code.shape[1] == 1:  # So that a slope is positive toward the larger number or later class.
        code *= np.sign(code[np.flatnonzero(np.abs(code) > 1e-6)[-1]])
    with_label = spread[:, :width, width:] @ code
    return Domains(counts, spread[:, :width, :width], with_label, code.T @ label @ code), scales[
        :width
    ]


class Slopes(NamedTuple):
    """Holds the slopes that all domains share, and the domains' departures from them."""

    basis: Floats
    """[input, direction]. Given the label, these directions are uncorrelated, with variance 1."""
    shared: Floats
    """[direction, label]"""
    departures: Floats
    """[any, direction], scaled so that sampling noise has variance 1."""
    freedom: int
    """The departures' degrees of freedom in one direction."""
    rows: float

    @property
    def signal(self) -> float:
        """How far the label moves the inputs, as a squared distance, less what chance gives."""
        return float(np.sum(self.shared**2) - self.shared.size / self.rows)

    def drifting(self, margin: float) -> tuple[Floats, Floats]:
        """Finds the directions whose slopes vary by more than sampling noise.

        Returns the share of the label's unexplained variance that each one's variation accounts
        for, largest first, and the directions, [direction, found].
        """
        _, sizes, directions = np.linalg.svd(self.departures, full_matrices=False)
        noise = np.sqrt(len(self.shared)) + np.sqrt(self.freedom)
        real = (sizes > noise + margin) & (self.freedom > 0)
        labels = max(self.shared.shape[1], 1)
        return (sizes[real] ** 2 - noise**2) / self.rows / labels, directions[real].T


def fit_slopes(domains: Domains) -> Slopes:
    """Fits the shared slopes. It inverts no domain's own covariance, so domains may be tiny."""
    counts, rows = domains.counts, float(domains.counts.sum())
    codes = [_whitening(label) for label in domains.label]  # A domain may lack a class.
    moved = [each @ code for each, code in zip(domains.with_label, codes, strict=True)]
    left = domains.inputs - np.stack([each @ each.T for each in moved])
    fitted = np.array([1 + code.shape[1] for code in codes])
    left *= (counts / np.maximum(counts - fitted, 1))[:, None, None]

    basis = _whitening(domains.pooled(domains.inputs), int(rows) // _ROWS_TO_A_DIRECTION)
    basis = basis @ _whitening(
        basis.T @ domains.pooled(left) @ basis + _RIDGE * np.eye(basis.shape[1])
    )
    left = basis.T @ left @ basis + basis.T @ domains.inputs @ basis * _RIDGE
    target = basis.T @ domains.pooled(domains.with_label)

    def implied(slopes: Floats) -> Floats:
        return domains.pooled(left @ slopes.reshape(target.shape) @ domains.label).ravel()

    shared = target
    if target.size:
        system = LinearOperator((target.size,) * 2, implied, dtype=float)
        shared = cg(system, target.ravel(), maxiter=50)[0].reshape(target.shape)

    departures = [np.zeros((0, len(shared)))]
    for count, own, within, label, code in zip(
        counts, moved, left, domains.label, codes, strict=True
    ):
        slopes = shared @ label @ code
        gap, noise = basis.T @ own - within @ slopes, slopes.T @ within @ slopes
        spread = max(np.trace(within) / max(len(within), 1), 1)
        departures.append(
            np.sqrt(count / spread) * (gap @ _whitening(np.eye(len(noise)) + noise)).T
        )
    stacked = np.concatenate(departures)
    return Slopes(basis, shared, stacked, max(len(stacked) - shared.shape[1], 0), rows)
