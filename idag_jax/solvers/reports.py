"""What a solved model tells of itself, in result.json and in the printed summary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_jax.core.contract import State
from idag_jax.invariance.children import Children, no_children
from idag_jax.solvers.lbfgs import Status

_STAGES = ("fits on folds", "final fits", "fits of the blend's weights", "fits of shortcuts")
_MAX_NAMED_COLUMNS = 3
_RISK = "more strongly in some domains than in others, so it may fail or reverse in the next."


def count_statuses(stages: Sequence[Sequence[Status]] = ((),) * len(_STAGES)) -> NDArray[np.int32]:
    """Counts solves by why they stopped, for `state.extra["notes"]["statuses"]`.

    The stages are the fits on folds, the final fits, the blending, and the shortcuts.
    """
    return np.array([[stage.count(status) for status in Status] for stage in stages], np.int32)


def children_of(state: State) -> tuple[Children, bool]:
    """Returns the label's children in NumPy, and True since they are directions in the inputs."""
    extra, children = state.extra, state.extra["shortcuts"].children
    if children.read.size:
        return Children(*map(np.asarray, children)), True
    width = extra["heads"].shape[1] - 1 if "heads" in extra else len(extra["notes"]["shortcuts"])
    return no_children(width, 0), True


def _shortcuts(state: State, columns: list[str], section: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the report's entries on shortcuts, and its lines."""
    shortcuts, loadings = state.extra["shortcuts"], np.square(children_of(state)[0].loadings)
    is_kept, space, dropped_names = not shortcuts.projection.size, "features", []
    entries: dict[str, Any] = {"shortcut_worth": None}
    if "read" in state.extra:  # A table, whose single columns may be shortcuts.
        dropped = np.asarray(state.extra["notes"]["shortcuts"])
        names = np.array(columns or [f"x{index}" for index in range(len(dropped))])
        entries["shortcuts"] = dropped_names = names[dropped].tolist()
        is_kept &= len(state.extra["read"]) == len(names)
        loadings = loadings[:, loadings[dropped].sum(0) <= loadings.sum(0) / 2]
        leading = names[np.argsort(-loadings.sum(1))[:_MAX_NAMED_COLUMNS]]
        space = f"columns, led by {', '.join(leading)}"
    entries["shortcut_directions"] = count = loadings.shape[1]

    verdict, lines = "Kept, though a likely shortcut" if is_kept else "Left out as a shortcut", []
    if dropped_names:
        what = ", ".join(dropped_names)
        lines.append(f"{verdict}: {what}. It follows the label and no other column, {_RISK}")
    if count:
        what = f"{count} directions" if count > 1 else "a direction"
        lines.append(f"{verdict}: {what} in the {space}. It follows the label {_RISK}")
    if lines and shortcuts.worth.size:
        (with_it, without), is_accuracy = shortcuts.worth.tolist(), shortcuts.is_accuracy[0]
        score, name, style = ("accuracy", "accuracy", ".1%") if is_accuracy else ("r2", "R²", ".2f")
        entries["shortcut_worth"] = {"score": score, "with": with_it, "without": without}
        lines[-1] += (
            f" On held-out rows of the training domains, a linear model has an {name} of "
            f"{with_it:{style}} with it, and {without:{style}} without."
        )
    if lines and not is_kept:
        lines[-1] += f" To use it anyway, set {section}.keep_shortcuts=true."
    return entries, lines


def build_report(
    state: State, columns: list[str], section: str, candidates: list[dict[str, Any]], loss: float
) -> dict[str, Any]:
    """Reports the candidates, any shortcuts, and any solves that did not converge.

    Args:
        state: A solved state.
        columns: The names of a table's features, if they are known.
        section: The section of the model's settings.
        candidates: Each one's `share` and left-out `loss`, and its name under `head` or `model`.
            A table's many models are printed only if they have a share, or are the first.
        loss: The blend's left-out loss.
    """
    lines = ["Chosen by the loss on left-out training domains:", " share   loss  model"]
    for row in sorted(candidates, key=lambda row: (-row["share"], row["loss"])):
        if row["share"] or "head" in row or row is candidates[0]:
            name = row.get("head") or row["model"]
            lines.append(f"{row['share']:6.0%} {row['loss']:6.3f}  {name}")
    entries, remarks = _shortcuts(state, columns, section)
    lines += [f"       {loss:6.3f}  the blend", *remarks]
    entries["unconverged"] = unconverged = [
        {"stage": stage, "reason": reason, "count": count, "of": sum(counts)}
        for stage, counts in zip(_STAGES, state.extra["notes"]["statuses"].tolist(), strict=True)
        for reason, count in zip(("iteration limit", "line search failed"), counts[1:], strict=True)
        if count
    ]
    if unconverged:
        parts = ("{count} of {of} {stage} ({reason})".format(**entry) for entry in unconverged)
        lines.append(f"Did not converge: {'; '.join(parts)}. The last iterates were used.")
    return {"candidates": candidates, "left_out_loss": loss, **entries, "summary": "\n".join(lines)}
