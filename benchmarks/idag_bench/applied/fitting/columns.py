"""How much the model relies on each of a table's columns, and whether each acts alike by site."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtri
from scipy.stats import rankdata

from idag_bench.applied.fitting.cross_validation import (
    MIN_SITE_ROWS,
    CrossValidation,
    FoldModel,
    rows_by_site,
)
from idag_jax.invariance.heterogeneity import heterogeneity
from idag_jax.solvers.lbfgs import Status
from idag_jax.solvers.objective import loss
from idag_jax.solvers.training_set import Floats, is_regression

ALIKE, STRENGTH, SIGN = "alike at every site", "changes strength", "changes sign"
NO_TREND, UNKNOWN = "no clear trend", "too few sites to tell"

_SHUFFLED_VALUES = 20_000  # For each fold: rows, times columns.
_MAX_ROWS = 50_000
_MAX_COLUMNS = 200
_SIGNIFICANCE = 0.01
_MIN_VARIATION = 0.33  # The slopes' spread between sites, as a share of their mean.
_RIDGE = 10.0
_NEWTON_STEPS = 8


def _importance(
    problem: CrossValidation, folds: list[FoldModel], masks: NDArray[np.bool_]
) -> Floats:
    """Returns each column's share of the rise in left-out loss when it is shuffled."""
    (x, y, _), rng = problem.rows, np.random.default_rng(problem.seed)
    count, rises = int(np.clip(_SHUFFLED_VALUES // len(masks), 100, 2000)), np.zeros(len(masks))
    for fold in folds:
        rows, donors = rng.choice(np.flatnonzero(fold.held), count), x[rng.choice(len(x), count)]
        shuffled = [x[rows], *(np.where(mask, donors, x[rows]) for mask in masks)]
        outputs = fold.outputs(np.concatenate(shuffled)).reshape(len(shuffled), count, -1)
        labels = y[rows].clip(-20, 20) if is_regression(y) else y[rows]
        losses = np.array([loss(part, labels, np.full(count, 1 / count))[0] for part in outputs])
        rises += losses[1:] - losses[0]
    return rises.clip(0) / (rises.clip(0).sum() or 1)


def _slope(
    column: Floats, others: Floats, y: Floats, is_class: bool
) -> tuple[float, float, Status]:
    """Regresses y on a column and on the other columns' score.

    It returns the column's slope, the slope's variance, and why Newton's method stopped.
    """
    design = np.column_stack([column, others, np.ones(len(y))])
    if not is_class:
        inverse = np.linalg.inv(design.T @ design + 1e-6 * np.eye(3))
        weights = inverse @ (design.T @ y)
        influence = design @ inverse[0] * (y - design @ weights)
        return weights[0], influence @ influence + 1e-12, Status.CONVERGED
    weights, ridge = np.zeros(3), np.diag([0.3, 0.3, 1e-3])  # It keeps a separation finite.
    for _ in range(_NEWTON_STEPS):
        mean = expit(design @ weights)
        inverse = np.linalg.inv(design.T * (mean * (1 - mean)) @ design + ridge)
        weights += (step := inverse @ (design.T @ (y - mean) - ridge @ weights))
    settled = step[0] ** 2 < 0.01 * inverse[0, 0]  # To a tenth of the standard error.
    return weights[0], inverse[0, 0], Status.CONVERGED if settled else Status.ITERATION_LIMIT


def compare_slopes(slopes: Floats, variances: Floats) -> str:
    """Says whether a column's slopes at several sites are alike, or change strength or sign."""
    if len(slopes) < 2:
        return UNKNOWN
    z, limit = slopes / np.sqrt(variances), -ndtri(_SIGNIFICANCE / len(slopes))
    if z.max() > limit and z.min() < -limit:
        return SIGN
    test = heterogeneity(slopes, 1 / variances)
    if test.exceeds(_MIN_VARIATION * test.mean, _SIGNIFICANCE):
        return STRENGTH
    is_clear = abs(test.mean) * np.sqrt(np.sum(1 / variances)) > -ndtri(_SIGNIFICANCE / 2)
    return ALIKE if is_clear else NO_TREND


def _site_slopes(
    problem: CrossValidation, masks: NDArray[np.bool_], is_shortcut: NDArray[np.bool_]
) -> list[dict[str, Any]]:
    """Estimates each column's slope at each site, given the other columns, and compares them.

    A column enters as its rank. One of several features enters as their weighted sum in a
    regression on all sites. A shortcut is never among the other columns, since it would hide them.
    """
    sample = np.random.default_rng(problem.seed).permutation(len(problem.fold))[:_MAX_ROWS]
    (x, y, domain), classes = (array[sample] for array in problem.rows), problem.fitted.classes
    x = rankdata(x, axis=0).astype(np.float32)
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-6)
    first = int(len(classes) == 2)
    targets = np.eye(len(classes), dtype="f")[y, first:] if classes else y.clip(-20, 20)[:, None]
    sites, within = rows_by_site(domain, len(problem.sites)), x.copy()
    for rows in filter(len, sites):
        within[rows] -= x[rows].mean(0)
    products = within.T @ within * (is_shortcut == is_shortcut[:, None])
    pooled = np.linalg.solve(products + _RIDGE * np.eye(len(products)), within.T @ targets)
    entries, scores = [], x[:, ~is_shortcut] @ pooled[~is_shortcut].astype("f")
    for mask in masks:
        parts, shortcut = x[:, mask] @ pooled[mask], is_shortcut[mask].any()
        target = int(parts.std(0).argmax())
        column = x[:, mask][:, 0] if mask.sum() == 1 else parts[:, target]
        others, label = scores[:, target] - parts[:, target] * (not shortcut), targets[:, target]
        column, others = column / (column.std() or 1), others / (others.std() or 1)
        fits = {
            site: _slope(column[rows], others[rows], label[rows], bool(classes))
            for site, rows in zip(problem.sites, sites, strict=True)
            if len(rows) >= MIN_SITE_ROWS and column[rows].std() > 0.05 and np.ptp(label[rows])
        }
        behaviour = compare_slopes(*np.reshape([*fits.values()], (-1, 3)).T[:2])
        entries.append(
            {
                # A shortcut's own test is the sharper one where it separates the classes.
                "behaviour": STRENGTH if shortcut and behaviour != SIGN else behaviour,
                "class": classes[first + target] if classes else None,
                "is_signed": bool(mask.sum() == 1),
                "slopes": {site: [float(b), float(v**0.5)] for site, (b, v, _) in fits.items()},
                "unconverged": [site for site, fit in fits.items() if fit[2] != Status.CONVERGED],
            }
        )
    return entries


def describe_columns(
    problem: CrossValidation, folds: list[FoldModel], shortcuts: list[str]
) -> list[dict[str, Any]]:
    """Describes each column, the most important first.

    Of very many columns, it takes those that covary most with the label.
    """
    (x, y, _), origins = problem.rows, np.array(problem.origins)
    label = y[:, None] == np.unique(y) if problem.fitted.classes else y[:, None]
    covariance = np.abs((label - label.mean(0)).T.astype("f") @ np.sign(x)).max(0)
    names = list(dict.fromkeys(origins[np.argsort(-covariance, kind="stable")]))[:_MAX_COLUMNS]
    masks = origins == np.array(names)[:, None]
    shares = _importance(problem, folds, masks)
    slopes = _site_slopes(problem, masks, np.isin(origins, shortcuts))
    columns = [
        {"column": str(name), "importance": float(share), **entry}
        for name, share, entry in zip(names, shares, slopes, strict=True)
    ]
    return sorted(columns, key=lambda column: -column["importance"])
