"""Conformal prediction sets and intervals, from a model's errors on domains that it did not see.

An error is one minus the true class's probability, or a residual over the typical residual at that
prediction. A set holds every label whose error would be within the wanted quantile.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from idag_jax.core.contract import State
from idag_jax.solvers.folds import domain_weights
from idag_jax.solvers.training_set import Floats, Labels, is_regression

_QUANTILES = 1000
_MAX_BINS = 8
_ROWS_PER_BIN = 200


class Conformal(NamedTuple):
    """Holds the distribution of the left-out errors. It is empty if there were none."""

    errors: Any = np.zeros(0, np.float32)
    """The quantiles at 1/n, 2/n, … 1, with each domain counting about equally."""
    rows: Any = np.zeros(0, np.float32)
    """[1]: the effective sample size of the weighted rows."""
    predictions: Any = np.zeros(0, np.float32)
    """For regression, the predictions at which `residuals` were measured."""
    residuals: Any = np.zeros(0, np.float32)

    def _max_error(self, coverage: float) -> float:
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}.")
        rank = int(np.ceil(coverage * (1 + 1 / float(self.rows[0])) * len(self.errors))) - 1
        return float(self.errors[rank]) if rank < len(self.errors) else np.inf

    def _typical_residual(self, outputs: Floats) -> Floats:
        return np.interp(outputs, np.asarray(self.predictions), np.asarray(self.residuals))

    def sets(self, logits: Floats, coverage: float) -> NDArray[np.bool_]:
        """Returns [rows, classes] flags of each row's set, which always has its likeliest class."""
        probabilities = softmax(np.asarray(logits, float), axis=1)
        within = (1 - probabilities).astype(np.float32) <= self._max_error(coverage)
        return within | (probabilities == probabilities.max(1, keepdims=True))

    def intervals(self, outputs: Floats, coverage: float) -> Floats:
        """Returns [rows, 2] bounds for [rows, 1] outputs."""
        return outputs + self._typical_residual(outputs) * self._max_error(coverage) * [-1, 1]


def fit_conformal(outputs: Floats, y: Labels, domain: NDArray[Any]) -> Conformal:
    """Summarises the errors of [rows, outputs] predictions for left-out rows."""
    weights, conformal = domain_weights(domain), Conformal()
    if is_regression(y):
        predicted, residuals = outputs[:, 0], np.abs(outputs[:, 0] - y)
        count = int(np.clip(len(y) // _ROWS_PER_BIN, 1, _MAX_BINS))
        bins = np.array_split(np.argsort(predicted, kind="stable"), count)
        centres, sizes = ([np.mean(part[rows]) for rows in bins] for part in (predicted, residuals))
        # Predictions that differ by less than their errors say nothing of the errors' size.
        trust = np.var(predicted) / (np.var(predicted) + np.mean(residuals**2) / 4 + 1e-30)
        typical = trust * np.array(sizes) + (1 - trust) * residuals.mean() + 1e-12
        conformal = Conformal(predictions=np.array(centres, "f"), residuals=typical.astype("f"))
        errors = residuals / conformal._typical_residual(predicted)
    else:
        errors = 1 - softmax(np.asarray(outputs, float), axis=1)[np.arange(len(y)), y]
    levels = np.arange(1, _QUANTILES + 1) / _QUANTILES
    quantiles = np.quantile(errors, levels, weights=weights, method="inverted_cdf").astype("f")
    return conformal._replace(errors=quantiles, rows=np.array([1 / (weights @ weights)], "f"))


def conformal_of(state: State) -> Conformal | None:
    """Returns a solved state's `Conformal` in NumPy, or None if it has none."""
    conformal = state.extra.get("conformal") if isinstance(state.extra, dict) else None
    if isinstance(conformal, Conformal) and conformal.errors.size:
        return Conformal(*map(np.asarray, conformal))
    return None
