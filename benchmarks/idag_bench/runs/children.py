"""The label's children that a run left out, under the names of its domains and columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.settings.components import RunConfig
from idag_jax import State
from idag_jax.core.spec import ModelSpec

_MOST_COLUMNS = 8
_MOST_IN_A_NAME = 3
_MOST_IN_A_SUMMARY = 4


def leading_columns(loadings: NDArray[np.floating], columns: Sequence[str]) -> dict[str, float]:
    """Returns the columns whose loading is over half the largest, the largest first."""
    sizes = np.abs(loadings)
    order = np.argsort(-sizes, kind="stable")[:_MOST_COLUMNS]
    return {columns[at]: float(loadings[at]) for at in order if sizes[at] > sizes.max() / 2}


def child_name(number: int, columns: Sequence[str]) -> str:
    """Returns "child 1", or for a table "child 1 (fever, cough)"."""
    shown = [*columns[:_MOST_IN_A_NAME], *["…"] * (len(columns) > _MOST_IN_A_NAME)]
    return f"child {number} ({', '.join(shown)})" if shown else f"child {number}"


def _names_and_columns(
    spec: ModelSpec, state: State, columns: Sequence[str]
) -> list[dict[str, Any]]:
    if not spec.children:
        return []
    children, in_inputs = spec.children(state)
    loadings = np.asarray(children.loadings)
    are_columns = in_inputs and len(columns) == len(loadings)
    leading = [
        leading_columns(child, columns) if are_columns else {}
        for child in loadings.T[: children.count]
    ]
    return [
        {"name": child_name(number, list(child)), "columns": child or None}
        for number, child in enumerate(leading, 1)
    ]


def child_names(spec: ModelSpec, state: State, columns: Sequence[str]) -> list[str]:
    return [child["name"] for child in _names_and_columns(spec, state, columns)]


def _summary(children: list[dict[str, Any]], left_out: bool) -> str:
    if not children:
        return (
            "Nothing was removed: the run found no effect of the label whose strength differs "
            "between the training domains."
        )
    parts = []
    for child in children[:_MOST_IN_A_SUMMARY]:
        by_strength = sorted(child["strengths"].items(), key=lambda pair: pair[1])
        # A domain with too few rows to measure has exactly 0.
        measured = [pair for pair in by_strength if pair[1]] or by_strength
        (weakest, least), (strongest, most) = measured[0], measured[-1]
        parts.append(f"{child['name']}, from {least:.2f} in {weakest} to {most:.2f} in {strongest}")
    if more := len(children) - len(parts):
        parts.append(f"and {more} more")
    verb = "leaves out" if left_out else "was told to keep"
    what = (
        "1 effect of the label, whose strength differs"
        if len(children) == 1
        else f"{len(children)} effects of the label, whose strengths differ"
    )
    return f"The model {verb} {what} between the training domains: {'; '.join(parts)}."


def summarize_children(
    config: RunConfig, state: State, columns: Sequence[str], domains: Sequence[str]
) -> dict[str, Any] | None:
    """Returns the `children` of `result.json`, or None if the method looks for none."""
    spec = config.components.algorithm
    if not spec.children:
        return None
    left_out = not getattr(config.sections[spec.section], "keep_shortcuts", False)
    children, in_inputs = spec.children(state)
    described = [
        child | {"strengths": dict(zip(domains, strengths.tolist(), strict=True))}
        for child, strengths in zip(
            _names_and_columns(spec, state, columns), np.asarray(children.strengths).T, strict=False
        )
    ]
    return {
        "count": len(described),
        "in_inputs": bool(in_inputs),
        "left_out": left_out,
        "each": described,
        "summary": _summary(described, left_out),
    }
