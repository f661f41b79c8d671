"""The label's slopes on the features, and each domain's departure from them. NumPy, in float64.

A domain's slopes are θ = W⁻¹B, where B regresses the features on the label and W is the covariance
that this leaves. For classes they are linear discriminant analysis's estimate of the log odds. A
cause's slope stays the same when its own distribution shifts, and an effect's follows its strength.

A departure is B − Wθ for the θ that all domains share. That needs no domain's own inverse, so a
domain may be tiny or lack classes.
"""

from typing import NamedTuple

import numpy as np

from idag_jax.invariance.moments import FOLDS, Floats, Moments, whitening

RIDGE = 1e-3  # Keeps the slope of a feature that is a copy of the label finite.
_NULL_DRAWS = 24


class Domains(NamedTuple):
    """Holds each domain's covariances, and each fold's term in them.

    The label is whitened. So are the features, given the label, as a mean over the domains.
    """

    rows: Floats
    """[domain, fold]"""
    within: Floats
    """[domain, fold, feature, feature]: W."""
    with_label: Floats
    """[domain, fold, feature, label]. Only the noise differs between folds."""
    label: Floats
    """[domain, label, label]"""
    total: Floats
    """[domain, fold, feature, feature]: the features' whole covariance."""
    offsets: Floats
    """[domain, feature]: the features' means, less what the label's mean explains."""

    @property
    def weights(self) -> Floats:
        return self.rows.sum(1) / self.rows.sum()

    def mean(self, values: Floats) -> Floats:
        """Averages over the domains, which are the first axis."""
        return np.tensordot(self.weights, values, 1)

    def along(self, directions: Floats) -> "Domains":
        """Gives the same for the new features `z @ directions`."""
        within, total = (directions.T @ each @ directions for each in (self.within, self.total))
        with_label, offsets = directions.T @ self.with_label, self.offsets @ directions
        return Domains(self.rows, within, with_label, self.label, total, offsets)

    def average(self, values: Floats) -> float:
        """Averages one number for each domain."""
        return float(self.weights @ values)

    def errors(self, terms: Floats) -> Floats:
        """Turns [domain, fold, ...] terms of a sum into draws of its sampling error."""
        shares = self.rows / self.rows.sum(1, keepdims=True)
        shares = np.expand_dims(shares, tuple(range(2, terms.ndim)))
        return (terms - shares * terms.sum(1, keepdims=True)) * np.sqrt(FOLDS / (FOLDS - 1))


def whitened(by_fold: Moments) -> tuple[Domains, Floats]:
    """Reads [domain, fold] moments. Also gives the map from their features to the whitened ones."""
    rows, size = by_fold.counts, by_fold.squares.shape[-1] - 1
    counts, means = rows.sum(1)[:, None, None], by_fold.total(1).means
    terms = by_fold.scatter(means[:, None]) / counts[:, None]
    pooled = np.sum(terms.sum(1) * counts, 0) / counts.sum()
    code = whitening(pooled[size:, size:])
    total, cross = terms[..., :size, :size], terms[..., :size, size:] @ code
    label = code.T @ terms[..., size:, size:] @ code

    B = (cross.sum(1) @ np.linalg.pinv(label.sum(1), 1e-6, hermitian=True))[:, None]
    noise = cross - B @ label
    within = total - cross @ B.mT - B @ noise.mT
    fitted = 1 + np.linalg.matrix_rank(label.sum(1), 1e-6, hermitian=True)[:, None, None]
    within *= (counts / np.maximum(counts - fitted, 1))[:, None]
    within += RIDGE * total
    shared_out = (rows[..., None, None] / counts[:, None]) * cross.sum(1, keepdims=True)
    shifts = means - by_fold.total((0, 1)).means
    offsets = shifts[:, :size] - (B[:, 0] @ (shifts[:, size:] @ code)[..., None])[..., 0]
    domains = Domains(rows, within, noise + shared_out, label.sum(1), total, offsets)
    directions = whitening(domains.mean(within.sum(1)))
    return domains.along(directions), directions


def shared_slopes(domains: Domains) -> Floats:
    """Solves for the θ, [feature, label], at which the departures add up to zero."""
    from scipy.sparse.linalg import LinearOperator, cg  # Slow to import.

    within, target = domains.within.sum(1), domains.mean(domains.with_label.sum(1))

    def implied(slopes: Floats) -> Floats:
        return domains.mean(within @ slopes.reshape(target.shape) @ domains.label).ravel()

    system = LinearOperator((target.size,) * 2, implied, dtype=float)
    return cg(system, target.ravel(), rtol=1e-8, maxiter=100)[0].reshape(target.shape)


def _outer(values: Floats) -> Floats:
    """Sums the outer products of [..., feature, label] over all but the features."""
    flat = np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1)
    return flat @ flat.T


class Departures(NamedTuple):
    """Holds how the domains' slopes differ, each domain weighted by the root of its share."""

    shared: Floats
    """[feature, label]: θ."""
    values: Floats
    """[domain, feature, label]"""
    errors: Floats
    """[domain, fold, feature, label]. Their squares add up to the values' sampling variance."""

    def variation(self) -> tuple[Floats, Floats]:
        """Gives the variances beyond sampling noise, largest first, and their directions."""
        sizes, directions = np.linalg.eigh(_outer(self.values) - _outer(self.errors))
        return sizes[::-1], directions[:, ::-1]

    def by_chance(self) -> float:
        """Gives the largest variance that sampling alone shows, by a wild bootstrap of folds."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_NULL_DRAWS, *self.errors.shape[:2]))
        noise = _outer(self.errors)
        draws = (np.einsum("df,df...->d...", each, self.errors) for each in signs)
        return max(float(np.linalg.eigvalsh(_outer(draw) - noise)[-1]) for draw in draws)


def departures(domains: Domains) -> Departures:
    shared, weights = shared_slopes(domains), domains.weights[:, None, None, None]
    terms = (domains.with_label - domains.within @ shared @ domains.label[:, None]) * weights**0.5
    return Departures(shared, terms.sum(1), domains.errors(terms) * np.sqrt(1 - weights))
