"""A regression for each kind of variable, fitted by Newton's method.

A binary variable is logistic, a categorical one multinomial, an ordinal one an adjacent-category
logit, and a count negative binomial. Regressors are [p, rows], and of about unit scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, digamma, expit, gammaln

from idag_jax.dag.discovery.model.problem import Floats, Rows
from idag_jax.dag.discovery.model.table import Kind

_RIDGE = 1e-2  # Keeps the weights finite where the classes are separable.

_GRID_STEP, _GRID_HALF = 0.05, 160  # The kernel density's grid, on the scale of arcsinh.
_KERNEL = np.exp(-0.5 * (np.arange(-10, 11) / 2.5) ** 2)
_KERNEL /= _KERNEL.sum()
_LOG_JACOBIAN = np.log(np.cosh(_GRID_STEP * np.arange(-_GRID_HALF, _GRID_HALF + 1)))

DENSITY_PENALTY = 12.0
"""What a kernel density must gain in log-likelihood. Gaussian residuals almost never do."""


class Derivatives(NamedTuple):
    """A likelihood and its derivatives at some parameters.

    Attributes:
        losses: [rows]: the negative log-likelihood.
        residuals: [m, rows]: the log-likelihood's derivative by each of the m linear predictors.
        score: The log-likelihood's gradient by the parameters.
        information: The Fisher information of the parameters.
    """

    losses: Floats
    residuals: Floats
    score: Floats
    information: Floats


Likelihood = Callable[[Floats], Derivatives]


class GlmFit(NamedTuple):
    """A fitted regression. Its `parameters` are the `weights`, [m, p], and then the intercepts."""

    parameters: Floats
    weights: Floats
    loss: float
    optimum: Derivatives

    @property
    def covariance(self) -> Floats:
        return np.linalg.inv(self.optimum.information)

    def weight_indices(self, regressors: Any) -> Rows:
        """Returns where the weights of some regressors are among the parameters."""
        return np.arange(self.weights.size).reshape(self.weights.shape)[:, regressors].ravel()


def with_intercept(X: Floats) -> Floats:
    return np.vstack([X, np.ones(X.shape[1])])


def residuals(X: Floats, y: Floats) -> Floats:
    """Returns what least squares on X and an intercept leaves of y, [rows] or [rows, k]."""
    design = with_intercept(X).T
    return y - design @ np.linalg.lstsq(design, y)[0]


def likelihood_ratio_test(gain: Any, freedom: Any) -> Any:
    """Returns the p-value of a gain in log-likelihood, with so many degrees of freedom."""
    return chdtrc(freedom, np.maximum(2 * gain, 0))


def _logistic(X: Floats, y: Any) -> Likelihood:
    design = with_intercept(X)

    def evaluate(parameters: Floats) -> Derivatives:
        logits = parameters @ design
        p = expit(logits)
        errors = y - p
        losses = np.maximum(logits, 0) - y * logits - np.log(np.maximum(p, 1 - p))
        return Derivatives(losses, errors[None], design @ errors, design * (p * (1 - p)) @ design.T)

    return evaluate


def _softmax(X: Floats, y: Any, loadings: Floats) -> Likelihood:
    """Returns the model whose logit for level k is `intercept_k + loadings[:, k] @ weights @ x`."""
    (m, levels), p = loadings.shape, len(X)
    one_hot = (y == np.arange(levels)[:, None]).astype(float)

    def evaluate(parameters: Floats) -> Derivatives:
        logits = (loadings.T @ parameters[: m * p].reshape(m, p)) @ X
        logits[1:] += parameters[m * p :, None]
        logits -= logits.max(0)
        probs = np.exp(logits)
        probs /= (totals := probs.sum(0))
        errors = one_hot - probs
        residuals = loadings @ errors
        # The information is the covariance of the sufficient statistics, summed over the rows.
        means = np.vstack([((loadings @ probs)[:, None] * X).reshape(m * p, len(y)), probs[1:]])
        information = -means @ means.T
        for k, weights in enumerate(loadings**2 @ probs):  # No level loads on two predictors.
            information[k * p : (k + 1) * p, k * p : (k + 1) * p] += (X * weights) @ X.T
        cross = (loadings[:, None, 1:] * (X @ probs[1:].T)).reshape(m * p, levels - 1)
        information[: m * p, m * p :] += cross
        information[m * p :, : m * p] += cross.T
        information[m * p :, m * p :] += np.diag(probs[1:].sum(1))
        score = np.concatenate([(residuals @ X.T).ravel(), errors[1:].sum(1)])
        losses = np.log(totals) - (one_hot * logits).sum(0)
        return Derivatives(losses, residuals, score, information)

    return evaluate


def _negative_binomial(X: Floats, y: Any) -> Likelihood:
    """Returns the model with variance μ + μ²/r. Its last parameter is log r."""
    design, (counts, index) = with_intercept(X), np.unique(y, return_inverse=True)

    def evaluate(parameters: Floats) -> Derivatives:
        log_means, r = np.minimum(parameters[:-1] @ design, 30), np.exp(parameters[-1])
        means = np.exp(log_means)
        p, minus_log_p = r / (r + means), np.log1p(means / r)
        constant = gammaln(counts + r) - gammaln(r) - gammaln(counts + 1) - counts * parameters[-1]
        errors = (y - means) * p
        by_log_r = r * ((digamma(counts + r) - digamma(r))[index] - minus_log_p) - errors
        information = np.zeros((len(parameters),) * 2)
        information[:-1, :-1] = (design * (means * p**2 * (1 + y / r))) @ design.T
        information[-1, -1] = by_log_r @ by_log_r
        score = np.append(design @ errors, by_log_r.sum())
        losses = (y + r) * minus_log_p - y * log_means - constant[index]
        return Derivatives(losses, errors[None], score, information)

    return evaluate


def likelihood(kind: Kind, X: Floats, y: Any, levels: int) -> Likelihood:
    """Returns a discrete variable's likelihood given X, as a function of the parameters."""
    if kind == "categorical":
        return _softmax(X, y, np.eye(levels)[1:])
    if kind == "ordinal":
        return _softmax(X, y, np.arange(levels)[None] - (levels - 1) / 2)
    return _logistic(X, y) if kind == "binary" else _negative_binomial(X, y)


def _fit_gaussian(X: Floats, y: Floats) -> GlmFit:
    design = with_intercept(X)
    gram = design @ design.T + 1e-8 * np.eye(len(design))
    parameters = np.linalg.solve(gram, design @ y)
    errors = y - parameters @ design
    variance = max(float(errors @ errors) / len(y), 1e-12)
    losses = (np.log(variance) + errors**2 / variance) / 2
    optimum = Derivatives(losses, errors[None] / variance, 0 * parameters, gram / variance)
    return GlmFit(parameters, parameters[None, :-1], float(losses.sum()), optimum)


def _initial_intercepts(kind: Kind, y: Any, levels: int) -> Floats:
    if kind == "count":
        mean = y.mean() + 0.5 / len(y)
        return np.log([mean, mean**2 / max(y.var() - mean, mean**2 / 20)])
    counts = np.bincount(y, minlength=levels) + 0.5
    return np.log(counts[1:] / counts[0])


def fit(
    kind: Kind,
    X: Floats,
    y: Any,
    levels: int = 2,
    start: Floats | None = None,
    iterations: int = 60,
    tolerance: float = 1e-3,
) -> GlmFit:
    """Regresses a variable's `response` on X.

    It stops when Newton's next step would gain less than `tolerance` in log-likelihood.
    """
    if kind == "continuous":
        return _fit_gaussian(X, y)
    outputs = levels - 1 if kind == "categorical" else 1
    evaluate, zeros = likelihood(kind, X, y, levels), np.zeros(outputs * len(X))
    best = np.append(zeros, _initial_intercepts(kind, y, levels)) if start is None else start
    ridge, step, lowest = _RIDGE * np.eye(len(best)), 0 * best, np.inf
    for _ in range(iterations):
        trial = evaluate(best + step)
        objective = trial.losses.sum() + _RIDGE / 2 * (best + step) @ (best + step)
        if not objective < lowest:
            step /= 3
            continue
        best, lowest = best + step, objective
        optimum = Derivatives(*trial[:2], trial.score - _RIDGE * best, trial.information + ridge)
        step = np.linalg.solve(optimum.information, optimum.score)
        if step @ optimum.score < 2 * tolerance:
            break
        step /= max(np.abs(step).max() / 4, 1)
    weights = best[: len(zeros)].reshape(outputs, len(X))
    return GlmFit(best, weights, float(optimum.losses.sum()), optimum)


def density_gains(errors: Floats) -> Floats:
    """Returns each residual's log-likelihood under a kernel density, less that under N(0, 1).

    Without this gain, skewed or heavy-tailed noise favours the wrong direction of an edge, in which
    the regression is curved and the residuals are nearer to normal.
    """
    unit = np.abs(errors).mean() + 1e-12
    position = np.clip(np.arcsinh(errors / unit) / _GRID_STEP + _GRID_HALF, 0, 2 * _GRID_HALF - 1)
    cell = position.astype(int)
    fraction, size = position - cell, len(_LOG_JACOBIAN)
    counts = np.bincount(cell, 1 - fraction, size) + np.bincount(cell + 1, fraction, size)
    density = np.convolve(counts, _KERNEL, "same") / (len(errors) * _GRID_STEP * unit)
    logs = np.log(density + 1e-300) - _LOG_JACOBIAN + np.log(2 * np.pi) / 2
    return logs[cell] * (1 - fraction) + logs[cell + 1] * fraction + errors * errors / 2
