"""Prediction sets and intervals, from a model's errors on domains that it did not see. NumPy.

An error is one minus the true class's probability, or a residual over the usual residual at that
prediction. A set holds every label whose error would be within the wanted quantile.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from idag_jax.core.contract import State
from idag_jax.solvers.folds import votes

Floats = NDArray[np.floating]

_LEVELS = 1000
_MOST_BINS = 8
_ROWS_TO_A_BIN = 200


class Conformal(NamedTuple):
    """Holds the left-out errors' distribution. It is empty if there were none."""

    errors: Any = np.zeros(0, np.float32)
    """The quantiles at 1/n, 2/n, … 1, with each domain counting about equally."""
    rows: Any = np.zeros(0, np.float32)
    """[1]: the number of equally weighted rows that they are worth."""
    predictions: Any = np.zeros(0, np.float32)
    """For regression, the predictions at which `residuals` were measured."""
    residuals: Any = np.zeros(0, np.float32)

    def _limit(self, coverage: float) -> float:
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}.")
        place = int(np.ceil(coverage * (1 + 1 / float(self.rows[0])) * len(self.errors))) - 1
        return float(self.errors[place]) if place < len(self.errors) else np.inf

    def _usual(self, outputs: Floats) -> Floats:
        return np.interp(outputs, np.asarray(self.predictions), np.asarray(self.residuals))

    def sets(self, logits: Floats, coverage: float) -> NDArray[np.bool_]:
        """Gives [rows, classes] flags. The likeliest class is always in."""
        chances = softmax(np.asarray(logits, float), axis=1)
        within = (1 - chances).astype(np.float32) <= self._limit(coverage)
        return within | (chances == chances.max(1, keepdims=True))

    def intervals(self, outputs: Floats, coverage: float) -> Floats:
        """Gives [rows, 2] bounds for [rows, 1] outputs."""
        return outputs + self._usual(outputs) * self._limit(coverage) * np.array([-1, 1])


def calibrate(outputs: Floats, y: NDArray[Any], domain: NDArray[Any]) -> Conformal:
    """Summarises the errors of left-out [rows, outputs]. Float labels mean regression."""
    weights, found = votes(domain), Conformal()
    if y.dtype.kind == "f":
        predicted, missed = outputs[:, 0], np.abs(outputs[:, 0] - y)
        count = int(np.clip(len(y) // _ROWS_TO_A_BIN, 1, _MOST_BINS))
        bins = np.array_split(np.argsort(predicted, kind="stable"), count)
        places, sizes = ([np.mean(each[own]) for own in bins] for each in (predicted, missed))
        # Predictions that differ by less than their errors say nothing of the errors' size.
        trust = np.var(predicted) / (np.var(predicted) + np.mean(missed**2) / 4 + 1e-30)
        usual = trust * np.array(sizes) + (1 - trust) * missed.mean() + 1e-12
        found = Conformal(predictions=np.array(places, "f"), residuals=usual.astype("f"))
        errors = missed / found._usual(predicted)
    else:
        errors = 1 - softmax(np.asarray(outputs, float), axis=1)[np.arange(len(y)), y]
    levels = np.arange(1, _LEVELS + 1) / _LEVELS
    quantiles = np.quantile(errors, levels, weights=weights, method="inverted_cdf")
    return found._replace(
        errors=quantiles.astype("f"), rows=np.array([1 / (weights @ weights)], "f")
    )


def left_out_errors(state: State) -> Conformal | None:
    """Gives what an algorithm has kept under `extra["conformal"]`, if anything."""
    found = state.extra.get("conformal") if isinstance(state.extra, dict) else None
    return (
        Conformal(*map(np.asarray, found))
        if isinstance(found, Conformal) and found.errors.size
        else None
    )
