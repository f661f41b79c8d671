"""A regression for each kind of variable, fitted by Newton's method.

A binary variable is logistic, a categorical one multinomial, an ordinal one an adjacent-category
logit, and a count negative binomial. Regressors are [p, rows], and of about unit scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import digamma, expit, gammaln

from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Kind

_RIDGE = 1e-2  # Keeps separable classes finite.
_CLOSE = 1e-3  # What Newton's next step may still gain, in log-likelihood.


class Slope(NamedTuple):
    """Holds a likelihood and its derivatives at some parameters."""

    losses: Floats
    """[rows]: the negative log-likelihood."""
    residuals: Floats
    """[m, rows]: the log-likelihood's derivative by each of the m linear predictors."""
    score: Floats
    information: Floats


class Fit(NamedTuple):
    """Holds a regression. Its parameters are the weights, [m, p], and then the intercepts."""

    parameters: Floats
    weights: Floats
    loss: float
    at: Slope

    @property
    def covariance(self) -> Floats:
        return np.linalg.inv(self.at.information)

    def places(self, regressors: Any) -> NDArray[np.intp]:
        """Returns where the weights of some regressors are among the parameters."""
        return np.arange(self.weights.size).reshape(self.weights.shape)[:, regressors].ravel()


def with_ones(X: Floats) -> Floats:
    return np.vstack([X, np.ones(X.shape[1])])


def _binary(X: Floats, y: Any, levels: int) -> Callable[[Floats], Slope]:
    design = with_ones(X)

    def at(parameters: Floats) -> Slope:
        logits = parameters @ design
        chances = expit(logits)
        residuals = y - chances
        losses = np.maximum(logits, 0) - y * logits - np.log(np.maximum(chances, 1 - chances))
        information = (design * (chances * (1 - chances))) @ design.T
        return Slope(losses, residuals[None], design @ residuals, information)

    return at


def _softmax(X: Floats, y: Any, loadings: Floats) -> Callable[[Floats], Slope]:
    """Level k's logit is an intercept of its own plus `loadings[:, k] @ weights @ x`."""
    (m, levels), p = loadings.shape, len(X)
    seen = (y == np.arange(levels)[:, None]).astype(float)

    def at(parameters: Floats) -> Slope:
        logits = (loadings.T @ parameters[: m * p].reshape(m, p)) @ X
        logits[1:] += parameters[m * p :, None]
        logits -= logits.max(0)
        chances = np.exp(logits)
        chances /= (totals := chances.sum(0))
        errors = seen - chances
        residuals = loadings @ errors
        # The information is the covariance of the sufficient statistics, summed over the rows.
        means = (loadings @ chances)[:, None] * X
        means = np.vstack([means.reshape(m * p, len(y)), chances[1:]])
        information = -means @ means.T
        for k, weights in enumerate(loadings**2 @ chances):  # No level loads on two predictors.
            information[k * p : (k + 1) * p, k * p : (k + 1) * p] += (X * weights) @ X.T
        across = (loadings[:, None, 1:] * (X @ chances[1:].T)).reshape(m * p, levels - 1)
        information[: m * p, m * p :] += across
        information[m * p :, : m * p] += across.T
        information[m * p :, m * p :] += np.diag(chances[1:].sum(1))
        score = np.concatenate([(residuals @ X.T).ravel(), errors[1:].sum(1)])
        return Slope(np.log(totals) - (seen * logits).sum(0), residuals, score, information)

    return at


def _categorical(X: Floats, y: Any, levels: int) -> Callable[[Floats], Slope]:
    return _softmax(X, y, np.eye(levels)[1:])


def _ordinal(X: Floats, y: Any, levels: int) -> Callable[[Floats], Slope]:
    return _softmax(X, y, np.arange(levels, dtype=float)[None] - (levels - 1) / 2)


def _count(X: Floats, y: Any, levels: int) -> Callable[[Floats], Slope]:
    """The last parameter is the log of r, where the variance is μ + μ²/r."""
    design, (values, place) = with_ones(X), np.unique(y, return_inverse=True)

    def at(parameters: Floats) -> Slope:
        logs, r = np.minimum(parameters[:-1] @ design, 30), np.exp(parameters[-1])
        means = np.exp(logs)
        share, excess = r / (r + means), np.log1p(means / r)
        ways = gammaln(values + r) - gammaln(r) - gammaln(values + 1) - values * parameters[-1]
        residuals = (y - means) * share
        by_r = r * ((digamma(values + r) - digamma(r))[place] - excess) - residuals
        information = np.zeros((len(parameters),) * 2)
        information[:-1, :-1] = (design * (means * share**2 * (1 + y / r))) @ design.T
        information[-1, -1] = by_r @ by_r
        score = np.append(design @ residuals, by_r.sum())
        return Slope((y + r) * excess - y * logs - ways[place], residuals[None], score, information)

    return at


_MODELS = {"binary": _binary, "categorical": _categorical, "ordinal": _ordinal, "count": _count}


def _normal(X: Floats, y: Floats) -> Fit:
    design = with_ones(X)
    gram = design @ design.T + 1e-8 * np.eye(len(design))
    parameters = np.linalg.solve(gram, design @ y)
    errors = y - parameters @ design
    variance = max(float(errors @ errors) / len(y), 1e-12)
    losses = (np.log(variance) + errors**2 / variance) / 2
    at = Slope(losses, errors[None] / variance, 0 * parameters, gram / variance)
    return Fit(parameters, parameters[None, :-1], float(losses.sum()), at)


def _intercepts(kind: Kind, y: Any, levels: int) -> Floats:
    if kind == "count":
        mean = y.mean() + 0.5 / len(y)
        return np.log([mean, mean**2 / max(y.var() - mean, mean**2 / 20)])
    counts = np.bincount(y, minlength=levels) + 0.5
    return np.log(counts[1:] / counts[0])


def fit(
    kind: Kind, X: Floats, y: Any, levels: int, start: Floats | None = None, tries: int = 60
) -> Fit:
    """Regresses a variable's `response`, of so many `levels`, on X."""
    if kind == "continuous":
        return _normal(X, y)
    shape = (levels - 1 if kind == "categorical" else 1, len(X))
    size, model = shape[0] * shape[1], _MODELS[kind](X, y, levels)
    best = np.append(np.zeros(size), _intercepts(kind, y, levels)) if start is None else start
    ridge, step, least = _RIDGE * np.eye(len(best)), 0 * best, np.inf
    for _ in range(tries):
        trial = model(best + step)
        value = trial.losses.sum() + _RIDGE / 2 * (best + step) @ (best + step)
        if not value < least:
            step /= 3
            continue
        best, least = best + step, value
        at = Slope(*trial[:2], trial.score - _RIDGE * best, trial.information + ridge)
        step = np.linalg.solve(at.information, at.score)
        if step @ at.score < 2 * _CLOSE:
            break
        step /= max(np.abs(step).max() / 4, 1)
    return Fit(best, best[:size].reshape(shape), float(at.losses.sum()), at)


def losses(kind: Kind, X: Floats, y: Any, levels: int, parameters: Floats) -> Floats:
    """Returns each row's negative log-likelihood, for any kind but a continuous one."""
    return _MODELS[kind](X, y, levels)(parameters).losses
