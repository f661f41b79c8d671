"""The linear and additive candidates, solved to their optimum on a table's ramps."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.covariances import within_domains
from idag_jax.invariance.moments import grouped_moments
from idag_jax.invariance.parents import invariant_columns, stepwise_parents
from idag_jax.solvers.folds import in_largest_domains
from idag_jax.solvers.lbfgs import Status
from idag_jax.solvers.objective import Objective, Penalties
from idag_jax.solvers.tables.ramps import Ramps
from idag_jax.solvers.training_set import Floats, TrainingSet, is_regression

_MAX_ROWS = 30_000  # More would hardly move so few weights.
_MAX_PARENTS_TESTED = 200
_MAX_DECORRELATED = 1024

CANDIDATES = {
    "linear, strong ridge": ("values", Penalties(300)),
    "linear": ("values", Penalties(10)),
    "linear, weak ridge": ("values", Penalties(0.3)),
    "linear on ranks, strong ridge": ("ranks", Penalties(300)),
    "linear on ranks": ("ranks", Penalties(10)),
    "linear, an intercept for each domain": ("values", Penalties(30, anchor=-1)),
    "linear, anchor penalty": ("values", Penalties(30, anchor=4)),
    "linear, drift penalty": ("values", Penalties(30, drift=3)),
    "linear on the label's parents (iDAG)": ("parents", Penalties(10)),
    "a curve for each column": ("curves", Penalties(30)),
}
"""Each candidate's inputs and penalties. "parents" are the ranks of the label's stable parents."""


def fit_table_head(data: TrainingSet, penalties: Penalties, outputs: int) -> tuple[Floats, Status]:
    """Fits a head to equally weighted rows. The ridge is on their summed loss, not their mean."""
    count, width = data.x.shape
    # The intercepts need a little ridge, since a class may be absent, or be the only one.
    penalties = penalties._replace(ridge=penalties.ridge / count, intercept_ridge=0.01 / count)
    objective = Objective(data, np.full(count, 1 / count), penalties)
    curvature = 2 if is_regression(data.y) else 0.1
    return objective.minimize(np.zeros((width + 1, outputs)), curvature, maxiter=100, ftol=1e-6)


def _rank_matrix(ramps: Ramps, basis: Floats, width: int) -> Floats:
    """Returns the [ramps, features] matrix that sums each feature's narrow ramps, standardised."""
    is_narrow = np.arange(len(ramps.feature)) >= width
    has_narrow = np.isin(ramps.feature, ramps.feature[width:])
    matrix = (ramps.feature[:, None] == np.arange(width)) & (is_narrow == has_narrow)[:, None]
    matrix = matrix.astype(basis.dtype)
    return matrix / np.where(has_narrow[:width], (basis @ matrix).std(0) + 1e-6, 1)


def _parents(data: TrainingSet, outputs: int) -> NDArray[np.intp]:
    """Returns the indices of the label's parents among centred features.

    Of very many features it tests those that covary most with the label, by a stricter margin.
    """
    x, y, domain, *_ = data.select(in_largest_domains(data.domain))
    label = y[:, None] if is_regression(y) else np.eye(outputs)[y]
    covariance = np.abs(label.T.astype(x.dtype) @ x).max(0)
    tested = np.sort(np.argsort(-covariance)[:_MAX_PARENTS_TESTED])
    margin = 2 if len(tested) == x.shape[1] else np.sqrt(2 * np.log(x.shape[1]))
    by_domain = grouped_moments(x[:, tested], label, domain, domain.max() + 1)
    covariances = within_domains(by_domain.total(0), by_domain.counts, by_domain.means)
    return tested[stepwise_parents(covariances, invariant_columns(by_domain, covariances), margin)]


def fit_linear(data: TrainingSet, ramps: Ramps, outputs: int) -> Iterator[tuple[Floats, Status]]:
    """Yields each candidate's head on the ramps, [ramps + 1, outputs], and why its fit stopped."""
    data = data.select(np.random.default_rng(0).permutation(len(data.y))[:_MAX_ROWS])
    width, basis = data.x.shape[1], ramps(data.x)
    identity, ranks = np.eye(basis.shape[1], dtype=basis.dtype), _rank_matrix(ramps, basis, width)
    matrices = {
        "values": identity[:, :width],
        "ranks": ranks,
        "curves": identity,
        "parents": ranks[:, _parents(data._replace(x=basis @ ranks), outputs)],
    }
    inputs = {}
    for form, matrix in matrices.items():
        x = basis if matrix is identity else basis @ matrix
        if matrix.shape[1] <= _MAX_DECORRELATED:  # A rotation leaves the ridge alone.
            axes = np.linalg.eigh(x.T @ x)[1]
            matrices[form], x = matrix @ axes, x @ axes
        inputs[form] = data._replace(x=x)
    for form, penalties in CANDIDATES.values():
        head, status = fit_table_head(inputs[form], penalties, outputs)
        yield np.vstack([matrices[form] @ head[:-1], head[-1]]).astype(np.float32), status
