"""Chooses the scale on which each continuous variable is additive, and sets outliers aside.

A column that looks normal stays as it is. Any other takes the monotone transformation that its
neighbours explain best, so that giving its logarithm instead leads to much the same numbers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from idag_jax.dag.discovery.model.likelihoods import with_ones
from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Column, Rows, Table, groups, indicators, standardised
from idag_jax.dag.discovery.model.terms import spline

Scale = Literal["as given", "logarithm", "exponential", "ranks"]

_FEWEST_ROWS = 50
_MOST_TIED = 0.1
_NOT_NORMAL = 14.0  # Jarque and Bera's statistic, at about the 0.1% level.
_PREFERENCE = 0.25  # For Gaussian noise, which decides among scales that explain equally well.
_MARGINS: dict[Scale, float] = {
    "as given": 0,
    "logarithm": 0.01,
    "exponential": 0.015,
    "ranks": 0.02,
}
_LITTLE_NOISE, _LIKE_RANKS = 0.1, 0.99  # As a share of the variance, and a correlation.
_OUTLYING = 5.5  # In standard deviations, as judged from the central 90%.
_MOST_OUTLIERS = 0.2


class Scaled(NamedTuple):
    """Holds a table without its outliers, on its new scales and on those it came in."""

    table: Table
    given: Table
    scales: tuple[Scale, ...]


def looks_normal(column: Column) -> bool:
    z, rows = column.response, len(column.values)
    squares = z * z
    statistic = rows / 6 * (np.mean(squares * z) ** 2 + (np.mean(squares * squares) - 3) ** 2 / 4)
    return rows < _FEWEST_ROWS or not column.varies or bool(statistic < _NOT_NORMAL)


def normal_scores(values: Floats) -> Floats:
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ndtri((np.cumsum(counts) - counts / 2) / len(values))[place]


def _has_density(values: Floats) -> bool:
    return bool(np.unique(values, return_counts=True)[1].max() <= _MOST_TIED * len(values))


def _entropy(values: Floats) -> float:
    """Estimates the entropy from a histogram with bins at fixed quantiles."""
    last = len(values) - 1
    reach = ndtri(1 - 0.5 / len(values))
    ranks = np.unique(np.round(last * ndtr(np.linspace(-reach, reach, 33))).astype(int))
    edges, first = np.unique(np.sort(values)[ranks], return_index=True)
    shares = np.diff([*ranks[first[:-1]], last]) / last
    return float(shares @ np.log(np.diff(edges) / shares)) if len(edges) > 1 else -np.inf


class _Explainer:
    """Regresses any transformation of one variable on curves of its neighbours."""

    def __init__(self, scaled: Scaled, node: int, neighbours: Sequence[int]) -> None:
        self.rows = scaled.table.observed(node)
        sites = scaled.table.sites(self.rows)
        X = []
        for other in neighbours:
            column = scaled.table.columns[other]
            X += [*column.regressors, scaled.given.columns[other].values, *spline(column.values)]
        design = np.ones((1, len(sites)))
        if X:
            design = np.vstack([design, standardised(np.array(X)[:, self.rows])])
        self.groups, own = groups(sites), indicators(sites)
        if len(design) * len(self.groups) <= min(len(sites) / 20, 200):
            own = (own[:, None] * design).reshape(-1, len(sites))
        design = np.vstack([design, own])
        sizes, directions = np.linalg.eigh(design @ design.T)
        kept = sizes > 1e-10 * sizes[-1]
        self.basis = (directions[:, kept] / np.sqrt(sizes[kept])).T @ design

    def residuals(self, values: Floats) -> Floats:
        return values[self.rows] - self.basis @ values[self.rows] @ self.basis

    def cost(self, values: Floats, gaussian: float) -> float:
        """Returns the negative log-likelihood of a row, with so much weight on Gaussian noise."""
        values = standardised(values)
        residuals, cost = self.residuals(values), -_entropy(values[self.rows])
        floor = 1e-2 * residuals.std() + 1e-9
        for group in self.groups:
            residuals[group] /= (spread := max(residuals[group].std(), floor))
            cost += np.log(spread) * len(group) / len(residuals)
        if gaussian < 1:
            cost += (1 - gaussian) * _entropy(residuals)
        return cost if np.isfinite(cost) else np.inf

    def surprise(self, values: Floats) -> Floats:
        """Returns the size of each residual, in robust standard deviations of its domain."""
        sizes = np.abs(self.residuals(standardised(values)))
        overall = max(np.quantile(sizes, 0.9), 1e-3)
        for group in self.groups:
            own = np.quantile(sizes[group], 0.9) if len(group) >= _FEWEST_ROWS else overall
            sizes[group] /= max(own, overall / 10) / 1.645
        return sizes


def _smoothed(scores: Floats, x: Floats, explainer: _Explainer) -> Floats:
    """Moves normal scores toward what the neighbours predict, keeping them a function of x.

    Ranks wander from the true scale by chance, which matters where a variable has little noise.
    """
    parts = [x, *spline(x, fine=True), scores, *spline(scores, fine=True)]
    basis = with_ones(standardised(np.array(parts))).T
    predicted = scores[explainer.rows] - explainer.residuals(scores)
    found = basis @ np.linalg.lstsq(basis[explainer.rows], predicted)[0]
    close = found.std() > 0 and np.corrcoef(found, scores)[0, 1] > _LIKE_RANKS
    if not close or explainer.residuals(scores).var() > _LITTLE_NOISE:
        return scores
    order = np.argsort(x)
    found[order] = np.sort(found)
    return found


def _best_scale(x: Floats, explainer: _Explainer) -> tuple[Scale, Floats]:
    from scipy.optimize import minimize_scalar  # Slow to import, and training does not need it.

    options: list[tuple[Scale, Floats]] = [("as given", x), ("ranks", normal_scores(x))]
    if not _has_density(x[explainer.rows]):
        return options[1]
    options[1] = "ranks", _smoothed(options[1][1], x, explainer)
    if x.min() > 0:
        options.append(("logarithm", np.log(x)))
    sign = 1 if np.mean(standardised(x) ** 3) > 0 else -1
    above = sign * x - np.min(sign * x)  # The long tail is now on the right.
    above /= np.median(above) or above.mean()
    families = {
        "logarithm": (lambda t: sign * np.log(above + np.exp(t)), (-12, 4)),
        "exponential": (lambda t: -sign * np.exp(-np.exp(t) * above), (-5, 1.5)),
    }
    for name, (transform, bounds) in families.items():
        found = minimize_scalar(
            lambda t, transform=transform: explainer.cost(transform(t), 1),
            bounds=bounds,
            options={"xatol": 0.01},
        )
        options.append((name, transform(found.x)))  # type: ignore[arg-type]
    return min(options, key=lambda one: explainer.cost(one[1], _PREFERENCE) + _MARGINS[one[0]])


def _with(scaled: Scaled, node: int, scale: Scale, values: Floats) -> Scaled:
    columns, scales = list(scaled.table.columns), list(scaled.scales)
    columns[node], scales[node] = dataclasses.replace(columns[node], values=values), scale
    return Scaled(dataclasses.replace(scaled.table, columns=(*columns,)), scaled.given, (*scales,))


def as_given(table: Table) -> Scaled:
    return Scaled(table, table, tuple("as given" for _ in table.columns))


def doubtful(table: Table) -> list[int]:
    """Returns the continuous variables that do not look normal."""
    return [
        i for i, c in enumerate(table.columns) if c.kind == "continuous" and not looks_normal(c)
    ]


def ranked(table: Table, nodes: Sequence[int]) -> Scaled:
    scaled = as_given(table)
    for node in nodes:
        scaled = _with(scaled, node, "ranks", normal_scores(table.columns[node].values))
    return scaled


def rescaled(scaled: Scaled, neighbours: dict[int, list[int]]) -> Scaled:
    """Chooses the scale of each variable in `neighbours`, in turn."""
    for node, others in neighbours.items():
        if (column := scaled.given.columns[node]).varies:
            explainer = _Explainer(scaled, node, others)
            scaled = _with(scaled, node, *_best_scale(column.values, explainer))
    return scaled


def without_outliers(scaled: Scaled, neighbours: dict[int, list[int]]) -> Scaled:
    """Drops the rows in which a variable is far from what its neighbours predict."""
    worst = np.zeros(len(scaled.table.domain))
    for node, others in neighbours.items():
        explainer = _Explainer(scaled, node, others)
        surprise = explainer.surprise(scaled.table.columns[node].values)
        worst[explainer.rows] = np.maximum(worst[explainer.rows], surprise)
    kept = worst <= max(_OUTLYING, np.quantile(worst, 1 - _MOST_OUTLIERS / 2))
    # A rare category, or a small domain, is not an error in the data.
    discrete = [c.response for c in scaled.table.columns if c.kind not in ("continuous", "count")]
    for codes in (*discrete, scaled.table.domain):
        kept |= (np.bincount(codes, ~kept) > np.bincount(codes) / 2)[codes]
    rows: Rows = np.flatnonzero(kept)
    return Scaled(scaled.table.take(rows), scaled.given.take(rows), scaled.scales)


def with_any_noise(scaled: Scaled) -> Scaled:
    columns = tuple(
        dataclasses.replace(column, any_noise=_has_density(column.values))
        for column in scaled.table.columns
    )
    return scaled._replace(table=dataclasses.replace(scaled.table, columns=columns))
