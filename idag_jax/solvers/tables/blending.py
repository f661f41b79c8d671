"""Weighs the candidates by their outputs on left-out rows, and calibrates the result. NumPy.

    shares = argmin  loss(Σ shareᵢ · outputsᵢ) / loss(at the prior) + τ · KL(shares ‖ prior)

A few domains give a noisy loss, so the shares leave the prior only for a clear gain.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from idag_jax.solvers.folds import have_both_classes, votes
from idag_jax.solvers.linear.solver import Floats, loss

_PULL = 0.01  # τ
_LEAST_SHARE = 0.02  # A candidate with less is not worth running.


class Weighing(NamedTuple):
    """Holds a blend, whose outputs are `bias + Σ weights[i] · outputs[i]`."""

    weights: Floats
    bias: Floats
    shares: Floats
    """The weights before calibration. They sum to 1."""
    losses: Floats
    """Each candidate's mean over the domains, and last the blend's: cross-entropy or RMSE."""


def _loss(outputs: Floats, y: Any, domain: Any, weights: Floats) -> tuple[float, Floats]:
    """Gives the cross-entropy or the mean of the domains' RMSE, and its gradient."""
    if y.dtype.kind != "f":
        return loss(outputs, y, weights)
    errors, shares = outputs[:, 0] - y, np.bincount(domain, weights)
    roots = np.sqrt(np.bincount(domain, weights * errors**2) / shares + 1e-12)
    return float(shares @ roots), (weights * errors / roots[domain])[:, None]


def _minimum(function: Callable[[Floats], tuple[float, Floats]], start: Floats) -> Floats:
    from scipy.optimize import minimize  # Slow to import.

    options = {"maxiter": 60, "gtol": 1e-6}
    return minimize(function, start, jac=True, method="L-BFGS-B", options=options).x


def _calibration(outputs: Floats, y: Any, weights: Floats) -> tuple[float, Floats]:
    """Fits a factor and a bias to the logits. Few or separable rows leave them near 1 and 0."""

    def at(values: Floats) -> tuple[float, Floats]:
        scaled = np.exp(values[0].clip(-9, 9)) * outputs
        value, slopes = loss(scaled + values[1:], y, weights)
        pulls = np.append(1, np.full(outputs.shape[1], 10)) * (weights @ weights) * values
        return value + pulls @ values, np.append(np.vdot(slopes, scaled), slopes.sum(0)) + 2 * pulls

    power, *bias = _minimum(at, np.zeros(outputs.shape[1] + 1))
    return float(np.exp(power)), np.array(bias)


def _shares(outputs: Floats, y: Any, domain: Any, weights: Floats, prior: Floats) -> Floats:
    offsets: Any = 0
    if outputs.shape[2] == 2 and have_both_classes(y, domain):
        # What counts is the order within a domain, so each is told its own rate.
        means = [outputs[:, domain == each].mean(1) for each in range(domain.max() + 1)]
        outputs = outputs - np.stack(means, 1)[:, domain]
        rates = (np.bincount(domain, y) + 1) / (np.bincount(domain) + 2)
        offsets = np.log(np.column_stack([1 - rates, rates]))[domain]
    start, is_scaled = np.log(prior / prior.sum()), y.dtype.kind != "f"
    usual = _loss(np.tensordot(np.exp(start), outputs, 1) + offsets, y, domain, weights)[0] + 1e-3

    def at(values: Floats) -> tuple[float, Floats]:
        logs, factor = log_softmax(values[1:]), np.exp(values[0].clip(-9, 9) * is_scaled)
        shares = np.exp(logs)
        blended = factor * np.tensordot(shares, outputs, 1)
        value, slopes = _loss(blended + offsets, y, domain, weights)
        gains = factor * np.tensordot(outputs, slopes, 2) / usual
        pulls = gains + _PULL * (logs - start)
        on_factor = is_scaled * (shares @ gains) + 2 * _PULL * values[0]
        gradient = np.append(on_factor, shares * (pulls - shares @ pulls))
        return value / usual + _PULL * (shares @ (logs - start) + values[0] ** 2), gradient

    shares = np.exp(log_softmax(_minimum(at, np.append(0, start))[1:]))
    shares *= shares >= _LEAST_SHARE
    return shares / shares.sum()


def weigh(outputs: Floats, y: Any, domain: Any, prior: Floats) -> Weighing:
    """Takes [candidates, rows, outputs]. Float labels mean regression."""
    domain = np.unique(domain, return_inverse=True)[1]
    outputs, weights = outputs.astype(float), votes(domain)
    shares = _shares(outputs, y, domain, weights, prior)
    blended = np.tensordot(shares, outputs, 1)
    factor, bias = (1, np.zeros(1)) if y.dtype.kind == "f" else _calibration(blended, y, weights)
    losses = [_loss(each, y, domain, weights)[0] for each in (*outputs, factor * blended + bias)]
    return Weighing(factor * shares, bias, shares, np.array(losses))
