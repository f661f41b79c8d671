"""One variable on others: linear from covariances, logistic from rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from idag_jax.dag.discovery.model.problem import Floats

_RIDGE = 1e-2  # Keeps separable classes finite.


class LinearFit(NamedTuple):
    """Holds a linear regression. Each array has the leading axes of the covariance."""

    weights: Floats
    variance: Floats
    """The variance of the residual."""
    inflation: Floats
    """The diagonal of the parents' precision. A weight's variance is this × variance / rows."""
    variance_with: Floats
    """For each variable, the residual's variance if it too were a parent."""


def linear(covariance: Floats, node: int, parents: ArrayLike) -> LinearFit:
    places = np.asarray(parents, np.intp)
    rows = covariance.take(places, -2)
    inverse = np.linalg.inv(rows.take(places, -1))
    slopes = inverse @ rows
    weights = slopes[..., node]
    unexplained = np.maximum(covariance.diagonal(0, -2, -1) - (slopes * rows).sum(-2), 1e-12)
    in_common = covariance[..., node, :] - (weights[..., None, :] @ rows)[..., 0, :]
    variance = unexplained[..., node]
    with_each = np.maximum(variance[..., None] - in_common * in_common / unexplained, 1e-12)
    return LinearFit(weights, variance, inverse.diagonal(0, -2, -1), with_each)


class LogisticFit(NamedTuple):
    """Holds a logistic regression. The intercept is the last weight."""

    weights: Floats
    loss: float
    """The negative log-likelihood."""
    covariance: Floats
    """The covariance of the weights."""
    chances: Floats


def with_intercept(X: Floats) -> Floats:
    return np.column_stack([X, np.ones(len(X))])


def logistic(X: Floats, y: Floats) -> LogisticFit:
    """Fits a logistic regression on standardised columns, by Newton's method."""
    design, weights = with_intercept(X), np.zeros(X.shape[1] + 1)
    for _ in range(30):
        chances = expit(design @ weights)
        curvature = (design.T * (chances * (1 - chances))) @ design + _RIDGE * np.eye(len(weights))
        change = np.linalg.solve(curvature, design.T @ (y - chances) - _RIDGE * weights)
        largest = np.abs(change).max()
        weights += change / max(largest / 3, 1)
        if largest < 1e-5:
            break
    logits = design @ weights
    loss = float(np.sum(np.logaddexp(0, logits) - y * logits))
    return LogisticFit(weights, loss, np.linalg.inv(curvature), expit(logits))
