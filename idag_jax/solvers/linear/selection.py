"""Chooses or blends linear heads by how they do on training domains that they did not see."""

from typing import Any, NamedTuple

import numpy as np

from idag_jax.core.tasks import Classification, Task
from idag_jax.solvers.blending import blend_greedily
from idag_jax.solvers.conformal import fit_conformal
from idag_jax.solvers.folds import assign_folds, held_out_masks, spread_confined_classes
from idag_jax.solvers.lbfgs import Status
from idag_jax.solvers.objective import Penalties, balanced_weights, fit_head
from idag_jax.solvers.progress import stage
from idag_jax.solvers.reports import count_statuses
from idag_jax.solvers.shortcuts import remove_feature_shortcuts
from idag_jax.solvers.training_set import Floats, TrainingSet

UNIT, ROOT = 0, 1
"""The two forms in which a head reads features: see `forms`."""

RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)
CANDIDATE_TABLE_SHAPE = (36, 8)
"""A row holds a head's first four penalties, its form, `from_names`, its share and its loss."""

_RANDOM_FOLDS = 3
_FOLD_TOLERANCE = 1e-5  # Enough to compare candidates. The chosen ones are then solved in full.


def forms(x: Any) -> tuple[Any, Any]:
    """Returns each row at unit length in two forms: as it is, and after a signed square root.

    A new domain often has weaker features throughout, or a few very strong ones.
    """

    def unit(rows: Any) -> Any:
        return rows / ((rows**2).sum(-1, keepdims=True) ** 0.5).clip(min=1e-12)

    return unit(x), unit(x / (abs(x) ** 0.5).clip(min=1e-12))


class HeadCandidate(NamedTuple):
    """Describes one head. With infinite `ridge` it is its prior: zero, or the class embeddings."""

    penalties: Penalties
    form: int = UNIT
    from_names: bool = False


class _Basis:
    """Maps features to centred, uncorrelated coordinates of total variance 1.

    L-BFGS is quick in these. For `UNIT` they are the principal axes. For `ROOT` the directions of
    more than average variance are whitened, so that the ridge spares the weak ones.
    """

    def __init__(self, data: TrainingSet, form: int) -> None:
        from scipy.linalg import lapack  # Slow to import.

        self.form, x = form, forms(data.x)[form]
        self.centre = x.mean(0)
        covariance = (x - self.centre).T @ (x - self.centre) / len(x)
        if form == UNIT:
            axes = np.linalg.eigh(covariance)[1]
        else:
            floor = np.trace(covariance) / min(x.shape) + 1e-12
            factor = np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
            axes = lapack.dtrtri(factor, lower=True)[0].T.astype(x.dtype)
        self.spread = np.sqrt(np.sum(covariance @ axes * axes)) + 1e-12
        self.matrix = axes / self.spread

    def __call__(self, x: Floats) -> Floats:
        return (forms(x)[self.form] - self.centre) @ self.matrix

    def from_features(self, kernel: Floats) -> Floats:
        """Expresses a kernel on unit features as a head in the principal axes."""
        return np.vstack([self.matrix.T @ kernel * self.spread**2, self.centre @ kernel])

    def to_features(self, head: Floats) -> Floats:
        """Expresses a head in this basis as one on the features' form."""
        kernel = self.matrix @ head[:-1]
        return np.vstack([kernel, head[-1] - self.centre @ kernel])


def _log_prior(data: TrainingSet, task: Classification) -> Floats:
    """Returns the bias that gives a head fitted to balanced classes the domains' class shares."""
    shares = np.bincount(data.y, 1 / np.bincount(data.domain)[data.domain], task.num_classes)
    shares = np.where(shares > 0, shares * (task.class_weights or 1), 1e-6)
    # Balancing within domains still gives less weight to a class that some of them lack.
    fitted = np.bincount(data.y, balanced_weights(data), task.num_classes)
    return np.log(shares / shares.sum() / np.where(fitted > 0, fitted / fitted.max(), 1))


def select_heads(
    data: TrainingSet,
    task: Task,
    candidates: list[HeadCandidate],
    class_kernel: Floats | None,
    folds: int,
    rounds: int,
    keep_shortcuts: bool,
) -> dict[str, Any]:
    """Removes shortcuts, leaves out each fold in turn, blends greedily, and refits on all rows.

    `class_kernel` is the zero-shot kernel, [features, classes]. One round of blending picks the
    best candidate. It returns the entries of `state.extra`, whose `heads` has one for each form.
    """
    # The class embeddings are a head on the features as they are, so those are not standardised.
    standardise = class_kernel is None
    data, shortcuts, of_shortcuts = remove_feature_shortcuts(data, keep_shortcuts, standardise)
    if shortcuts.projection.size:
        # Whitening would magnify what is left of a child, and so win on every training domain.
        # A blend gets the weakest ridge instead, for the weak directions that whitening spares.
        candidates = [candidate._replace(form=UNIT) for candidate in candidates]
        candidates += [HeadCandidate(Penalties(RIDGES[-1]))] * (rounds > 1)
    bases = {form: _Basis(data, form) for form in {candidate.form for candidate in candidates}}
    in_basis = {form: data.map_features(basis) for form, basis in bases.items()}
    zero = np.zeros((data.x.shape[1] + 1, task.num_outputs))
    of_folds, of_final = list[Status](), list[Status]()

    def fit(candidate: HeadCandidate, train: TrainingSet, start: Any, is_final: bool) -> Floats:
        prior = zero
        if candidate.from_names and class_kernel is not None:
            prior = bases[candidate.form].from_features(class_kernel)
        if np.isinf(candidate.penalties.ridge):
            return prior
        start, tolerance = prior if start is None else start, 1e-7 if is_final else _FOLD_TOLERANCE
        head, status = fit_head(train, candidate.penalties, start, prior[:-1], tolerance)
        (of_final if is_final else of_folds).append(status)
        return head

    fold = assign_folds(
        data.domain, data.y, folds if data.domain.any() else _RANDOM_FOLDS, by_size=False
    )
    left_out = np.zeros((len(candidates), len(data.y), task.num_outputs))
    for number, held in enumerate(held_out_masks(spread_confined_classes(fold, data.y)), 1):
        inputs = dict(in_basis)
        if ROOT in bases:  # A rotation tells a head nothing of the left-out rows. Whitening would.
            inputs[ROOT] = data.map_features(_Basis(data.select(~held), ROOT))
        splits = {form: (rows.select(~held), rows.x[held]) for form, rows in inputs.items()}
        warm_starts: dict[Any, Floats] = {}  # The last head that differs only in its penalties.
        for index, candidate in enumerate(candidates):
            (train, x), path = splits[candidate.form], candidate[1:]
            with stage(f"fold {number}, head {index + 1} of {len(candidates)}"):
                head = warm_starts[path] = fit(candidate, train, warm_starts.get(path), False)
            left_out[index, held] = x @ head[:-1].astype(x.dtype) + head[-1]

    blending = blend_greedily(left_out, data, rounds)
    heads, table = np.stack([zero, zero]), np.zeros(CANDIDATE_TABLE_SHAPE)
    for index, candidate in enumerate(candidates):
        (penalties, form, from_names), share = candidate, blending.shares[index]
        table[index] = *penalties[:4], form, from_names, share, blending.losses[index]
        if share:
            with stage("the last fit"):
                head = fit(candidate, in_basis[form], None, True)
            heads[form] += blending.weights[index] * bases[form].to_features(head)
    bias = _log_prior(data, task) if isinstance(task, Classification) else 0
    heads[UNIT, -1] += bias
    statuses = count_statuses([of_folds, of_final, blending.statuses, of_shortcuts])
    return {
        "heads": heads,
        "candidates": table,
        "left_out_loss": blending.losses[-1],
        "conformal": fit_conformal(blending(left_out) + bias, data.y, data.domain),
        "shortcuts": shortcuts,
        "notes": {"statuses": statuses},
    }
