"""The convex objective of a linear classifier on fixed features, and its optimum. NumPy.

    loss + ridge/2 · ‖W − W₀‖² + drift/2 · tr(WᵀΣW) + consistency · meanᵢ max_T ‖Wᵀ(xᵢ − T(xᵢ))‖

Σ is the covariance, between domains, of the class prototypes. The last term is RICE's Eq. 7.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.heterogeneity import averaging
from idag_jax.solvers.watching import tick

Floats = NDArray[np.floating]

_MOST_ITERATIONS = 300


@dataclass(frozen=True)
class Rows:
    """Labelled examples of several domains, with their views."""

    x: Floats
    """[rows, features]"""
    y: NDArray[Any]
    """Integers for classes, and floats for regression."""
    domain: NDArray[np.integer]
    views: tuple[tuple[NDArray[np.integer], Floats], ...] = ()
    """For each kind of view: which rows have it, and their [those rows, features]."""
    evidence: Floats | None = None
    """[rows, classes]: what the label's children say, which is added to the logits in fitting."""

    def where(self, kept: NDArray[np.bool_]) -> "Rows":
        places = np.cumsum(kept) - 1
        views = tuple((places[own[kept[own]]], x[kept[own]]) for own, x in self.views)
        evidence = None if self.evidence is None else self.evidence[kept]
        return Rows(self.x[kept], self.y[kept], self.domain[kept], views, evidence)

    def mapped(self, function: Any) -> "Rows":
        views = tuple((own, function(x)) for own, x in self.views)
        return Rows(function(self.x), self.y, self.domain, views, self.evidence)


class Penalties(NamedTuple):
    """The weights of the objective's terms."""

    ridge: float
    drift: float = 0.0
    consistency: float = 0.0
    on_views: float = 0.0
    """The share of an example's loss that is taken on its views."""


def _cells(rows: Rows) -> tuple[Any, Any, Any]:
    """Groups the rows by domain and class. A regression target's halves stand in for classes."""
    classes = rows.y > np.median(rows.y) if rows.y.dtype.kind == "f" else rows.y
    return np.unique([rows.domain, classes], axis=1, return_inverse=True, return_counts=True)


def balanced(rows: Rows) -> Floats:
    """Weights that sum to 1, and give every domain, and every class in it, an equal share."""
    _, cell, sizes = _cells(rows)
    weights = np.ones(len(cell)) if rows.y.dtype.kind == "f" else 1 / sizes[cell]
    weights /= np.bincount(rows.domain, weights)[rows.domain]
    return weights / weights.sum()


def drift_factor(rows: Rows) -> Floats:
    """Gives F, [cells, features], with FᵀF = Σ less the part that sampling noise explains."""
    (_, classes), cell, sizes = _cells(rows)
    members = averaging(cell)
    means = members @ rows.x
    moves = means - (averaging(classes) @ means)[classes]
    spread = members @ np.einsum("nf,nf->n", rows.x, rows.x) - np.sum(means**2, axis=1)
    noise = spread / np.maximum(sizes - 1, 1) * (1 - 1 / np.bincount(classes)[classes])
    real = np.clip(1 - noise / np.maximum(np.sum(moves**2, axis=1), 1e-30), 0, 1)
    return moves * np.sqrt(real / len(sizes))[:, None]


def loss(logits: Floats, y: Any, weights: Floats) -> tuple[float, Floats]:
    """Gives the weighted cross-entropy, or for float labels the squared error, and its gradient."""
    if y.dtype.kind == "f":
        errors = logits[:, 0] - y
        return float(weights @ errors**2), (2 * weights * errors)[:, None]
    shifted = logits - logits.max(1, keepdims=True)
    chances, each = np.exp(shifted, dtype=np.float64), np.arange(len(y))
    totals = chances.sum(1)
    chances /= totals[:, None]
    chances[each, y] -= 1
    return float(weights @ (np.log(totals) - shifted[each, y])), chances * weights[:, None]


def objective(
    head: Floats, rows: Rows, weights: Floats, penalties: Penalties, anchor: Floats, drift: Floats
) -> tuple[float, Floats]:
    """Gives the value and the gradient at a [features + 1, classes] head, whose bias is last."""
    kernel, bias, dtype = head[:-1], head[-1], rows.x.dtype
    offsets = bias + (np.zeros((len(rows.y), 1)) if rows.evidence is None else rows.evidence)
    logits = rows.x @ kernel.astype(dtype) + offsets
    views = rows.views if penalties.consistency or penalties.on_views else ()
    seen = [x @ kernel.astype(dtype) + offsets[own] for own, x in views]
    counts = np.zeros(len(logits))
    for own, _ in views:
        counts[own] += 1
    value, slopes = loss(logits, rows.y, weights * (1 - penalties.on_views * (counts > 0)))

    gaps = np.zeros((len(views), *logits.shape))
    for gap, (own, _), outputs in zip(gaps, views, seen, strict=True):
        gap[own] = outputs - logits[own]
    distances = np.sqrt(np.sum(gaps**2, axis=-1) + 1e-12)
    pulls = penalties.consistency * weights * (counts > 0) / max(weights @ (counts > 0), 1e-30)
    gradient = np.zeros_like(head)
    for index, ((own, x), outputs) in enumerate(zip(views, seen, strict=True)):
        shares = penalties.on_views * weights[own] / counts[own]
        on_view, own_slopes = loss(outputs, rows.y[own], shares)
        pull = (pulls * (distances.argmax(0) == index))[own]
        apart = (pull / distances[index, own])[:, None] * gaps[index, own]
        slopes[own] -= apart
        value += on_view + pull @ distances[index, own]
        gradient += _pulled_back(x, own_slopes + apart)
    gradient += _pulled_back(rows.x, slopes)

    moved, away = drift @ kernel, kernel - anchor
    gradient[:-1] += penalties.ridge * away + penalties.drift * drift.T @ moved
    return value + (
        penalties.ridge * np.sum(away**2) + penalties.drift * np.sum(moved**2)
    ) / 2, gradient


def _pulled_back(x: Floats, slopes: Floats) -> Floats:
    return np.vstack([(slopes.T.astype(x.dtype) @ x).T, slopes.sum(0)])


def solve(
    rows: Rows,
    weights: Floats,
    penalties: Penalties,
    anchor: Floats,
    start: Floats | None = None,
    tolerance: float = 1e-7,
) -> Floats:
    """Minimises `objective` by L-BFGS. It is quickest on centred, uncorrelated features."""
    from scipy.optimize import minimize  # Slow to import, and most training does not need it.

    drift = drift_factor(rows) if penalties.drift else np.zeros((0, len(anchor)))
    variances = np.einsum("nf,nf->f", rows.x, rows.x) / len(rows.x)
    curvature = variances * (0.03 + penalties.consistency) + penalties.ridge
    scale = 1 / np.sqrt(np.append(curvature + penalties.drift * np.sum(drift**2, 0), 0.03))[:, None]
    start = np.vstack([anchor, np.zeros(anchor.shape[1])]) if start is None else start

    def scaled(flat: Floats) -> tuple[float, Floats]:
        tick()
        head = flat.reshape(start.shape) * scale
        value, gradient = objective(head, rows, weights, penalties, anchor, drift)
        return value, (gradient * scale).ravel()

    options = {"maxiter": _MOST_ITERATIONS, "ftol": tolerance, "gtol": 1e-9}
    found = minimize(scaled, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(start.shape) * scale
