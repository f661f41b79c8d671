"""`auto` on a table: set the shortcuts aside, leave out each fold of domains, blend, and refit."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from idag_jax.core.contract import Solver, State
from idag_jax.core.tasks import Classification, Task
from idag_jax.invariance import Children
from idag_jax.solvers.conformal import calibrate
from idag_jax.solvers.contract import solved
from idag_jax.solvers.folds import deal, with_classes_shared
from idag_jax.solvers.linear.solver import Floats, Rows
from idag_jax.solvers.near_copies import copies_of, copy_groups
from idag_jax.solvers.shortcuts import projection_note, without_children
from idag_jax.solvers.tables.blending import weigh
from idag_jax.solvers.tables.portfolio import NAMES, PRIOR, Blend, Portfolio, empty
from idag_jax.solvers.tables.ramps import fences
from idag_jax.solvers.tables.shortcuts import find_shortcuts
from idag_jax.solvers.threads import threads_for
from idag_jax.solvers.watching import stage

MOST_CLASSES = 200

_REMEMBERED = 16  # Nested cross-validation over five folds fits this many sets of rows.
_MOST_NAMED = 3
_LEAST_SCORED = 20
_MOST_SCORED = 40_000  # Left-out rows, in all.
_MOST_OUTPUTS = 2**25  # Those rows, times candidates, times classes.


@functools.lru_cache(_REMEMBERED)
def _place_for(digest: bytes, outputs: int, seed: int) -> list[Portfolio]:
    return []


def _fitted(rows: Rows, outputs: int, seed: int) -> Portfolio:
    """Fits the candidates, unless it lately did so to the very same rows."""
    domain = np.unique(rows.domain, return_inverse=True)[1]
    digest = hashlib.sha256(repr((rows.x.shape, rows.y.dtype)).encode())
    for array in (rows.x, rows.y, domain):
        digest.update(np.ascontiguousarray(array).data)
    if not (place := _place_for(digest.digest(), outputs, seed)):
        place.append(Portfolio(Rows(rows.x, rows.y, domain), outputs, seed))
    return place[0]


def _left_out(
    rows: Rows, outputs: int, folds: int, seed: int, copies: NDArray[np.intp] | None
) -> tuple[Floats, Rows]:
    """Gives the candidates' outputs for rows whose fold they did not see, and those rows.

    A large domain gives a sample. A class with a single row cannot judge anything, nor can a
    row whose copy was trained on.
    """
    fold = with_classes_shared(deal(rows.domain, rows.y, folds, copies), rows.y)
    sizes = np.bincount(rows.domain)
    most = min(_MOST_SCORED, _MOST_OUTPUTS // len(NAMES) // outputs) / len(sizes)
    scored = np.random.default_rng(seed).random(len(fold)) * sizes[rows.domain] < most
    copied = [copies_of(fold != each, copies) for each in np.unique(fold)]
    if (is_new := scored & ~np.any(copied, axis=0)).sum() >= _LEAST_SCORED:
        scored = is_new
    found, places = [], []
    for each in range(count := fold.max() + 1 if fold.any() else 0):
        held = fold == each
        known = rows.y.dtype.kind == "f" or np.isin(rows.y, rows.y[~held])
        if len(own := np.flatnonzero(held & scored & known)):
            with stage(f"fit {each + 1} of {count + 1}"):
                found.append(_fitted(rows.where(~held), outputs, seed).outputs(rows.x[own]))
            places.append(own)
    if not found:
        return _fitted(rows, outputs, seed).outputs(rows.x), rows
    own = np.concatenate(places)
    return np.concatenate(found, 1), Rows(rows.x[own, :0], rows.y[own], rows.domain[own])


def _without_wild_targets(rows: Rows) -> Rows:
    """Pulls in far-out targets, and drops those so far out that they must be mistakes."""
    if rows.y.dtype.kind != "f":
        return rows
    rows = rows.where(rows.y == rows.y.clip(*fences(rows.y, 50)))
    domain = np.unique(rows.domain, return_inverse=True)[1]
    return Rows(rows.x, rows.y.clip(*fences(rows.y, 5)), domain)


def _features(state: State, x: Array) -> Array:
    return without_children(state, x)[:, state.extra["read"]]


def _predict(state: State, x: Array) -> Array:
    return state.extra["blend"](_features(state, x))


def blend_for_table(task: Task, columns: Sequence[int], folds: int, keep_shortcuts: bool) -> Solver:
    """Builds the algorithm. `idag_jax.auto` describes the arguments."""
    origins, none = np.asarray(columns), np.zeros(0, np.float32)

    def blank(width: int, _: Any) -> dict[str, Any]:
        if origins.shape != (width,):
            raise ValueError(f"columns must have a number for each of the {width} features.")
        if task.num_outputs > MOST_CLASSES:
            raise ValueError(
                f"On a table it takes at most {MOST_CLASSES} classes, not {task.num_outputs:,}. "
                "Is the label a number, or an id?"
            )
        notes = {"shortcuts": none, "shares": none, "losses": none}
        return {"read": np.zeros(0, np.int32), "blend": empty(Blend), "notes": notes}

    def find(rows: Rows, seed: int) -> dict[str, Any]:
        if not (np.isfinite(rows.x).all() and np.isfinite(rows.y).all()):
            raise ValueError("The inputs and labels must be finite. Encode a blank as the mean.")
        rows = _without_wild_targets(rows)
        with stage("looking for shortcuts"):
            dropped, shortcuts = find_shortcuts(rows, origins, keep_shortcuts)
        read = np.flatnonzero(~dropped | keep_shortcuts).astype(np.int32)
        x = np.ascontiguousarray(shortcuts.removed(rows.x)[:, read], np.float32)
        rows = Rows(x, rows.y, rows.domain)
        copies = copy_groups(x, rows.y, origins[read])
        outputs, scored = _left_out(rows, task.num_outputs, folds, seed, copies)
        weights, bias, shares, losses = weigh(outputs, scored.y, scored.domain, PRIOR)
        if isinstance(task, Classification) and task.class_weights:
            bias = bias + np.log(task.class_weights)
        with stage("the last fit"):
            blend = _fitted(rows, task.num_outputs, seed).blend(weights, bias)
        return {
            "read": read,
            "blend": blend,
            "conformal": calibrate(
                np.tensordot(weights, outputs, 1) + bias, scored.y, scored.domain
            ),
            "shortcuts": shortcuts,
            "notes": {"shortcuts": dropped, "shares": shares, "losses": losses},
        }

    def find_in_threads(rows: Rows, seed: int) -> dict[str, Any]:
        with threads_for(rows.x.size):
            return find(rows, seed)

    return solved(task, blank, find_in_threads, _predict, _features)


def children(state: State) -> tuple[Children, bool]:
    return state.extra["shortcuts"].found(len(state.extra["notes"]["shortcuts"])), True


def _shortcut_report(state: State, columns: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Gives the report's entries on shortcuts, and its lines."""
    shortcuts, dropped = state.extra["shortcuts"], np.asarray(state.extra["notes"]["shortcuts"])
    names = np.array(columns or [f"x{index}" for index in range(len(dropped))])
    is_kept = len(state.extra["read"]) == len(names) and not shortcuts.projection.size
    lines, loadings = [], np.square(children(state)[0].loadings)
    if dropped.any():
        lines.append(
            f"{'Kept, though a likely' if is_kept else 'Left out as a'} shortcut: "
            f"{', '.join(names[dropped])}. It follows the label and no other column, more strongly "
            "in some domains than in others, so it may fail or reverse in the next."
        )
    mixed = loadings[:, loadings[dropped].sum(0) <= loadings.sum(0) / 2]
    if mixed.size:
        most = names[np.argsort(-mixed.sum(1))[:_MOST_NAMED]]
        lines.append(projection_note(mixed.shape[1], is_kept, f"columns, led by {', '.join(most)}"))
    if lines:
        lines[-1] += shortcuts.price()
        lines[-1] += " To use it anyway, set auto.keep_shortcuts=true." * (not is_kept)
    entries = {"shortcuts": names[dropped].tolist(), "shortcut_directions": mixed.shape[1]}
    return entries | {"shortcut_worth": shortcuts.scores()}, lines


def report(state: State, columns: list[str]) -> dict[str, Any]:
    """Lists the candidates with their shares and left-out losses, and names any shortcut."""
    notes = jax.tree.map(lambda each: np.asarray(each).tolist(), state.extra["notes"])
    *losses, loss = notes["losses"]
    found = [
        {"model": name, "share": share, "loss": own}
        for name, share, own in zip(NAMES, notes["shares"], losses, strict=False)
    ]
    lines = ["Chosen by the loss on left-out training domains:", " share   loss  model"]
    for each in sorted(found, key=lambda each: -each["share"]):
        if each["share"] or each["model"] == NAMES[0]:
            lines.append("{share:6.0%} {loss:6.3f}  {model}".format(**each))
    lines.append(f"       {loss:6.3f}  the blend")
    entries, remarks = _shortcut_report(state, columns)
    summary = "\n".join(lines + remarks)
    return {"candidates": found, "left_out_loss": loss, **entries, "summary": summary}
