"""Finds a table's shortcuts: columns that echo the label, more strongly at some sites than others.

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
from idag_jax.invariance.heterogeneity import averaging, heterogeneity
from idag_jax.invariance.moments import Floats

_LEAST_STRENGTH = 0.45  # In deviations of the column's noise, for one deviation of the label.
_COPY = 2.0  # From this strength, a column alone tells two classes apart 98 times in 100.
_LEAST_VARIATION = 0.08  # The strength's spread between domains, as a share of its size.
_CHANCE = 0.005  # That sampling alone makes equal strengths look so different.
_MOST_SHARED = 0.015  # Of the column's noise, what the other columns explain beyond chance.
_MOST_EXPLAINED_AWAY = 0.005  # The same, for the one direction in which they predict the label.
_LEAST_ROWS = 20
_MOST_OTHERS = 200


def _centred(values: Floats, group: Any) -> Floats:
    """Takes each group's mean from its rows."""
    return values - (averaging(group) @ values)[group]


def _label_as_number(x: Floats, y: Any, domain: Any, alike: bool = False) -> Floats:
    """Scores the classes in the way that a feature follows most, with a spread of 1.

    With `alike`, the scores are those that best fit one slope in all domains. The feature is
    centred within domains, and so is the result.
    """
    if y.dtype.kind == "f":
        return _centred(y / (y.std() or 1), domain)
    cells, shape = domain * (y.max() + 1) + y, (domain.max() + 1, y.max() + 1)
    sums, counts = np.bincount(cells, x, np.prod(shape)).reshape(shape), np.bincount(y)
    if alike:
        sizes = np.bincount(cells, minlength=sums.size).reshape(shape)
        normal = np.diag(counts) - sizes.T / sizes.sum(1) @ sizes
        scores = np.linalg.lstsq(normal, sums.sum(0), 1e-9)[0]
    else:
        scores = np.linalg.svd(sums / np.sqrt(counts + 1), full_matrices=False)[2][0]
        scores /= np.sqrt(counts + 1)
    return _centred(scores[y] / (scores[counts > 0].std() or 1), domain)


def _disagreement(estimates: Floats, variances: Floats, logs: bool = False) -> tuple[float, bool]:
    """Gives Cochran's Q, and whether the estimates differ beyond chance and by enough to matter."""
    found = heterogeneity(estimates, 1 / variances)
    return found.q, found.exceeds(_LEAST_VARIATION * (logs or found.mean), _CHANCE)


def _is_strong_and_varies(x: Floats, label: Floats, domain: Any) -> bool:
    """Tests the domains' slopes of x on the label, over the variance of x's noise.

    For a cause that ratio is the same wherever x's own distribution moves. Both inputs are centred
    within domains, and a domain in which either hardly varies has no say.
    """

    def mean(values: Floats) -> Floats:
        return np.bincount(domain, values) / sizes

    sizes = np.bincount(domain)
    spread = mean(label**2) + 1e-12
    telling = (sizes >= _LEAST_ROWS) & (spread > 1e-6) & (mean(x**2) > 1e-6 * np.mean(x**2))
    slope = mean(x * label) / spread
    noise = x - slope[domain] * label
    pooled = np.mean(noise**2) + 1e-12  # A small domain may show no noise, so it leans on this.
    deviation = np.sqrt((sizes * mean(noise**2) + _LEAST_ROWS * pooled) / (sizes + _LEAST_ROWS))
    noise, strength = noise / deviation[domain], slope / deviation

    tails = max(np.mean(noise**4) - 1, 2) / 4  # Over the rows, the variance of log(deviation).

    def varying(power: int) -> Floats:
        """Gives the variance of slope / deviation ** power, in the units of `strength`.

        It is the influence function's, but no less than with the noise of all domains.
        """
        influence = label * noise / spread[domain] - power / 2 * strength[domain] * (noise**2 - 1)
        least = 1 / spread + (power * strength) ** 2 * tails
        return (np.maximum(mean(influence**2), least) / sizes)[telling]

    if telling.sum() < 2:
        return False
    own, size = strength[telling], deviation[telling]
    squared = np.average(own**2 - varying(1), weights=1 / varying(1))
    if squared < _LEAST_STRENGTH**2:
        return False
    of_ratio, ratio_differs = _disagreement(own / size, varying(2) / size**2)
    if abs(np.sign(own).sum()) == len(own):  # The test is sharper on logarithms.
        ratio_differs |= _disagreement(np.log(abs(own) / size), varying(2) / own**2, True)[1]
    # Slopes are measured far better than noise, so they count if it is clearly the constant one,
    # or if there is so little that x is nearly a copy of the label.
    slope_differs = _disagreement(own * size, varying(0) * np.maximum(size**2, pooled))[1]
    of_noise = _disagreement(np.log(size), tails / sizes[telling])[0]
    return ratio_differs or (slope_differs and (of_noise + 4 < of_ratio or squared > _COPY**2))


def _given_label(x: Floats, label: Any, domain: Any) -> tuple[Floats, int]:
    """Gives what the label and the domain leave of each feature, and the freedom that is left."""
    if label.dtype.kind != "f":
        cell = np.unique([domain, label], axis=1, return_inverse=True)[1]
        return _centred(x, cell), len(x) - cell.max() - 1
    left, used = np.empty_like(x), 0
    for own in (domain == each for each in range(domain.max() + 1)):
        y = label[own]
        bends = np.quantile(y, np.linspace(0, 1, min(len(y) // 30 + 1, 8), endpoint=False))
        basis = np.column_stack([np.ones(len(y)), np.maximum(y[:, None], bends)])
        weights, _, rank, _ = np.linalg.lstsq(basis, x[own])
        left[own], used = x[own] - basis @ weights, used + rank
    return left, len(x) - used


def _stands_alone(noise: Floats, others: Floats, with_label: Floats, freedom: int) -> bool:
    """Tests that a feature is independent of the others, given the label and the domain."""
    noise = noise / (np.linalg.norm(noise) + 1e-30)
    shared = others.T @ noise
    if np.max(shared**2 / (np.sum(others**2, 0) + 1e-30), initial=0) > 0.5:  # The usual case.
        return False
    wanted = np.column_stack([shared, with_label])
    weights, _, rank, _ = np.linalg.lstsq(others.T.astype(float) @ others, wanted, 1e-6)
    (explained, aligned), (_, signal) = wanted.T @ weights
    return bool(
        rank
        and explained <= _MOST_SHARED + (rank + 3 * np.sqrt(2 * rank)) / freedom
        and aligned**2 <= signal * (_MOST_EXPLAINED_AWAY + 10 / freedom)
    )


def shortcut_columns(x: Floats, y: Any, domain: Any, columns: Any) -> NDArray[np.bool_]:
    """Marks the features of each shortcut. `columns` numbers the column that each comes from.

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

    left, freedom = _given_label(x, y, domain)
    order = np.argsort(sizes)[::-1][: min(_MOST_OTHERS, freedom // 4)]
    shortcuts = []
    for feature, with_label in suspects.items():
        others = order[columns[order] != columns[feature]]
        if _stands_alone(left[:, feature], left[:, others], with_label[others], freedom):
            shortcuts.append(columns[feature])
    found = np.isin(columns, shortcuts)
    return found & ~found.all()


def as_children(x: Floats, y: Any, domain: Any, columns: Sequence[NDArray[np.bool_]]) -> Children:
    """Describes each column, given as flags on the features, by the one the label moves most."""
    read, write, loadings = np.zeros((3, x.shape[1], len(columns)))
    strengths, mean = np.zeros((domain.max() + 1, len(columns))), averaging(domain)
    for child, features in enumerate(map(np.flatnonzero, columns)):
        within = _centred(x[:, features].astype(float), domain)
        labels = np.column_stack([_label_as_number(each, y, domain) for each in within.T])
        best = np.argmax(np.abs(np.sum(within * labels, 0)) / (within.std(0) + 1e-30))
        values, label = within[:, best], labels[:, best] / (labels[:, best].std() or 1)
        slopes = mean @ (values * label) / (mean @ label**2 + 1e-12)
        variances = mean @ (values - slopes[domain] * label) ** 2 + 1e-3 * values.var() + 1e-30
        deviation, own = np.sqrt(variances[domain].mean()), (features[best], child)
        read[own], write[own], loadings[own] = 1 / deviation, deviation, 1
        strengths[:, child] = slopes / np.sqrt(variances) * (1 if slopes.sum() >= 0 else -1)
    return Children(x.mean(0), read, write, loadings, strengths)
