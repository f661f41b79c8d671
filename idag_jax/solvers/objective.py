"""The objective of every linear model here, on features or on a table, and its minimum.

    loss + ridge/2 · ‖W − W₀‖² + drift/2 · tr(WᵀΣW) + consistency · meanᵢ max_T ‖Wᵀ(xᵢ − T(xᵢ))‖
         + anchor · Σₑ shareₑ · ‖domain e's mean residual‖²

Σ is the covariance of the class means between domains. The consistency term is RICE's Eq. 7. The
last is anchor regression's (Rothenhäusler and others), with γ = 1 + anchor.

A head is a [features + 1, outputs] array: the kernel W, and then the bias.
"""

from typing import Any, NamedTuple

import numpy as np

from idag_jax.invariance.heterogeneity import group_mean_matrix
from idag_jax.solvers.lbfgs import Status, lbfgs
from idag_jax.solvers.training_set import Floats, Labels, TrainingSet, is_regression


class Penalties(NamedTuple):
    """Holds the weights of the objective's terms."""

    ridge: float
    drift: float = 0.0
    consistency: float = 0.0
    on_views: float = 0.0
    """The share of an example's loss that is taken on its views."""
    anchor: float = 0.0
    """At −1, where γ = 0, each domain has an intercept of its own."""
    intercept_ridge: float = 0.0


def _cells(data: TrainingSet) -> tuple[Any, Any, Any]:
    """Groups the rows by domain and class. Returns the cells' classes, each row's cell, and sizes.

    A regression target's halves stand in for classes.
    """
    classes = data.y > np.median(data.y) if is_regression(data.y) else data.y
    count = classes.max() + 1
    keys = data.domain * count + classes
    codes, cell, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return codes % count, cell, sizes


def balanced_weights(data: TrainingSet) -> Floats:
    """Returns weights that sum to 1, with an equal share for each domain and each class in it."""
    _, cell, sizes = _cells(data)
    weights = np.ones(len(cell)) if is_regression(data.y) else 1 / sizes[cell]
    weights /= np.bincount(data.domain, weights)[data.domain]
    return weights / weights.sum()


def _drift_factor(data: TrainingSet) -> Floats:
    """Returns F, [cells, features], with FᵀF = Σ less the part that sampling noise explains."""
    classes, cell, sizes = _cells(data)
    cell_mean = group_mean_matrix(cell)
    means = cell_mean @ data.x
    shifts = means - (group_mean_matrix(classes) @ means)[classes]
    variance = cell_mean @ np.einsum("nf,nf->n", data.x, data.x) - np.sum(means**2, axis=1)
    noise = variance / np.maximum(sizes - 1, 1) * (1 - 1 / np.bincount(classes)[classes])
    signal = np.clip(1 - noise / np.maximum(np.sum(shifts**2, axis=1), 1e-30), 0, 1)
    return shifts * np.sqrt(signal / len(sizes))[:, None]


def loss(outputs: Floats, y: Labels, weights: Floats) -> tuple[float, Floats]:
    """Returns the weighted cross-entropy or squared error, and its gradient in the outputs."""
    if is_regression(y):
        errors = outputs[:, 0] - y
        return float(weights @ errors**2), (2 * weights * errors)[:, None]
    shifted = outputs - outputs.max(1, keepdims=True)
    residuals, rows = np.exp(shifted, dtype=np.float64), np.arange(len(y))
    totals = residuals.sum(1)
    residuals /= totals[:, None]
    residuals[rows, y] -= 1
    return float(weights @ (np.log(totals) - shifted[rows, y])), residuals * weights[:, None]


def _head_gradient(x: Floats, slopes: Floats) -> Floats:
    """Maps a gradient in the outputs to one in the head."""
    return np.vstack([(slopes.T.astype(x.dtype) @ x).T, slopes.sum(0)])


class Objective:
    """The objective on one training set. Call it on a head for its value and gradient.

    With an intercept for each domain, these follow the bias as further rows of the head.
    """

    def __init__(
        self, data: TrainingSet, weights: Floats, penalties: Penalties, prior: Floats | float = 0.0
    ) -> None:
        """Takes the rows' weights, which sum to 1, and the kernel W₀ as `prior`."""
        self.data, self.weights, self.penalties, self.prior = data, weights, penalties, prior
        self.width = data.x.shape[1]
        self.drift = _drift_factor(data) if penalties.drift else np.zeros((0, self.width))
        self.domain_mean: Any = group_mean_matrix(data.domain) if penalties.anchor else None

    def __call__(self, head: Floats) -> tuple[float, Floats]:
        data, penalties, width = self.data, self.penalties, self.width
        kernel, gradient = head[:width], np.zeros_like(head)
        offsets = head[width] + (0 if data.offsets is None else data.offsets)
        if penalties.anchor < 0:
            offsets = offsets + head[width + 1 :][data.domain]
        outputs = data.x @ kernel.astype(data.x.dtype) + offsets
        if data.views and (penalties.consistency or penalties.on_views):
            value, slopes, gradient[: width + 1] = self._loss_with_views(kernel, offsets, outputs)
        else:
            value, slopes = loss(outputs, data.y, self.weights)
        if penalties.anchor > 0:
            penalty, penalty_slopes = self._anchor_penalty(slopes)
            value, slopes = value + penalty, slopes + penalty_slopes
        gradient[: width + 1] += _head_gradient(data.x, slopes)
        if penalties.anchor < 0:
            gradient[width + 1 :] = self.domain_mean @ slopes * np.bincount(data.domain)[:, None]

        quadratic = penalties.ridge * (kernel - self.prior)
        drifted = penalties.drift * self.drift.T @ (self.drift @ kernel)
        shrunk = penalties.intercept_ridge * head[width:]
        value += np.vdot(quadratic, kernel - self.prior) / 2
        value += (np.vdot(drifted, kernel) + np.vdot(shrunk, head[width:])) / 2
        return value, gradient + np.vstack([quadratic + drifted, shrunk])

    def _loss_with_views(
        self, kernel: Floats, offsets: Floats, outputs: Floats
    ) -> tuple[float, Floats, Floats]:
        """Returns the loss and RICE's term, the gradient in `outputs`, and that through views."""
        (_, y, _, views, _), weights, penalties = self.data, self.weights, self.penalties
        offsets = np.broadcast_to(offsets, outputs.shape)
        view_outputs = [x @ kernel.astype(self.data.x.dtype) + offsets[rows] for rows, x in views]
        counts = np.bincount(np.concatenate([rows for rows, _ in views]), minlength=len(y))
        value, slopes = loss(outputs, y, weights * (1 - penalties.on_views * (counts > 0)))

        gaps = np.zeros((len(views), *outputs.shape))
        for gap, (rows, _), viewed in zip(gaps, views, view_outputs, strict=True):
            gap[rows] = viewed - outputs[rows]
        distances = np.sqrt(np.sum(gaps**2, axis=-1) + 1e-12)
        strengths = penalties.consistency * weights / np.maximum(weights @ (counts > 0), 1e-30)
        gradient: Any = 0
        for view, ((rows, x), viewed) in enumerate(zip(views, view_outputs, strict=True)):
            shares = penalties.on_views * weights[rows] / counts[rows]
            view_loss, view_slopes = loss(viewed, y[rows], shares)
            strength = (strengths * (distances.argmax(0) == view))[rows]
            gap_slopes = (strength / distances[view, rows])[:, None] * gaps[view, rows]
            slopes[rows] -= gap_slopes
            value += view_loss + strength @ distances[view, rows]
            gradient += _head_gradient(x, view_slopes + gap_slopes)
        return value, slopes, gradient

    def _anchor_penalty(self, slopes: Floats) -> tuple[float, Floats]:
        """Returns the anchor term and its gradient in the outputs. Rows must count equally."""
        y, strength = self.data.y, self.penalties.anchor
        residuals = slopes * len(y) / (2 if is_regression(y) else 1)
        means = (self.domain_mean @ residuals)[self.data.domain]
        gradient = 2 * strength / len(y) * means
        if not is_regression(y):  # Through the softmax.
            softmax = residuals + (y[:, None] == np.arange(slopes.shape[1]))
            gradient = softmax * (gradient - np.sum(softmax * gradient, axis=1, keepdims=True))
        return strength * np.sum(means**2) / len(y), gradient

    def minimize(self, start: Floats, curvature: float, **options: float) -> tuple[Floats, Status]:
        """Returns the best head and why L-BFGS stopped. It is quickest on uncorrelated features.

        Args:
            start: The first head.
            curvature: The loss's typical second derivative in an output, for the preconditioner.
            **options: For `lbfgs`.
        """
        x, penalties = self.data.x, self.penalties
        shares = np.bincount(self.data.domain) / len(x) if penalties.anchor < 0 else np.zeros(0)
        variances = (np.einsum("nf,nf->f", x, x) / len(x)).astype(float)
        of_kernel = variances * (curvature + penalties.consistency) + penalties.ridge
        of_kernel = of_kernel + penalties.drift * np.sum(self.drift**2, 0)
        scale = 1 / np.sqrt(np.append(of_kernel, curvature * np.append(1, shares)))[:, None]
        head, status = lbfgs(self, np.pad(start, [(0, len(shares)), (0, 0)]), scale, **options)
        if len(shares):  # A new domain gets the mean of the domains' intercepts.
            head[self.width] += head[self.width + 1 :].mean(0)
        return head[: self.width + 1], status


def fit_head(
    data: TrainingSet,
    penalties: Penalties,
    start: Floats,
    prior: Floats | float = 0.0,
    tolerance: float = 1e-7,
) -> tuple[Floats, Status]:
    """Fits a head to balanced domains and classes, on features of total variance near 1."""
    objective = Objective(data, balanced_weights(data), penalties, prior)
    return objective.minimize(start, 0.03, maxiter=300, ftol=tolerance, gtol=1e-9)
