"""The label's slopes on the features, and each domain's departure from them. NumPy, in float64.

A domain's slopes are θ = W⁻¹B, where B regresses the features on the label and W is the residual
covariance. For classes they are linear discriminant analysis's estimate of the log odds. A cause's
slope stays the same when its own distribution shifts, and an effect's follows its strength.

A departure is B − Wθ for the θ that all domains share. That needs no domain's own inverse, so a
domain may be tiny or lack classes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from idag_jax.invariance.moments import FOLDS, Floats, Moments, whitening

RIDGE = 1e-3  # Keeps the slope of a feature that is a copy of the label finite.
_NULL_DRAWS = 24


class FoldCovariances(NamedTuple):
    """Each domain's covariances, split into the terms that its folds contribute.

    The label is whitened. So are the features, given the label, as a mean over the domains.

    Attributes:
        rows: [domain, fold]: the number of rows.
        within: [domain, fold, feature, feature]: W, the features' covariance given the label.
        with_label: [domain, fold, feature, label]. Only the noise differs between folds.
        label: [domain, label, label]: the label's covariance.
        total: [domain, fold, feature, feature]: the features' marginal covariance.
        offsets: [domain, feature]: the features' means, less what the label's mean explains.
    """

    rows: Floats
    within: Floats
    with_label: Floats
    label: Floats
    total: Floats
    offsets: Floats

    @property
    def weights(self) -> Floats:
        """Each domain's share of the rows."""
        return self.rows.sum(1) / self.rows.sum()

    def mean(self, values: Floats) -> Any:
        """Averages over the domains, which are the first axis."""
        return np.tensordot(self.weights, values, 1)

    def along(self, directions: Floats) -> "FoldCovariances":
        """Returns the covariances of the new features `z @ directions`."""
        within, total = (directions.T @ m @ directions for m in (self.within, self.total))
        with_label, offsets = directions.T @ self.with_label, self.offsets @ directions
        return FoldCovariances(self.rows, within, with_label, self.label, total, offsets)

    def errors(self, terms: Floats) -> Floats:
        """Turns the [domain, fold, ...] terms of a sum into draws of its sampling error."""
        shares = self.rows / self.rows.sum(1, keepdims=True)
        shares = np.expand_dims(shares, tuple(range(2, terms.ndim)))
        return (terms - shares * terms.sum(1, keepdims=True)) * np.sqrt(FOLDS / (FOLDS - 1))


def whitened(by_fold: Moments) -> tuple[FoldCovariances, Floats]:
    """Returns the covariances of [domain, fold] moments, and the map that whitens the features."""
    rows, size = by_fold.counts, by_fold.squares.shape[-1] - 1
    counts, means = rows.sum(1)[:, None, None], by_fold.total(1).means
    terms = by_fold.scatter(means[:, None]) / counts[:, None]
    pooled = np.sum(terms.sum(1) * counts, 0) / counts.sum()
    label_axes = whitening(pooled[size:, size:])
    total, cross = terms[..., :size, :size], terms[..., :size, size:] @ label_axes
    label = label_axes.T @ terms[..., size:, size:] @ label_axes

    B = (cross.sum(1) @ np.linalg.pinv(label.sum(1), 1e-6, hermitian=True))[:, None]
    noise = cross - B @ label
    within = total - cross @ B.mT - B @ noise.mT
    parameters = 1 + np.linalg.matrix_rank(label.sum(1), 1e-6, hermitian=True)[:, None, None]
    within *= (counts / np.maximum(counts - parameters, 1))[:, None]
    within += RIDGE * total
    expected = (rows[..., None, None] / counts[:, None]) * cross.sum(1, keepdims=True)
    shifts = means - by_fold.total((0, 1)).means
    offsets = shifts[:, :size] - (B[:, 0] @ (shifts[:, size:] @ label_axes)[..., None])[..., 0]
    domains = FoldCovariances(rows, within, noise + expected, label.sum(1), total, offsets)
    directions = whitening(domains.mean(within.sum(1)))
    return domains.along(directions), directions


def solve_cg(operator: Callable[[Floats], Floats], target: Floats, **options: float) -> Floats:
    """Solves `operator(X) = target` for a matrix X. `options` go to SciPy's conjugate gradients."""
    from scipy.sparse.linalg import LinearOperator, cg  # Slow to import.

    shape, size = target.shape, target.size
    system = LinearOperator((size, size), lambda x: operator(x.reshape(shape)).ravel(), dtype=float)
    return cg(system, target.ravel(), **options)[0].reshape(shape)


def shared_slopes(domains: FoldCovariances) -> Floats:
    """Solves for the θ, [feature, label], at which the departures add up to zero."""
    W, target = domains.within.sum(1), domains.mean(domains.with_label.sum(1))
    return solve_cg(lambda T: domains.mean(W @ T @ domains.label), target, rtol=1e-8, maxiter=100)


def _outer(values: Floats) -> Floats:
    """Sums the outer products of [..., feature, label] over all axes but the features'."""
    flat = np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1)
    return flat @ flat.T


class Departures:
    """How the domains' slopes differ, each domain weighted by the root of its share of the rows.

    Attributes:
        shared: [feature, label]: θ.
        values: [domain, feature, label]: the departures.
        errors: [domain, fold, feature, label]. Their squares sum to the values' sampling variance.
    """

    def __init__(self, domains: FoldCovariances) -> None:
        self.shared, weights = shared_slopes(domains), domains.weights[:, None, None, None]
        implied = domains.within @ self.shared @ domains.label[:, None]
        terms = (domains.with_label - implied) * weights**0.5
        self.values, self.errors = terms.sum(1), domains.errors(terms) * np.sqrt(1 - weights)

    def principal_variances(self) -> tuple[Floats, Floats]:
        """Returns the variances beyond sampling noise, largest first, and their directions."""
        variances, directions = np.linalg.eigh(_outer(self.values) - _outer(self.errors))
        return variances[::-1], directions[:, ::-1]

    def null_variance(self) -> float:
        """Returns the largest variance that sampling alone gives, by a wild bootstrap of folds."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_NULL_DRAWS, *self.errors.shape[:2]))
        noise = _outer(self.errors)
        draws = (np.einsum("df,df...->d...", sign, self.errors) for sign in signs)
        return max(float(np.linalg.eigvalsh(_outer(draw) - noise)[-1]) for draw in draws)
