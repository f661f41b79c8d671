"""Paired t-tests of a sweep's methods against ERM, with Holm's correction."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

_MIN_UNITS = 3
_ROUNDING = 1e-12


class PairKey(NamedTuple):
    """What two runs must share to be a pair."""

    test_domain: str
    train_domains: frozenset[str]
    seed: int


class PairedTest(NamedTuple):
    """One method's test against its baseline, with method − baseline for each unit."""

    method: str
    baseline: str
    differences: list[float]
    pairs: int
    p: float
    adjusted_p: float = math.nan


def t_test(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of a mean of zero.

    Differences that are all zero give 1. If all are the same other number, there is no spread to
    measure it against, and the result is NaN.
    """
    count, mean, deviation = len(differences), np.mean(differences), np.std(differences, ddof=1)
    if deviation <= _ROUNDING * abs(mean):
        return math.nan if mean else 1.0
    return float(2 * stdtr(count - 1, -abs(mean) / deviation * math.sqrt(count)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns p-values with Holm's correction. A NaN stays NaN, and counts as a test."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()


def _mean(differences: list[float], scale: float) -> float:
    """Returns the mean, as exactly zero where gains and losses cancel but for rounding."""
    mean = float(np.mean(differences))
    return mean if abs(mean) > _ROUNDING * scale else 0.0


def compare(
    scores: Mapping[str, Mapping[PairKey, float]], baselines: Sequence[str], unit: str
) -> list[PairedTest]:
    """Tests each method against the first baseline that has runs to pair with its own.

    Args:
        scores: The score of each method's selected runs.
        baselines: The methods that are ERM, in order of preference.
        unit: The field of `PairKey` whose values are the observations. The pairs that share one
            are averaged first, so more seeds never pass for more domains.

    Returns:
        A test for each method that has enough units.
    """
    tests = []
    for method, runs in scores.items():
        baseline = next((name for name in baselines if runs.keys() & scores[name].keys()), method)
        units, scale = defaultdict(list), 0.0
        for key, value in runs.items():
            if math.isfinite(difference := value - scores[baseline].get(key, math.nan)):
                units[getattr(key, unit)].append(difference)
                scale = max(scale, abs(value))
        if baseline != method and len(units) >= _MIN_UNITS:
            means = [_mean(differences, scale) for differences in units.values()]
            pairs = sum(map(len, units.values()))
            tests.append(PairedTest(method, baseline, means, pairs, t_test(means)))
    adjusted = holm([test.p for test in tests])
    return [test._replace(adjusted_p=p) for test, p in zip(tests, adjusted, strict=True)]
