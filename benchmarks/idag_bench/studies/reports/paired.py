"""Paired t-tests of a sweep's methods against ERM, with Holm's correction."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

_LEAST_UNITS = 3
_ROUNDING = 1e-12


class Setting(NamedTuple):
    """What two runs must share to be a pair."""

    test_domain: str
    train_domains: frozenset[str]
    seed: int


class Comparison(NamedTuple):
    """Holds one method's test. There is a difference, method − baseline, for each unit."""

    method: str
    baseline: str
    differences: list[float]
    pairs: int
    p: float
    adjusted_p: float = math.nan


def t_test(differences: Sequence[float]) -> float:
    """Gives the two-sided p-value of a mean of zero.

    Differences that are all zero give 1. If all are the same other number, there is no spread to
    measure it against, and the result is NaN.
    """
    count, mean, deviation = len(differences), np.mean(differences), np.std(differences, ddof=1)
    if deviation <= _ROUNDING * abs(mean):
        return math.nan if mean else 1.0
    return float(2 * stdtr(count - 1, -abs(mean) / deviation * math.sqrt(count)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusts p-values for their number. A NaN stays so, and counts as a test."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()


def _mean(differences: list[float], scale: float) -> float:
    """Gives exactly zero where gains and losses cancel but for rounding."""
    mean = float(np.mean(differences))
    return mean if abs(mean) > _ROUNDING * scale else 0.0


def compare(
    scores: Mapping[str, Mapping[Setting, float]], baselines: Sequence[str], unit: str
) -> list[Comparison]:
    """Tests each method against the first baseline that shares a setting with it.

    Args:
        scores: The score of each method's selected runs.
        baselines: The methods that are ERM, in order of preference.
        unit: The field of `Setting` whose values are the observations. The pairs that share one
            are averaged first, so more seeds never pass for more domains.

    Returns:
        The methods that have enough units.
    """
    found = []
    for method, own in scores.items():
        baseline = next((name for name in baselines if own.keys() & scores[name].keys()), method)
        if baseline == method:
            continue
        units, scale = defaultdict(list), 0.0
        for setting, value in own.items():
            if math.isfinite(difference := value - scores[baseline].get(setting, math.nan)):
                units[getattr(setting, unit)].append(difference)
                scale = max(scale, abs(value))
        if len(units) >= _LEAST_UNITS:
            means, pairs = [_mean(each, scale) for each in units.values()], map(len, units.values())
            found.append(Comparison(method, baseline, means, sum(pairs), t_test(means)))
    adjusted = holm([each.p for each in found])
    return [each._replace(adjusted_p=p) for each, p in zip(found, adjusted, strict=True)]
