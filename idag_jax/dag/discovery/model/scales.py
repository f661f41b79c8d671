"""Chooses the scale on which each continuous variable is additive, and drops outliers.

A column that looks normal stays as it is. Any other takes the monotone transformation that its
neighbours explain best, so that giving its logarithm instead leads to much the same numbers.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from idag_jax.dag.discovery.model.likelihoods import with_intercept
from idag_jax.dag.discovery.model.problem import Floats, rows_by_group
from idag_jax.dag.discovery.model.table import (
    Scale,
    TypedColumn,
    TypedTable,
    indicators,
    standardised,
)
from idag_jax.dag.discovery.model.terms import spline

_MIN_ROWS = 50
_MAX_TIED_SHARE = 0.1
_JARQUE_BERA_LIMIT = 14.0  # About the 0.1% level.
_GAUSSIAN_WEIGHT = 0.25  # Among scales that explain equally well, it prefers Gaussian noise.
_PENALTIES = {"as given": 0, "logarithm": 0.01, "exponential": 0.015, "ranks": 0.02}  # For a row.
_MAX_NOISE_SHARE, _MIN_RANK_CORRELATION = 0.1, 0.99  # For smoothing normal scores.
_OUTLIER_DEVIATIONS = 5.5  # The deviation is estimated from the central 90%.
_MAX_OUTLIER_SHARE = 0.1  # In one pass.


def _fails_normality(column: TypedColumn) -> bool:
    """Runs Jarque and Bera's test, on a continuous column of enough rows."""
    if column.kind != "continuous" or len(column.raw) < _MIN_ROWS or column.is_constant:
        return False
    z = column.response
    skewness, kurtosis = np.mean(z * z * z), np.mean(np.square(z * z))
    return not len(z) / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4) < _JARQUE_BERA_LIMIT


def non_normal(table: TypedTable) -> list[int]:
    """Returns the continuous variables that do not look normal on their original scale."""
    return [node for node, column in enumerate(table.unscaled.columns) if _fails_normality(column)]


def _normal_scores(values: Floats) -> Floats:
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ndtri((np.cumsum(counts) - counts / 2) / len(values))[index]


def has_density(values: Floats) -> bool:
    """Checks that no value is tied in many rows."""
    return bool(np.unique(values, return_counts=True)[1].max() <= _MAX_TIED_SHARE * len(values))


def _entropy(values: Floats) -> float:
    """Estimates the entropy from a histogram with bins at fixed quantiles."""
    last, extreme = len(values) - 1, ndtri(1 - 0.5 / len(values))
    ranks = np.unique(np.round(last * ndtr(np.linspace(-extreme, extreme, 33))).astype(int))
    edges, first = np.unique(np.sort(values)[ranks], return_index=True)
    shares = np.diff([*ranks[first[:-1]], last]) / last
    return float(shares @ np.log(np.diff(edges) / shares)) if len(edges) > 1 else -np.inf


class _NeighbourRegression:
    """Regresses any transformation of one variable on splines of its neighbours."""

    def __init__(self, table: TypedTable, node: int, neighbours: Sequence[int]) -> None:
        self.rows = table.observational_rows(node)
        domain, columns = table.domain_codes(self.rows), [table.columns[n] for n in neighbours]
        design = np.ones((1, len(domain)))
        if X := [row for c in columns for row in (*c.regressors, c.raw, *spline(c.values))]:
            design = np.vstack([design, standardised(np.array(X)[:, self.rows])])
        self.groups, by_domain = rows_by_group(domain), indicators(domain)
        if len(design) * len(self.groups) <= min(len(domain) / 20, 200):
            by_domain = (by_domain[:, None] * design).reshape(-1, len(domain))
        design = np.vstack([design, by_domain])
        eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
        kept = eigenvalues > 1e-10 * eigenvalues[-1]
        self.basis = (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])).T @ design

    def residuals(self, values: Floats) -> Floats:
        return values[self.rows] - self.basis @ values[self.rows] @ self.basis

    def loss(self, values: Floats, gaussian_weight: float = 1) -> float:
        """Returns a row's negative log-likelihood, between a free and a Gaussian noise density."""
        values = standardised(values)
        residuals, loss = self.residuals(values), -_entropy(values[self.rows])
        floor = 1e-2 * residuals.std() + 1e-9
        for group in self.groups:
            residuals[group] /= (deviation := max(residuals[group].std(), floor))
            loss += np.log(deviation) * len(group) / len(residuals)
        if gaussian_weight < 1:
            loss += (1 - gaussian_weight) * _entropy(residuals)
        return loss if np.isfinite(loss) else np.inf

    def outlier_scores(self, values: Floats) -> Floats:
        """Returns the size of each residual, in robust standard deviations of its domain."""
        sizes = np.abs(self.residuals(standardised(values)))
        overall = max(np.quantile(sizes, 0.9), 1e-3)
        for group in self.groups:
            quantile = np.quantile(sizes[group], 0.9) if len(group) >= _MIN_ROWS else overall
            sizes[group] /= max(quantile, overall / 10) / 1.645
        return sizes


def _smoothed_normal_scores(x: Floats, regression: _NeighbourRegression) -> Floats:
    """Moves normal scores toward what the neighbours predict, keeping them monotone in x.

    Ranks wander from the true scale by chance, which matters where a variable has little noise.
    """
    scores = _normal_scores(x)
    parts = [x, *spline(x, fine=True), scores, *spline(scores, fine=True)]
    basis, residuals = with_intercept(standardised(np.array(parts))).T, regression.residuals(scores)
    smooth = basis @ np.linalg.lstsq(basis[regression.rows], scores[regression.rows] - residuals)[0]
    close = smooth.std() > 0 and np.corrcoef(smooth, scores)[0, 1] > _MIN_RANK_CORRELATION
    if not close or residuals.var() > _MAX_NOISE_SHARE:
        return scores
    smooth[np.argsort(x)] = np.sort(smooth)
    return smooth


def _best_scale(x: Floats, regression: _NeighbourRegression) -> tuple[Scale, Floats]:
    from scipy.optimize import minimize_scalar  # Slow to import, and training does not need it.

    if not has_density(x[regression.rows]):
        return "ranks", _normal_scores(x)
    scales: list[tuple[Scale, Floats]] = [("as given", x)]
    scales.append(("ranks", _smoothed_normal_scores(x, regression)))
    if x.min() > 0:
        scales.append(("logarithm", np.log(x)))
    sign = 1 if np.mean(standardised(x) ** 3) > 0 else -1
    excess = sign * x - np.min(sign * x)  # The long tail is now on the right.
    excess /= np.median(excess) or excess.mean()

    def tuned(f: Callable[[float], Floats], *bounds: float) -> Floats:
        options = {"xatol": 0.01}
        return f(minimize_scalar(lambda t: regression.loss(f(t)), bounds=bounds, options=options).x)

    scales.append(("logarithm", tuned(lambda t: sign * np.log(excess + np.exp(t)), -12, 4)))
    scales.append(("exponential", tuned(lambda t: -sign * np.exp(-np.exp(t) * excess), -5, 1.5)))
    return min(scales, key=lambda s: regression.loss(s[1], _GAUSSIAN_WEIGHT) + _PENALTIES[s[0]])


def ranked(table: TypedTable, nodes: Sequence[int]) -> TypedTable:
    """Replaces some variables by the normal scores of their ranks."""
    for node in nodes:
        scores = _normal_scores(table.columns[node].raw)
        table = table.with_column(node, scale="ranks", values=scores)
    return table


def rescaled(table: TypedTable, neighbours: dict[int, list[int]]) -> TypedTable:
    """Chooses the scale of each variable in `neighbours`, in turn."""
    originals = table.unscaled.columns
    for node, others in neighbours.items():
        if not originals[node].is_constant:
            regression = _NeighbourRegression(table, node, others)
            scale, values = _best_scale(originals[node].raw, regression)
            table = table.with_column(node, scale=scale, values=values)
    return table


def without_outliers(table: TypedTable, neighbours: dict[int, list[int]]) -> TypedTable:
    """Drops the rows in which a variable is far from what its neighbours predict."""
    worst = np.zeros(len(table.domain))
    for node, others in neighbours.items():
        regression = _NeighbourRegression(table, node, others)
        scores = regression.outlier_scores(table.columns[node].values)
        worst[regression.rows] = np.maximum(worst[regression.rows], scores)
    kept = worst <= max(_OUTLIER_DEVIATIONS, np.quantile(worst, 1 - _MAX_OUTLIER_SHARE))
    # A rare category, or a small domain, is not an error in the data.
    discrete = [c.response for c in table.columns if c.kind not in ("continuous", "count")]
    for codes in (*discrete, table.domain):
        kept |= (np.bincount(codes, ~kept) > np.bincount(codes) / 2)[codes]
    return table.take(np.flatnonzero(kept))
