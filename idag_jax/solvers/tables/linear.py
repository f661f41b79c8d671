"""The linear and additive candidates, solved to their optimum on a table's ramps. NumPy.

    loss + ridge/2 · ‖W‖² + drift/2 · tr(WᵀΣW) + anchor · Σₑ shareₑ · ‖domain e's mean residual‖²

Σ is the covariance of the class means between domains. The last term is anchor regression's
(Rothenhäusler and others), with γ = 1 + anchor. At γ = 0 each domain has an intercept of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.covariances import within_domains
from idag_jax.invariance.heterogeneity import averaging
from idag_jax.invariance.moments import grouped_moments
from idag_jax.invariance.parents import steady_columns, stepwise_parents
from idag_jax.solvers.folds import in_largest_domains
from idag_jax.solvers.linear.solver import Floats, Rows, drift_factor, loss
from idag_jax.solvers.tables.ramps import Ramps
from idag_jax.solvers.watching import tick

_MOST_ROWS = 30_000  # More would hardly move so few weights.
_MOST_FOR_A_GRAPH = 200
_MOST_TO_DECORRELATE = 1024


class Linear(NamedTuple):
    """One candidate."""

    form: str
    """"values", "ranks", "curves", or "parents": the ranks of the label's steady parents."""
    ridge: float
    """In rows: the penalty's weight is this over their number."""
    drift: float = 0.0
    anchor: float = 0.0


CANDIDATES = {
    "linear, strong ridge": Linear("values", 300),
    "linear": Linear("values", 10),
    "linear, weak ridge": Linear("values", 0.3),
    "linear on ranks, strong ridge": Linear("ranks", 300),
    "linear on ranks": Linear("ranks", 10),
    "linear, an intercept for each domain": Linear("values", 30, anchor=-1),
    "linear, anchor penalty": Linear("values", 30, anchor=4),
    "linear, drift penalty": Linear("values", 30, drift=3),
    "linear on the label's parents (iDAG)": Linear("parents", 10),
    "a curve for each column": Linear("curves", 30),
}


def objective(
    head: Floats, rows: Rows, each: Linear, drift: Floats, members: Floats
) -> tuple[float, Floats]:
    """Gives the value and gradient. The head's rows are the kernel, the bias, then the domains'.

    `members` is [domains, rows], and takes the mean over each domain.
    """
    width, count = rows.x.shape[1], len(rows.y)
    kernel, offsets = head[:width], head[width + 1 :]
    outputs = rows.x @ kernel.astype(rows.x.dtype) + head[width]
    outputs += offsets[rows.domain] if len(offsets) else 0
    value, slopes = loss(outputs, rows.y, np.full(count, 1 / count))
    if each.anchor > 0:
        is_number = rows.y.dtype.kind == "f"
        residuals = slopes * count / (2 if is_number else 1)
        means = members @ residuals
        value += each.anchor * np.mean(np.sum(means**2, axis=1)[rows.domain])
        pull = 2 * each.anchor / count * means[rows.domain]
        if not is_number:
            chances = residuals + (rows.y[:, None] == np.arange(head.shape[1]))
            pull = chances * (pull - np.sum(chances * pull, axis=1, keepdims=True))
        slopes = slopes + pull
    moved, ridge = drift @ kernel, each.ridge / count
    value += (ridge * np.sum(kernel**2) + each.drift * np.sum(moved**2)) / 2
    value += np.sum(head[width:] ** 2) / count / 200  # A class may be absent, or all there is.
    on_kernel = (slopes.T.astype(rows.x.dtype) @ rows.x).T + ridge * kernel
    on_offsets = (members @ slopes * np.bincount(rows.domain)[:, None])[: len(offsets)]
    gradient = np.vstack([on_kernel + each.drift * drift.T @ moved, slopes.sum(0), on_offsets])
    gradient[width:] += head[width:] / count / 100
    return value, gradient


def solve(rows: Rows, each: Linear, outputs: int) -> Floats:
    """Gives the [features + 1, outputs] head. It is quickest on centred, uncorrelated features."""
    from scipy.optimize import minimize  # Slow to import.

    (count, width), sizes = rows.x.shape, np.bincount(rows.domain)
    members = averaging(rows.domain)
    drift = drift_factor(rows) if each.drift else np.zeros((0, width))
    variances = np.append(np.einsum("nf,nf->f", rows.x, rows.x) / count, 1)
    variances = np.append(variances, sizes / count if each.anchor < 0 else [])
    curvature = variances * (2 if rows.y.dtype.kind == "f" else 0.1)
    curvature[:width] += each.ridge / count + each.drift * np.sum(drift**2, 0)
    scale = 1 / np.sqrt(curvature)[:, None]

    def scaled(flat: Floats) -> tuple[float, Floats]:
        tick()
        value, gradient = objective(flat.reshape(-1, outputs) * scale, rows, each, drift, members)
        return value, (gradient * scale).ravel()

    options = {"maxiter": 100, "ftol": 1e-6}
    start = np.zeros(len(scale) * outputs)
    found = minimize(scaled, start, jac=True, method="L-BFGS-B", options=options).x
    head = found.reshape(-1, outputs) * scale
    head[width] += head[width + 1 :].mean(0) if each.anchor < 0 else 0
    return head[: width + 1]


def _ranks(ramps: Ramps, basis: Floats, width: int) -> Floats:
    """Gives the [ramps, features] matrix that adds up each feature's narrow ramps, standardised."""
    is_narrow = np.arange(len(ramps.feature)) >= width
    has_narrow = np.isin(ramps.feature, ramps.feature[width:])
    matrix = (ramps.feature[:, None] == np.arange(width)) & (is_narrow == has_narrow)[:, None]
    matrix = matrix.astype(basis.dtype)
    return matrix / np.where(has_narrow[:width], (basis @ matrix).std(0) + 1e-6, 1)


def _parents(rows: Rows, outputs: int) -> NDArray[np.intp]:
    """Of very many features, it tries those that follow the label most, and asks more of them."""
    if not (large := in_largest_domains(rows.domain)).all():
        domain = np.unique(rows.domain[large], return_inverse=True)[1]
        rows = Rows(rows.x[large], rows.y[large], domain)
    label = rows.y[:, None] if rows.y.dtype.kind == "f" else np.eye(outputs)[rows.y]
    leaning = np.abs(label.T.astype(rows.x.dtype) @ rows.x).max(0)  # The features are centred.
    tried = np.sort(np.argsort(-leaning)[:_MOST_FOR_A_GRAPH])
    margin = 2 if len(tried) == len(leaning) else np.sqrt(2 * np.log(len(leaning)))
    by_domain = grouped_moments(rows.x[:, tried], label, rows.domain, rows.domain.max() + 1)
    covariances = within_domains(by_domain.total(0), by_domain.counts, by_domain.means)
    return tried[stepwise_parents(covariances, steady_columns(by_domain, covariances), margin)]


def fit_linear(rows: Rows, ramps: Ramps, outputs: int) -> Iterator[Floats]:
    """Yields each candidate's head on the ramps: [ramps + 1, outputs], with the bias last."""
    kept = np.random.default_rng(0).permutation(len(rows.y))[:_MOST_ROWS]
    width, basis = rows.x.shape[1], ramps(rows.x[kept])
    y, domain = rows.y[kept], np.unique(rows.domain[kept], return_inverse=True)[1]
    everything, ranks = np.eye(basis.shape[1], dtype=basis.dtype), _ranks(ramps, basis, width)
    forms = {
        "values": everything[:, :width],
        "ranks": ranks,
        "curves": everything,
        "parents": ranks[:, _parents(Rows(basis @ ranks, y, domain), outputs)],
    }
    inputs = {}
    for name, matrix in forms.items():
        x = basis if matrix is everything else basis @ matrix
        if matrix.shape[1] <= _MOST_TO_DECORRELATE:  # Turning the axes leaves the ridge alone.
            axes = np.linalg.eigh(x.T @ x)[1]
            forms[name], x = matrix @ axes, x @ axes
        inputs[name] = Rows(x, y, domain)
    for each in CANDIDATES.values():
        head = solve(inputs[each.form], each, outputs)
        yield np.vstack([forms[each.form] @ head[:-1], head[-1]]).astype(np.float32)
