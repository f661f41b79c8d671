"""Weighs candidate models by their outputs on left-out rows, and calibrates the blend."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from idag_jax.solvers.folds import domain_weights, domains_have_both_classes
from idag_jax.solvers.lbfgs import Status, lbfgs
from idag_jax.solvers.objective import balanced_weights, loss
from idag_jax.solvers.training_set import Floats, Labels, TrainingSet, is_regression

_KL_WEIGHT = 0.01  # τ
_MIN_SHARE = 0.02  # A candidate with less is not worth running.
_FLAT_SLOPE = 1e-3  # Of the relative loss, by the logarithm of a share.
_OPTIONS: dict[str, Any] = {"maxiter": 60, "gtol": 1e-6}


class Blending(NamedTuple):
    """Describes a blend, whose outputs are `bias + Σ weights[i] · outputs[i]`."""

    weights: Floats
    bias: Floats
    shares: Floats
    """The weights before calibration. They sum to 1."""
    losses: Floats
    """Each candidate's loss on the left-out rows, and last the blend's."""
    statuses: list[Status]

    def __call__(self, outputs: Floats) -> Floats:
        return np.tensordot(self.weights, outputs, 1) + self.bias


def _calibrate(
    logits: Floats, y: Labels, weights: Floats, *, with_bias: bool, offsets: Any = 0
) -> tuple[float, Floats, list[Status]]:
    """Fits an inverse temperature to logits, and optionally a bias. A regression is left alone.

    A ridge keeps them near 1 and 0 where the rows are few or separable.
    """
    from scipy.optimize import minimize_scalar  # Slow to import.

    bias = np.zeros(logits.shape[1])
    if is_regression(y):
        return 1.0, bias, []
    ridge = np.append(1, bias + 10) * (weights @ weights if with_bias else 1 / len(y))

    def objective(point: Floats) -> tuple[float, Floats]:
        scaled = np.exp(point[0].clip(-9, 9)) * logits
        value, slopes = loss(scaled + point[1:] + offsets, y, weights)
        gradient = np.append(np.vdot(slopes, scaled), slopes.sum(0))
        return value + ridge * point @ point, gradient + 2 * ridge * point

    if with_bias:
        point, status = lbfgs(objective, np.append(0, bias), **_OPTIONS)
        return np.exp(point[0]), point[1:], [status]
    result = minimize_scalar(
        lambda log: objective(np.append(log, bias))[0], bounds=(-4, 4), options={"xatol": 0.02}
    )
    status = Status.CONVERGED if result.success else Status.ITERATION_LIMIT
    return np.exp(result.x), bias, [status]


def blend_greedily(outputs: Floats, data: TrainingSet, rounds: int) -> Blending:
    """Calibrates each candidate, then in each round adds the one that most helps their mean.

    `outputs` is [candidates, rows, outputs]. One round picks the best candidate.
    """
    weights, offsets = balanced_weights(data), 0 if data.offsets is None else data.offsets

    def loss_of(logits: Floats) -> float:
        return loss(logits + offsets, data.y, weights)[0]

    calibrate = partial(_calibrate, y=data.y, weights=weights, with_bias=False, offsets=offsets)
    factors, _, statuses = zip(*map(calibrate, outputs), strict=True)
    outputs = outputs * np.array(factors)[:, None, None]
    picks: list[int] = []
    for count in range(1, rounds + 1):
        total = outputs[picks].sum(0)
        picks.append(int(np.argmin([loss_of((total + logits) / count) for logits in outputs])))
    shares, blended = np.bincount(picks, minlength=len(outputs)) / rounds, outputs[picks].mean(0)
    factor, bias, of_blend = calibrate(blended)
    losses = np.array([loss_of(logits) for logits in (*outputs, factor * blended)])
    return Blending(factor * shares * factors, bias, shares, losses, sum(statuses, of_blend))


def _domain_loss(outputs: Floats, data: TrainingSet, weights: Floats) -> tuple[float, Floats]:
    """Returns the cross-entropy or the mean of the domains' RMSE, and its gradient."""
    if not is_regression(data.y):
        return loss(outputs, data.y, weights)
    errors, shares = outputs[:, 0] - data.y, np.bincount(data.domain, weights)
    rmse = np.sqrt(np.bincount(data.domain, weights * errors**2) / shares + 1e-12)
    return float(shares @ rmse), (weights * errors / rmse[data.domain])[:, None]


def _fit_shares(
    outputs: Floats, data: TrainingSet, weights: Floats, prior: Floats
) -> tuple[Floats, Status]:
    y, domain = data.y, data.domain
    offsets: Any = 0
    if outputs.shape[2] == 2 and domains_have_both_classes(y, domain):
        # What counts is the ranking within a domain, so each is given its own base rate.
        means = [outputs[:, domain == number].mean(1) for number in range(domain.max() + 1)]
        outputs = outputs - np.stack(means, 1)[:, domain]
        rates = (np.bincount(domain, y) + 1) / (np.bincount(domain) + 2)
        offsets = np.log(np.column_stack([1 - rates, rates]))[domain]
    log_prior, is_scaled = np.log(prior / prior.sum()), not is_regression(y)
    at_prior = np.tensordot(np.exp(log_prior), outputs, 1) + offsets
    baseline = _domain_loss(at_prior, data, weights)[0] + 1e-3

    def objective(point: Floats) -> tuple[float, Floats]:
        """Takes the log of a factor on the logits, and then the shares' logits."""
        log_shares, factor = log_softmax(point[1:]), np.exp(point[0].clip(-9, 9) * is_scaled)
        shares = np.exp(log_shares)
        blended = factor * np.tensordot(shares, outputs, 1)
        value, slopes = _domain_loss(blended + offsets, data, weights)
        loss_slopes = factor * np.tensordot(outputs, slopes, 2) / baseline
        on_shares = loss_slopes + _KL_WEIGHT * (log_shares - log_prior)
        on_factor = is_scaled * (shares @ loss_slopes) + 2 * _KL_WEIGHT * point[0]
        gradient = np.append(on_factor, shares * (on_shares - shares @ on_shares))
        penalty = shares @ (log_shares - log_prior) + point[0] ** 2
        return value / baseline + _KL_WEIGHT * penalty, gradient

    point, status = lbfgs(objective, np.append(0, log_prior), **_OPTIONS)
    if np.abs(objective(point)[1]).max() < _FLAT_SLOPE:  # Only shares near 0 are still moving.
        status = Status.CONVERGED
    shares = np.exp(log_softmax(point[1:]))
    shares *= shares >= _MIN_SHARE
    return shares / shares.sum(), status


def blend_near_prior(outputs: Floats, data: TrainingSet, prior: Floats) -> Blending:
    """Fits shares that leave a prior only for a clear gain, since a few domains give a noisy loss.

        shares = argmin  loss(Σ shareᵢ · outputsᵢ) / loss(at the prior) + τ · KL(shares ‖ prior)

    `outputs` is [candidates, rows, outputs]. The losses are means over the domains of the
    cross-entropy or the RMSE.
    """
    outputs, weights = outputs.astype(float), domain_weights(data.domain)
    shares, of_shares = _fit_shares(outputs, data, weights, prior)
    blended = np.tensordot(shares, outputs, 1)
    factor, bias, of_factor = _calibrate(blended, data.y, weights, with_bias=True)
    losses = [_domain_loss(o, data, weights)[0] for o in (*outputs, factor * blended + bias)]
    return Blending(factor * shares, bias, shares, np.array(losses), [of_shares, *of_factor])
