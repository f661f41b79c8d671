"""Chooses or blends linear heads by how they do on training domains that they did not see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from idag_jax.solvers.folds import with_classes_shared
from idag_jax.solvers.linear.solver import Floats, Penalties, Rows, balanced, loss, solve
from idag_jax.solvers.watching import stage

UNIT, ROOT = 0, 1
"""The two forms in which a head reads features: see `forms`."""

_RANDOM_FOLDS = 3
_TOLERANCE = 1e-5  # Enough to compare candidates. The chosen ones are then solved in full.


def forms(x: Any) -> tuple[Any, Any]:
    """Scales each row to unit length: as it is, and after a signed square root.

    A new domain often has weaker features throughout, or a few very strong ones.
    """

    def unit(rows: Any) -> Any:
        return rows / ((rows**2).sum(-1, keepdims=True) ** 0.5).clip(min=1e-12)

    return unit(x), unit(x / (abs(x) ** 0.5).clip(min=1e-12))


class Candidate(NamedTuple):
    """One head. With infinite `ridge` it is its anchor: zero, or the class names' embeddings."""

    penalties: Penalties
    form: int = UNIT
    from_names: bool = False


class Choice(NamedTuple):
    """A blend of candidates, fitted to all the rows."""

    heads: Floats
    """[forms, features + 1, outputs]. The outputs are the sum over the forms."""
    shares: Floats
    """Each candidate's share of the blend."""
    losses: Floats
    """Each candidate's loss on left-out rows, and last the blend's."""
    left_out: Floats
    """The blend's [rows, outputs], each from the heads that did not see its fold."""


class _Basis:
    """Centred coordinates of total variance 1, in which the solver is quick.

    For `UNIT` they are the principal axes. For `ROOT` the directions of more than average variance
    are whitened, so that the ridge spares the weak ones.
    """

    def __init__(self, rows: Rows, form: int) -> None:
        from scipy.linalg import lapack  # Slow to import.

        self.form, x = form, forms(rows.x)[form]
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

    def of_names(self, names: Floats) -> Floats:
        """Expresses a kernel on unit features as a head in the principal axes."""
        return np.vstack([self.matrix.T @ names * self.spread**2, self.centre @ names])

    def on_features(self, head: Floats) -> Floats:
        kernel = self.matrix @ head[:-1]
        return np.vstack([kernel, head[-1] - self.centre @ kernel])


def _folds(rows: Rows, most: int) -> Any:
    """Each row's fold: its domain, in groups if there are many. One domain is split evenly."""
    _, domain = np.unique(rows.domain, return_inverse=True)
    if domain.max():
        return with_classes_shared(domain % most, rows.y)
    return np.argsort(np.argsort(rows.y, kind="stable")) % min(_RANDOM_FOLDS, len(domain))


def _loss(outputs: Floats, rows: Rows, weights: Floats) -> float:
    return loss(outputs if rows.evidence is None else outputs + rows.evidence, rows.y, weights)[0]


def _calibrated(outputs: Floats, rows: Rows, weights: Floats) -> tuple[float, float]:
    """Gives the least loss over a factor on the logits, and that factor."""
    from scipy.optimize import minimize_scalar  # Slow to import.

    if rows.y.dtype.kind == "f":
        return _loss(outputs, rows, weights), 1.0

    def at(power: float) -> float:  # The square keeps separable rows from certainty.
        return _loss(outputs * np.exp(power), rows, weights) + power**2 / len(rows.y)

    found = minimize_scalar(at, bounds=(-4, 4), options={"xatol": 0.02})
    return _loss(outputs * np.exp(found.x), rows, weights), float(np.exp(found.x))


def choose(
    rows: Rows,
    candidates: Sequence[Candidate],
    outputs: int,
    names: Floats | None = None,
    folds: int = 4,
    rounds: int = 1,
) -> Choice:
    """Leaves out each fold in turn, blends greedily over `rounds`, and refits on all the rows.

    `names` is the zero-shot kernel, [features, classes]. One round picks the best candidate.
    Any evidence of the rows is added to the logits in choosing and calibrating too.
    """
    bases = {form: _Basis(rows, form) for form in {each.form for each in candidates}}
    whole = {form: rows.mapped(basis) for form, basis in bases.items()}
    zero = np.zeros((rows.x.shape[1] + 1, outputs))

    def fitted(each: Candidate, own: Rows, start: Floats | None, **options: float) -> Floats:
        has_names = each.from_names and names is not None
        anchor = bases[each.form].of_names(np.asarray(names)) if has_names else zero
        if np.isinf(each.penalties.ridge):
            return anchor
        start = anchor if start is None else start
        return solve(own, balanced(own), each.penalties, anchor[:-1], start, **options)

    fold, weights = _folds(rows, folds), balanced(rows)
    left_out = np.zeros((len(candidates), len(rows.y), outputs))
    for held in (fold == each for each in range(fold.max() + 1) if fold.any()):
        # Turning the axes tells a head nothing of the rows left out, but whitening would.
        inner = {ROOT: rows.mapped(_Basis(rows.where(~held), ROOT))} if ROOT in bases else {}
        parts = {form: (own.where(~held), own.x[held]) for form, own in (whole | inner).items()}
        latest: dict[Any, Floats] = {}  # Each solve starts from the one before it on its path.
        for index, each in enumerate(candidates):
            (own, x), path = parts[each.form], each[1:]
            with stage(f"fold {fold[held.argmax()] + 1}, head {index + 1} of {len(candidates)}"):
                head = latest[path] = fitted(each, own, latest.get(path), tolerance=_TOLERANCE)
            left_out[index, held] = x @ head[:-1].astype(x.dtype) + head[-1]

    losses, factors = np.transpose([_calibrated(each, rows, weights) for each in left_out])
    left_out *= factors[:, None, None]
    picks: list[int] = []
    for _ in range(rounds):
        total = left_out[picks].sum(0)
        tried = [_loss((total + each) / (len(picks) + 1), rows, weights) for each in left_out]
        picks.append(int(np.argmin(tried)))
    shares = np.bincount(picks, minlength=len(candidates)) / rounds
    blended, factor = _calibrated(left_out[picks].mean(0), rows, weights)

    heads = np.stack([zero, zero])
    for index in np.flatnonzero(shares).tolist():
        form = candidates[index].form
        with stage("the last fit"):
            head = bases[form].on_features(fitted(candidates[index], whole[form], None))
        heads[form] += factor * shares[index] * factors[index] * head
    return Choice(heads, shares, np.append(losses, blended), factor * left_out[picks].mean(0))
