"""Scores of a model's outputs on one domain, and their 95% intervals. NaN means undefined."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, ndtri, softmax

from idag_jax.core.tasks import Classification, Task

Floats = NDArray[np.float64]
Interval = tuple[float, float]

LOWER_IS_BETTER = ("loss", "calibration_error", "rmse", "mae")
WORST_GROUP = "worst_group_accuracy"
"""A group is one class in one domain, so within a domain this is the lowest recall."""

_Z = 1.959964
_CALIBRATION_BINS = 10
_RESAMPLES = 200


def _recalls(right: NDArray[np.bool_], y: NDArray[Any]) -> tuple[Floats, Floats]:
    """Counts the correct predictions and the examples of each class that is present."""
    counts = np.bincount(y).astype(float)
    return np.bincount(y, right)[counts > 0].astype(float), counts[counts > 0]


def _auc(log_probabilities: Floats, y: NDArray[Any]) -> tuple[float, float]:
    """Computes the mean one-against-the-rest AUC of the classes present, and DeLong's variance."""
    present = np.unique(y)
    if len(present) < 2:
        return np.nan, np.nan
    areas, influence = [], np.zeros(len(y))
    for label in present:
        is_positive, score = y == label, log_probabilities[:, label]
        for side, beats in ((is_positive, True), (~is_positive, False)):
            others = np.sort(score[~side])
            ranks = others.searchsorted(score[side]) + others.searchsorted(score[side], "right")
            share = ranks / (2 * len(others))
            placement = share if beats else 1 - share
            influence[side] += (placement - placement.mean()) / side.sum()
        areas.append(placement.mean())
    return float(np.mean(areas)), float(np.sum((influence / len(present)) ** 2))


def _log_probabilities(outputs: Floats) -> Floats:
    return outputs - logsumexp(outputs, axis=1, keepdims=True)


def _per_example(task: Task, outputs: Floats, y: NDArray[Any]) -> Floats:
    """Computes the columns that `_averages` needs, so that a resample costs little."""
    if not isinstance(task, Classification):
        return np.column_stack([outputs[:, 0] - y, y])
    losses = -_log_probabilities(outputs)[np.arange(len(y)), y]
    return np.column_stack([losses, softmax(outputs, axis=1).max(1), outputs.argmax(1) == y])


def _averages(task: Task, table: Floats) -> dict[str, float]:
    if not isinstance(task, Classification):
        error, y = table.T
        loss = np.mean(error**2)
        r2 = 1 - loss / y.var() if y.var() else np.nan
        return {"loss": loss, "rmse": np.sqrt(loss), "mae": np.abs(error).mean(), "r2": r2}
    losses, confidence, right = table.T
    bins = np.minimum(np.nan_to_num(confidence) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1)
    gaps = np.bincount(bins.astype(int), confidence - right)
    return {"loss": losses.mean(), "calibration_error": np.abs(gaps).sum() / len(table)}


def scores(task: Task, outputs: NDArray[Any], y: NDArray[Any]) -> dict[str, float]:
    """Computes the task's scores in float64. Class weights play no part, even in the loss."""
    outputs, y = np.asarray(outputs, np.float64), np.ravel(y)
    by_name = _averages(task, _per_example(task, outputs, y))
    if isinstance(task, Classification):
        hits, counts = _recalls(outputs.argmax(1) == y, y)
        by_name |= {
            "accuracy": hits.sum() / len(y),
            "majority_rate": counts.max() / len(y),
            "balanced_accuracy": float(np.mean(hits / counts)),
            WORST_GROUP: np.min(hits / counts),
            "auc": _auc(_log_probabilities(outputs), y)[0],
        }
    return {"examples": len(y), **{name: float(value) for name, value in by_name.items()}}


def _wilson(share: float, count: float, z: float = _Z) -> Interval:
    half = z * np.sqrt(share * (1 - share) * count + z**2 / 4)
    centre = share * count + z**2 / 2
    return max((centre - half) / (count + z**2), 0), min((centre + half) / (count + z**2), 1)


def _lowest_share(hits: Floats, counts: Floats) -> Interval:
    """Computes an interval for the lowest of several proportions. Any may be the true lowest."""
    groups = list(zip(hits / counts, counts, strict=True))
    z = -ndtri(0.025 / len(counts))  # Bonferroni's, as the least of many is low by chance.
    return min(_wilson(*group)[0] for group in groups), min(
        _wilson(*group, z)[1] for group in groups
    )


def intervals(task: Task, outputs: NDArray[Any], y: NDArray[Any]) -> dict[str, Interval]:
    """Computes each score's 95% interval.

    Proportions get Wilson's interval, at the sample size that their variance amounts to, so a
    perfect score on few examples is not shown as certain. The other scores get ±1.96 bootstrap
    standard errors.
    """
    outputs, y = np.asarray(outputs, np.float64), np.ravel(y)
    table, rng = _per_example(task, outputs, y), np.random.default_rng(0)
    resampled = [_averages(task, rng.choice(table, len(table))) for _ in range(_RESAMPLES)]
    by_name = {}
    for name, value in _averages(task, table).items():
        half = _Z * np.std([resample[name] for resample in resampled]) if len(y) > 1 else np.nan
        low, high = (-np.inf, 1) if name == "r2" else (0, np.inf)
        by_name[name] = tuple(np.clip([value - half, value + half], low, high))
    if isinstance(task, Classification):
        hits, counts = _recalls(outputs.argmax(1) == y, y)
        smoothed = (hits + 1) / (counts + 2)
        variance = np.sum(smoothed * (1 - smoothed) / counts) / len(counts) ** 2
        auc, auc_variance = _auc(_log_probabilities(outputs), y)
        by_name |= {
            "accuracy": _wilson(hits.sum() / len(y), len(y)),
            "balanced_accuracy": _wilson(
                float(np.mean(hits / counts)), smoothed.mean() * (1 - smoothed.mean()) / variance
            ),
            WORST_GROUP: _lowest_share(hits, counts),
            "auc": _wilson(
                auc, auc * (1 - auc) / auc_variance if auc_variance else len(y) - counts.max()
            ),
        }
    return {name: (float(low), float(high)) for name, (low, high) in by_name.items()}


def by_class(outputs: NDArray[Any], y: NDArray[Any]) -> list[tuple[int, int, float]]:
    """Returns each class that is present, its number of examples, and the accuracy on them."""
    hits, counts = _recalls(outputs.argmax(1) == y, y)
    columns = np.unique(y), counts.astype(int), hits / counts
    return list(zip(*(column.tolist() for column in columns), strict=True))


def with_intervals(task: Task, outputs: NDArray[Any], y: NDArray[Any]) -> dict[str, Any]:
    """Returns the scores, with their 95% intervals under the key "intervals"."""
    return {**scores(task, outputs, y), "intervals": intervals(task, outputs, y)}
