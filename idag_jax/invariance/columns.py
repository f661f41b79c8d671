"""Finds a table's shortcuts: effects of the label that are stronger in some domains than others.

Leaving out a training domain cannot expose a column that helps in all of them, so this asks where
the column sits in the graph. Two causes of the label depend on each other once the label is known,
and so do most measurements of one thing. A column that is then independent of all the others is a
child of the label alone. If its strength also differs by domain, the domain sets that mechanism,
and the next domain may set it otherwise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.children import Children
from idag_jax.invariance.heterogeneity import group_mean_matrix, heterogeneity
from idag_jax.invariance.moments import Floats

_MIN_STRENGTH = 0.45  # In deviations of the column's noise, for one deviation of the label.
_COPY_STRENGTH = 2.0  # From here on, a column alone tells two classes apart 98 times in 100.
_MIN_VARIATION = 0.08  # The strength's deviation between domains, as a share of its size.
_LEVEL = 0.005  # The significance level for a difference between strengths.
_MAX_SHARED = 0.015  # The share of a column's noise that the others explain beyond chance.
_MAX_EXPLAINED_AWAY = 0.005  # The same, for the one direction in which they predict the label.
_MIN_ROWS = 20
_MAX_OTHERS = 200


def _centred(values: Floats, group: Any) -> Floats:
    """Subtracts each group's mean from its rows."""
    return values - (group_mean_matrix(group) @ values)[group]


def _label_as_number(x: Floats, y: Any, domain: Any, one_slope: bool = False) -> Floats:
    """Returns the label as a number of deviation 1: classes get the scores that best fit x.

    With `one_slope`, the scores are those that best fit one slope in all domains. The feature is
    centred within domains, and so is the result.
    """
    if y.dtype.kind == "f":
        return _centred(y / (y.std() or 1), domain)
    cells, shape = domain * (y.max() + 1) + y, (domain.max() + 1, y.max() + 1)
    sums, counts = np.bincount(cells, x, np.prod(shape)).reshape(shape), np.bincount(y)
    if one_slope:
        sizes = np.bincount(cells, minlength=sums.size).reshape(shape)
        gram = np.diag(counts) - sizes.T / sizes.sum(1) @ sizes
        scores = np.linalg.lstsq(gram, sums.sum(0), 1e-9)[0]
    else:
        scores = np.linalg.svd(sums / np.sqrt(counts + 1), full_matrices=False)[2][0]
        scores /= np.sqrt(counts + 1)
    return _centred(scores[y] / (scores[counts > 0].std() or 1), domain)


def _cochran_test(estimates: Floats, variances: Floats, logs: bool = False) -> tuple[float, bool]:
    """Returns Cochran's Q, and whether the estimates differ significantly and enough to matter."""
    test = heterogeneity(estimates, 1 / variances)
    return test.q, test.exceeds(_MIN_VARIATION * (1 if logs else test.mean), _LEVEL)


def _is_strong_and_varies(x: Floats, label: Floats, domain: Any) -> bool:
    """Tests whether x's slope on the label, over its noise variance, is large and varies by domain.

    For a cause that ratio is the same wherever x's own distribution moves. Both inputs are centred
    within domains, and a domain in which either hardly varies is left out.
    """

    def mean(values: Floats) -> Floats:
        return np.bincount(domain, values) / sizes

    sizes = np.bincount(domain)
    label_variance = mean(label**2) + 1e-12
    usable = (sizes >= _MIN_ROWS) & (label_variance > 1e-6) & (mean(x**2) > 1e-6 * np.mean(x**2))
    slope = mean(x * label) / label_variance
    noise = x - slope[domain] * label
    pooled = np.mean(noise**2) + 1e-12  # A small domain's noise variance is shrunk toward this.
    deviation = np.sqrt((sizes * mean(noise**2) + _MIN_ROWS * pooled) / (sizes + _MIN_ROWS))
    noise, strength = noise / deviation[domain], slope / deviation

    tails = max(np.mean(noise**4) - 1, 2) / 4  # The variance of log(deviation), times the rows.

    def variance(power: int) -> Floats:
        """Returns the variance of slope / deviation ** power, in the units of `strength`.

        It comes from the influence function, with the value for pooled noise as a floor.
        """
        influence = label * noise / label_variance[domain]
        influence = influence - power / 2 * strength[domain] * (noise**2 - 1)
        floor = 1 / label_variance + (power * strength) ** 2 * tails
        return (np.maximum(mean(influence**2), floor) / sizes)[usable]

    if usable.sum() < 2:
        return False
    strengths, sigma = strength[usable], deviation[usable]
    squared = np.average(strengths**2 - variance(1), weights=1 / variance(1))
    if squared < _MIN_STRENGTH**2:
        return False
    ratios = strengths / sigma
    ratio_q, ratio_differs = _cochran_test(ratios, variance(2) / sigma**2)
    if abs(np.sign(ratios).sum()) == len(ratios):  # The test has more power on logarithms.
        ratio_differs |= _cochran_test(np.log(abs(ratios)), variance(2) / strengths**2, True)[1]
    # Slopes are measured far better than noise, so they count too if the noise is clearly
    # constant, or so small that x is nearly a copy of the label.
    slope_differs = _cochran_test(strengths * sigma, variance(0) * np.maximum(sigma**2, pooled))[1]
    noise_q = _cochran_test(np.log(sigma), tails / sizes[usable])[0]
    slopes_count = noise_q + 4 < ratio_q or squared > _COPY_STRENGTH**2
    return ratio_differs or (slope_differs and slopes_count)


def _residuals_given_label(x: Floats, label: Any, domain: Any) -> tuple[Floats, int]:
    """Returns each feature's residual given the label and domain, and their degrees of freedom."""
    if label.dtype.kind != "f":
        cell = np.unique([domain, label], axis=1, return_inverse=True)[1]
        return _centred(x, cell), len(x) - cell.max() - 1
    residuals, used = np.empty_like(x), 0
    for rows in (domain == index for index in range(domain.max() + 1)):
        y = label[rows]
        knots = np.quantile(y, np.linspace(0, 1, min(len(y) // 30 + 1, 8), endpoint=False))
        basis = np.column_stack([np.ones(len(y)), np.maximum(y[:, None], knots)])
        weights, _, rank, _ = np.linalg.lstsq(basis, x[rows])
        residuals[rows], used = x[rows] - basis @ weights, used + rank
    return residuals, len(x) - used


def _is_independent(noise: Floats, others: Floats, with_label: Floats, freedom: int) -> bool:
    """Tests that a feature is independent of the others, given the label and the domain."""
    noise = noise / (np.linalg.norm(noise) + 1e-30)
    shared = others.T @ noise
    if np.max(shared**2 / (np.sum(others**2, 0) + 1e-30), initial=0) > 0.5:  # The common case.
        return False
    targets = np.column_stack([shared, with_label])
    weights, _, rank, _ = np.linalg.lstsq(others.T.astype(float) @ others, targets, 1e-6)
    (explained, aligned), (_, signal) = targets.T @ weights
    return bool(
        rank
        and explained <= _MAX_SHARED + (rank + 3 * np.sqrt(2 * rank)) / freedom
        and aligned**2 <= signal * (_MAX_EXPLAINED_AWAY + 10 / freedom)
    )


def shortcut_columns(x: Floats, y: Any, domain: Any, columns: Any) -> NDArray[np.bool_]:
    """Marks the features of each shortcut. `columns` is the column that each feature comes from.

    The domains are numbered from 0, with no gap. Clip any outliers first.
    """
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-30)
    within, suspects, sizes = _centred(x, domain), {}, []
    for feature, values in enumerate(within.T):
        label = _label_as_number(values, y, domain)
        sizes.append(abs(values @ label))
        # Where the domains hold different classes, a poor score alone makes their slopes differ.
        if _is_strong_and_varies(values, label, domain) and (
            y.dtype.kind == "f"
            or _is_strong_and_varies(values, _label_as_number(values, y, domain, True), domain)
        ):
            suspects[feature] = label @ within
    if not suspects:
        return np.zeros(len(columns), bool)

    noise, freedom = _residuals_given_label(x, y, domain)
    order = np.argsort(sizes)[::-1][: min(_MAX_OTHERS, freedom // 4)]
    shortcuts = []
    for feature, with_label in suspects.items():
        others = order[columns[order] != columns[feature]]
        if _is_independent(noise[:, feature], noise[:, others], with_label[others], freedom):
            shortcuts.append(columns[feature])
    is_shortcut = np.isin(columns, shortcuts)
    return is_shortcut & ~is_shortcut.all()


def as_children(x: Floats, y: Any, domain: Any, columns: Sequence[NDArray[np.bool_]]) -> Children:
    """Returns `Children` for some columns, each of which is given as flags on the features.

    A column is represented by the feature that the label moves most.
    """
    read, write, loadings = np.zeros((3, x.shape[1], len(columns)))
    strengths, mean = np.zeros((domain.max() + 1, len(columns))), group_mean_matrix(domain)
    for child, features in enumerate(map(np.flatnonzero, columns)):
        within = _centred(x[:, features].astype(float), domain)
        labels = np.column_stack([_label_as_number(feature, y, domain) for feature in within.T])
        best = np.argmax(np.abs(np.sum(within * labels, 0)) / (within.std(0) + 1e-30))
        values, label = within[:, best], labels[:, best] / (labels[:, best].std() or 1)
        slopes = mean @ (values * label) / (mean @ label**2 + 1e-12)
        variances = mean @ (values - slopes[domain] * label) ** 2 + 1e-3 * values.var() + 1e-30
        deviation, entry = np.sqrt(variances[domain].mean()), (features[best], child)
        read[entry], write[entry], loadings[entry] = 1 / deviation, deviation, 1
        strengths[:, child] = slopes / np.sqrt(variances) * (1 if slopes.sum() >= 0 else -1)
    return Children(x.mean(0), read, write, loadings, strengths)
