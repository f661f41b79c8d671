"""Which of a table's columns the model leans on, and whether each acts alike at every site."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, ndtri
from scipy.stats import rankdata

from idag_bench.applied.fitting.outer import LEAST_ROWS, Fold, Problem, outputs_of
from idag_jax.invariance.heterogeneity import heterogeneity

Floats = NDArray[np.floating]

ALIKE, STRENGTH, SIGN = "alike at every site", "changes strength", "changes sign"
NO_TREND, UNKNOWN = "no clear trend", "too few sites to tell"

_SHUFFLED_ROWS = 20_000  # For each fold: rows, times columns.
_MOST_ROWS = 50_000
_MOST_COMPARED = 200
_CHANCE = 0.01
_LEAST_VARIATION = 0.33  # The slopes' spread between sites, as a share of their mean.
_RIDGE = 10.0


def _mean_loss(outputs: Floats, y: NDArray[Any]) -> Floats:
    """Takes [..., rows, outputs]."""
    if y.dtype.kind == "f":
        return np.mean((outputs[..., 0] - y.clip(-20, 20)) ** 2, axis=-1)
    return -log_softmax(outputs, axis=-1)[..., np.arange(len(y)), y].mean(-1)


def _importance(problem: Problem, folds: list[Fold], masks: NDArray[np.bool_]) -> Floats:
    """Shares out the rise in left-out loss when each column is swapped for another row's."""
    (x, y, _), rng = problem.rows, np.random.default_rng(problem.seed)
    count, rises = int(np.clip(_SHUFFLED_ROWS // len(masks), 100, 2000)), np.zeros(len(masks))
    for held, algorithm, state in folds:
        own, donors = rng.choice(np.flatnonzero(held), count), x[rng.choice(len(x), count)]
        swapped = [x[own], *(np.where(mask, donors, x[own]) for mask in masks)]
        outputs = outputs_of(algorithm, state, np.concatenate(swapped))
        losses = _mean_loss(outputs.reshape(len(swapped), count, -1), y[own])
        rises += losses[1:] - losses[0]
    return rises.clip(0) / (rises.clip(0).sum() or 1)


def _slope(own: Floats, others: Floats, y: Floats, is_class: bool) -> tuple[float, float]:
    """Regresses y on a column, beside the other columns' score. Gives its slope and variance."""
    design = np.column_stack([own, others, np.ones(len(y))])
    weights, ridge = np.zeros(3), np.diag([0.3, 0.3, 1e-3] if is_class else [1e-6] * 3)
    for _ in range(8 if is_class else 1):  # Newton's method. The ridge keeps a separation finite.
        mean = expit(design @ weights) if is_class else design @ weights
        inverse = np.linalg.inv(design.T * (mean * (1 - mean) if is_class else 1) @ design + ridge)
        weights += inverse @ (design.T @ (y - mean) - ridge @ weights)
    if is_class:
        return weights[0], inverse[0, 0]
    influence = design @ inverse[0] * (y - design @ weights)
    return weights[0], influence @ influence + 1e-12


def verdict(slopes: Floats, variances: Floats) -> str:
    """Says how a column's slopes at several sites compare."""
    if len(slopes) < 2:
        return UNKNOWN
    z, limit = slopes / np.sqrt(variances), -ndtri(_CHANCE / len(slopes))
    if z.max() > limit and z.min() < -limit:
        return SIGN
    found = heterogeneity(slopes, 1 / variances)
    if found.exceeds(_LEAST_VARIATION * found.mean, _CHANCE):
        return STRENGTH
    is_clear = abs(found.mean) * np.sqrt(np.sum(1 / variances)) > -ndtri(_CHANCE / 2)
    return ALIKE if is_clear else NO_TREND


def _site_slopes(
    problem: Problem, masks: NDArray[np.bool_], aside: NDArray[np.bool_]
) -> list[dict[str, Any]]:
    """A column is its rank; one of several features is their sum in a regression on all sites.

    The features `aside` are not among any column's others, as an echo of the label hides the rest.
    """
    kept = np.random.default_rng(problem.seed).permutation(len(problem.fold))[:_MOST_ROWS]
    (x, y, domain), classes = (each[kept] for each in problem.rows), problem.fitted.classes
    x = rankdata(x, axis=0).astype(np.float32)
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-6)
    targets = np.eye(len(classes), dtype="f")[y] if classes else y.clip(-20, 20)[:, None]
    first = int(len(classes) == 2)
    targets = targets[:, first:]
    ends = np.cumsum(np.bincount(domain, minlength=len(problem.sites)))
    sites = np.split(np.argsort(domain, kind="stable"), ends[:-1])
    within = x.copy()
    for rows in filter(len, sites):
        within[rows] -= x[rows].mean(0)
    products = within.T @ within * (aside == aside[:, None])
    pooled = np.linalg.solve(products + _RIDGE * np.eye(len(aside)), within.T @ targets)
    found, scores = [], x[:, ~aside] @ pooled[~aside].astype("f")
    for mask in masks:
        parts = x[:, mask] @ pooled[mask]
        which = int(parts.std(0).argmax())
        own = x[:, mask][:, 0] if mask.sum() == 1 else parts[:, which]
        others = scores[:, which] - parts[:, which] * (not aside[mask].any())
        own, others, label = own / (own.std() or 1), others / (others.std() or 1), targets[:, which]
        slopes = {
            name: _slope(own[rows], others[rows], label[rows], bool(classes))
            for name, rows in zip(problem.sites, sites, strict=True)
            if len(rows) >= LEAST_ROWS and own[rows].std() > 0.05 and np.ptp(label[rows])
        }
        behaviour = verdict(*np.reshape([*slopes.values()], (-1, 2)).T)
        found.append(
            {
                # A shortcut's own test is the sharper one where it separates the classes.
                "behaviour": STRENGTH if aside[mask].any() and behaviour != SIGN else behaviour,
                "class": classes[first + which] if classes else None,
                "is_signed": bool(mask.sum() == 1),
                "slopes": {name: [float(b), float(np.sqrt(v))] for name, (b, v) in slopes.items()},
            }
        )
    return found


def describe_columns(
    problem: Problem, folds: list[Fold], shortcuts: list[str]
) -> list[dict[str, Any]]:
    """Describes each column, the most important first. Of very many, it takes the likeliest."""
    (x, y, _), origins = problem.rows, np.array(problem.origins)
    label = y[:, None] == np.unique(y) if problem.fitted.classes else y[:, None]
    leaning = np.abs((label - label.mean(0)).T.astype("f") @ np.sign(x)).max(0)
    names = list(dict.fromkeys(origins[np.argsort(-leaning, kind="stable")]))[:_MOST_COMPARED]
    masks = origins == np.array(names)[:, None]
    parts = zip(
        names,
        _importance(problem, folds, masks),
        _site_slopes(problem, masks, np.isin(origins, shortcuts)),
        strict=True,
    )
    found = [
        {"column": str(name), "importance": float(share), **rest} for name, share, rest in parts
    ]
    return sorted(found, key=lambda each: -each["importance"])
