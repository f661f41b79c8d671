"""Sorts single columns: those whose slopes vary, those that carry children, and the parents.

That a column's slope varies takes less evidence than that it is a child, and is no proof of it.
"""

import numpy as np
from scipy.special import chdtri, ndtr

from idag_jax.invariance.children import Children
from idag_jax.invariance.covariances import RIDGE, Covariances, Flags, projected
from idag_jax.invariance.moments import Floats, Moments, whitening
from idag_jax.invariance.slopes import Domains, shared_slopes, whitened

_NOISE_MARGIN = 2  # In standard deviations.
_MOST_VARIATION = 0.04 / 3  # As a share of the label's unexplained variance.
_LESSER = 0.1  # Columns whose slopes vary this much less than the most are taken out with it.
_ROWS_TO_A_DIRECTION = 5
_LEAST_LOADING = 0.01  # Squared, and summed over the children.
# What the other columns may hold of the signal that a projection keeps. More is the children's.
_LEAST_LEFT, _MOST_LEFT = 0.6, 1.2


def _scaled_departures(domains: Domains, shared: Floats) -> Floats:
    """Stacks the domains' departures from the shared slopes, scaled to a Gaussian noise of 1."""
    found = []
    parts = (each.sum(1) for each in (domains.rows, domains.with_label, domains.within))
    for rows, with_label, within, label in zip(*parts, domains.label, strict=True):
        code = whitening(label)[:, : np.linalg.matrix_rank(label, 1e-5)]
        slopes = shared @ label @ code
        noise = np.eye(code.shape[1]) + slopes.T @ within @ slopes
        gaps = (with_label @ code - within @ slopes) @ whitening(noise)
        found.append(np.sqrt(rows / max(np.trace(within) / len(within), 1)) * gaps.T)
    return np.concatenate(found)


def _varying(by_domain: Moments, axes: Floats) -> Floats | None:
    """Measures how far each column's slope varies. It gives None if together they hardly do."""
    domains, directions = whitened(Moments(*(part[:, None] for part in by_domain)))
    if not domains.with_label.size:
        return None
    shared, basis = shared_slopes(domains), axes @ directions
    departures, labels = _scaled_departures(domains, shared), shared.shape[1]
    freedom, sizes = max(len(departures) - labels, 0), np.linalg.svdvals(departures)[:labels]
    noise = np.sqrt(len(shared)) + np.sqrt(freedom)
    excess = np.sum(sizes**2 - noise**2, where=sizes > noise + _NOISE_MARGIN)
    if not freedom or excess <= _MOST_VARIATION * labels * domains.rows.sum():
        return None
    own = np.sum((departures @ basis.T) ** 2, 0) / np.maximum(np.sum(basis**2, 1), 1e-18)
    return np.maximum(own - (np.sqrt(freedom) + _NOISE_MARGIN) ** 2, 0)


def steady_columns(by_domain: Moments, covariances: Covariances) -> Flags:
    """Takes out the columns whose slopes vary most, until those of the rest hardly do."""
    by_domain = Moments(*(part[by_domain.counts > 0] for part in by_domain))
    steady = (covariances.scales > 0) & bool(covariances.with_label.size)
    most = int(covariances.rows) // _ROWS_TO_A_DIRECTION
    while steady.any():
        axes = whitening(covariances.only(steady).features, most)
        on_columns = np.diag(covariances.scales)[:, steady] @ axes
        if (varying := _varying(projected(by_domain, on_columns), axes)) is None:
            break
        steady[steady] = varying < _LESSER * varying.max()
    return steady


def carriers(children: Children, by_domain: Moments, covariances: Covariances) -> Flags:
    """Marks the columns that carry the children, or none if they are mixed with the causes."""
    carries = np.sum(np.square(children.loadings), axis=1) > _LEAST_LOADING
    carries &= ~steady_columns(by_domain, covariances)
    left, projection = covariances.only(~carries).signal(), covariances.signal(children.write)
    return carries & (_LEAST_LEFT * projection < left < _MOST_LEFT * projection)


def stepwise_parents(covariances: Covariances, candidates: Flags, margin: float) -> Flags:
    """Adds candidates while one's slope is `margin` standard errors, then drops any that is not."""
    if not margin:
        return candidates
    covariance = covariances.features + RIDGE * np.eye(len(candidates))
    with_label, parents = covariances.with_label, np.zeros_like(candidates)
    least = chdtri(with_label.shape[1], 2 * ndtr(-margin)) / covariances.rows
    left, shared, unexplained = covariance.copy(), with_label.copy(), np.eye(with_label.shape[1])
    while (open_ := candidates & ~parents).any():
        gains = np.sum(shared @ np.linalg.pinv(unexplained) * shared, axis=1)
        gains = open_ * gains / np.maximum(np.diag(left), RIDGE)
        if not gains[best := gains.argmax()] > least:
            break
        parents[best], weights = True, left[best] / left[best, best]
        unexplained -= np.outer(shared[best], shared[best]) / left[best, best]
        shared -= np.outer(weights, shared[best])
        left -= np.outer(weights, left[best])
    while parents.any():
        precision = np.linalg.inv(covariance[np.ix_(parents, parents)])
        own = precision @ with_label[parents]
        gains = np.sum(own @ np.linalg.pinv(unexplained) * own, axis=1) / np.diag(precision)
        if gains.min() > least:
            break
        parents[np.flatnonzero(parents)[gains.argmin()]] = False
    return parents
