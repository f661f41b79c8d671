"""Classifies single columns: those whose slopes vary, those that carry children, and the parents.

That a column's slope varies takes less evidence than that it is a child, and is no proof of it.
"""

import numpy as np
from scipy.special import chdtri, ndtr

from idag_jax.invariance.children import Children
from idag_jax.invariance.covariances import RIDGE, Covariances, Flags, projected
from idag_jax.invariance.moments import Floats, Moments, whitening
from idag_jax.invariance.slopes import FoldCovariances, shared_slopes, whitened

_NOISE_MARGIN = 2  # In standard deviations.
_MAX_VARIATION = 0.04 / 3  # As a share of the label's unexplained variance.
_DROPPED_SHARE = 0.1  # Columns whose slopes vary this share of the largest are dropped with it.
_ROWS_PER_DIRECTION = 5
_MIN_LOADING = 0.01  # Squared, and summed over the children.
# Bounds on the other columns' signal, over the signal that projecting the children out leaves.
_MIN_SIGNAL, _MAX_SIGNAL = 0.6, 1.2


def _scaled_departures(domains: FoldCovariances, shared: Floats) -> Floats:
    """Stacks the domains' departures from the shared slopes, scaled to a Gaussian noise of 1."""
    scaled = []
    parts = (part.sum(1) for part in (domains.rows, domains.with_label, domains.within))
    for rows, with_label, within, label in zip(*parts, domains.label, strict=True):
        axes = whitening(label)[:, : np.linalg.matrix_rank(label, 1e-5)]
        slopes = shared @ label @ axes
        noise = np.eye(axes.shape[1]) + slopes.T @ within @ slopes
        gaps = (with_label @ axes - within @ slopes) @ whitening(noise)
        scaled.append(np.sqrt(rows / max(np.trace(within) / len(within), 1)) * gaps.T)
    return np.concatenate(scaled)


def _slope_variation(by_domain: Moments, axes: Floats) -> Floats | None:
    """Measures how far each column's slope varies. Returns None if together they hardly do."""
    domains, directions = whitened(by_domain.select(np.s_[:, None]))
    if not domains.with_label.size:
        return None
    shared, basis = shared_slopes(domains), axes @ directions
    departures, labels = _scaled_departures(domains, shared), shared.shape[1]
    freedom, sizes = max(len(departures) - labels, 0), np.linalg.svdvals(departures)[:labels]
    noise = np.sqrt(len(shared)) + np.sqrt(freedom)
    excess = np.sum(sizes**2 - noise**2, where=sizes > noise + _NOISE_MARGIN)
    if not freedom or excess <= _MAX_VARIATION * labels * domains.rows.sum():
        return None
    by_column = np.sum((departures @ basis.T) ** 2, 0) / np.maximum(np.sum(basis**2, 1), 1e-18)
    return np.maximum(by_column - (np.sqrt(freedom) + _NOISE_MARGIN) ** 2, 0)


def invariant_columns(by_domain: Moments, covariances: Covariances) -> Flags:
    """Marks the columns with invariant slopes, by dropping those that vary most until none does."""
    by_domain = by_domain.select(by_domain.counts > 0)
    steady = (covariances.scales > 0) & bool(covariances.with_label.size)
    limit = int(covariances.rows) // _ROWS_PER_DIRECTION
    while steady.any():
        axes = whitening(covariances.only(steady).features, limit)
        on_columns = np.diag(covariances.scales)[:, steady] @ axes
        if (variation := _slope_variation(projected(by_domain, on_columns), axes)) is None:
            break
        steady[steady] = variation < _DROPPED_SHARE * variation.max()
    return steady


def child_columns(children: Children, by_domain: Moments, covariances: Covariances) -> Flags:
    """Marks the columns that carry the children, or none if they are mixed with the causes."""
    carries = np.sum(np.square(children.loadings), axis=1) > _MIN_LOADING
    carries &= ~invariant_columns(by_domain, covariances)
    others, projection = covariances.only(~carries).signal(), covariances.signal(children.write)
    return carries & (_MIN_SIGNAL * projection < others < _MAX_SIGNAL * projection)


def stepwise_parents(covariances: Covariances, candidates: Flags, margin: float) -> Flags:
    """Selects parents forward and then backward, by slopes of `margin` standard errors or more."""
    if not margin:
        return candidates
    covariance = covariances.features + RIDGE * np.eye(len(candidates))
    with_label, parents = covariances.with_label, np.zeros_like(candidates)
    min_gain = chdtri(with_label.shape[1], 2 * ndtr(-margin)) / covariances.rows
    partial, cross, unexplained = covariance.copy(), with_label.copy(), np.eye(with_label.shape[1])
    while (remaining := candidates & ~parents).any():
        gains = np.sum(cross @ np.linalg.pinv(unexplained) * cross, axis=1)
        gains = remaining * gains / np.maximum(np.diag(partial), RIDGE)
        if not gains[best := gains.argmax()] > min_gain:
            break
        parents[best], weights = True, partial[best] / partial[best, best]
        unexplained -= np.outer(cross[best], cross[best]) / partial[best, best]
        cross -= np.outer(weights, cross[best])
        partial -= np.outer(weights, partial[best])
    while parents.any():
        precision = np.linalg.inv(covariance[np.ix_(parents, parents)])
        slopes = precision @ with_label[parents]
        gains = np.sum(slopes @ np.linalg.pinv(unexplained) * slopes, axis=1) / np.diag(precision)
        if gains.min() > min_gain:
            break
        parents[np.flatnonzero(parents)[gains.argmin()]] = False
    return parents
