"""`auto` on a table: remove the shortcuts, leave out each fold of domains, blend, and refit."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from idag_jax.core.contract import Solver, State
from idag_jax.core.tasks import Classification, Task
from idag_jax.solvers.blending import blend_near_prior
from idag_jax.solvers.conformal import fit_conformal
from idag_jax.solvers.factory import features, make_solver
from idag_jax.solvers.folds import assign_folds, held_out_masks, spread_confined_classes
from idag_jax.solvers.lbfgs import Status
from idag_jax.solvers.near_copies import copies_of, copy_groups
from idag_jax.solvers.progress import stage
from idag_jax.solvers.reports import build_report, count_statuses
from idag_jax.solvers.shortcuts import find_table_shortcuts
from idag_jax.solvers.tables.portfolio import NAMES, PRIOR, Blend, Portfolio
from idag_jax.solvers.training_set import Floats, TrainingSet, is_regression, outlier_bounds

_MAX_CLASSES = 200
_CACHED_FITS = 16  # Nested cross-validation over five folds fits this many sets of rows.
_MIN_SCORED, _MAX_SCORED = 20, 40_000  # Left-out rows, in all.
_MAX_OUTPUTS = 2**25  # Those rows, times candidates, times classes.


@functools.lru_cache(_CACHED_FITS)
def _cache_slot(digest: bytes, outputs: int, seed: int) -> list[Portfolio]:
    """Returns a list that is empty at first, in which to keep the fit to rows of this digest."""
    return []


def _fit_portfolio(data: TrainingSet, outputs: int, seed: int) -> Portfolio:
    """Fits the candidates, or reuses a recent fit to the very same rows."""
    digest = hashlib.sha256(repr((data.x.shape, data.y.dtype)).encode())
    for array in (data.x, data.y, data.domain):
        digest.update(np.ascontiguousarray(array).data)
    if not (slot := _cache_slot(digest.digest(), outputs, seed)):
        slot.append(Portfolio(data, outputs, seed))
    return slot[0]


def _cross_validate(
    data: TrainingSet, outputs: int, folds: int, seed: int, copies: NDArray[np.intp] | None
) -> tuple[Floats, TrainingSet, list[Status]]:
    """Returns the candidates' outputs for left-out rows, those rows, and the fits' statuses.

    Only a sample of a large domain is scored. A row is not scored if its class is absent from the
    other folds, or if a copy of it is in them.
    """
    fold = spread_confined_classes(assign_folds(data.domain, data.y, folds, copies), data.y)
    masks, sizes = held_out_masks(fold), np.bincount(data.domain)
    per_domain = min(_MAX_SCORED, _MAX_OUTPUTS // len(NAMES) // outputs) / len(sizes)
    scored = np.random.default_rng(seed).random(len(fold)) * sizes[data.domain] < per_domain
    has_copy = np.any([copies_of(~held, copies) for held in masks], axis=0)
    if (unseen := scored & ~has_copy).sum() >= _MIN_SCORED:
        scored = unseen
    predictions, indices, statuses = [], [], list[Status]()
    for number, held in enumerate(masks, 1):
        known = is_regression(data.y) or np.isin(data.y, data.y[~held])
        if len(rows := np.flatnonzero(held & scored & known)):
            with stage(f"fit {number} of {len(masks) + 1}"):
                portfolio = _fit_portfolio(data.select(~held), outputs, seed)
            predictions.append(portfolio.outputs(data.x[rows]))
            indices.append(rows)
            statuses += portfolio.statuses
    if not indices:
        return _fit_portfolio(data, outputs, seed).outputs(data.x), data, []
    return np.concatenate(predictions, 1), data.select(np.concatenate(indices)), statuses


def _predict(state: State, x: Array) -> Array:
    return state.extra["blend"](features(state, x))


def blend_for_table(task: Task, columns: Sequence[int], folds: int, keep_shortcuts: bool) -> Solver:
    """Builds `auto` for a table. `idag_jax.auto` describes the arguments."""
    origins = np.asarray(columns)

    def unsolved(width: int, _: Any) -> dict[str, Any]:
        if origins.shape != (width,):
            raise ValueError(f"columns must have a number for each of the {width} features.")
        if task.num_outputs > _MAX_CLASSES:
            raise ValueError(
                f"On a table, auto takes at most {_MAX_CLASSES} classes, not {task.num_outputs:,}. "
                "Is the label a number, or an id?"
            )
        notes = dict.fromkeys(("shortcuts", "shares", "losses"), np.zeros(0, np.float32))
        return {"read": np.zeros(0, np.int32), "blend": Blend(), "notes": notes}

    def fit(data: TrainingSet, seed: int) -> dict[str, Any]:
        if not (np.isfinite(data.x).all() and np.isfinite(data.y).all()):
            raise ValueError("The inputs and labels must be finite. Encode a blank as the mean.")
        if is_regression(data.y):  # Drop targets that must be mistakes, and clip other outliers.
            data = data.select(data.y == data.y.clip(*outlier_bounds(data.y, 50)))
            data = data._replace(y=data.y.clip(*outlier_bounds(data.y, 5)))
        with stage("looking for shortcuts"):
            dropped, shortcuts = find_table_shortcuts(data, origins, keep_shortcuts)
        read = np.flatnonzero(~dropped | keep_shortcuts).astype(np.int32)
        x = np.ascontiguousarray(shortcuts.remove(data.x)[:, read], np.float32)
        data, copies = TrainingSet(x, data.y, data.domain), copy_groups(x, data.y, origins[read])
        left_out, scored, of_folds = _cross_validate(data, task.num_outputs, folds, seed, copies)
        blending = blend_near_prior(left_out, scored, PRIOR)
        if isinstance(task, Classification) and task.class_weights:
            blending = blending._replace(bias=blending.bias + np.log(task.class_weights))
        with stage("the last fit"):
            portfolio = _fit_portfolio(data, task.num_outputs, seed)
        notes = {"shortcuts": dropped, "shares": blending.shares, "losses": blending.losses}
        notes["statuses"] = count_statuses([of_folds, portfolio.statuses, blending.statuses, []])
        return {
            "read": read,
            "blend": portfolio.blend(blending.weights, blending.bias),
            "conformal": fit_conformal(blending(left_out), scored.y, scored.domain),
            "shortcuts": shortcuts,
            "notes": notes,
        }

    return make_solver(task, unsolved, fit, _predict, "openmp")


def report(state: State, columns: list[str]) -> dict[str, Any]:
    """Reports the candidates with their shares and left-out losses. See `build_report`."""
    shares, losses = (state.extra["notes"][key].tolist() for key in ("shares", "losses"))
    rows = zip(NAMES, shares, losses, strict=False)
    candidates = [{"model": name, "share": share, "loss": loss} for name, share, loss in rows]
    return build_report(state, columns, "auto", candidates, losses[-1])
