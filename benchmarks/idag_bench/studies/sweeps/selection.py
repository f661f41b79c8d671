"""Model selection, as a function of the runs' results: which draw a seed contributes."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from idag_bench.runs.scoring import merit
from idag_bench.studies.sweeps.study import Average, Rule, Trial

Result = dict[str, Any]

RULES: dict[str, str] = {
    "validation": "training-domain validation",
    "leave-one-domain-out": "leave-one-domain-out validation",
    "last": "the last step, with the draw chosen on training-domain validation",
    "oracle": "ORACLE: the last step, with the draw chosen on a part of the test domain",
}


class Choice(NamedTuple):
    """The run that was chosen, and the test domain's scores that go in the table."""

    trial: Trial
    scores: dict[str, Any]


def validation_scores(scores: dict[str, Any], result: Result) -> dict[str, Any]:
    """By the domains that select. One of a single example has none."""
    names: Any = result.get("validation_domains", result["train_domains"])
    return {name: scores[name] for name in names if name in scores}


def _candidate(
    rule: Rule, trial: Trial, result: Result, helpers: list[Result | None]
) -> tuple[float, Choice]:
    at_the_end = rule in ("last", "oracle") and result["selection"] != "swad"
    model, by = result["last"] if at_the_end else result, result["select_by"]
    if len(model["scores"]) == 1 and result.get("solved") and not helpers:
        return 0.0, Choice(trial, model["scores"][trial.test_domain])  # It is the only draw.
    if rule == "oracle":
        parts = model["test_parts"]
        return merit({"": parts.get("held_out", {})}, by), Choice(trial, parts["rest"])
    choice = Choice(trial, model["scores"][trial.test_domain])
    if isinstance(trial, Average):
        return 0.0, choice  # It is the only draw.
    if rule != "leave-one-domain-out":
        return merit(validation_scores(model["scores"], result), by), choice
    left_out = {
        each["test_domain"]: each["scores"][each["test_domain"]] for each in helpers if each
    }
    whole = len(left_out) == len(result["train_domains"])
    return merit(left_out, by) if whole else math.nan, choice


def choose_runs(
    rule: Rule, runs: list[tuple[Trial, Result | None]]
) -> dict[tuple[str, str, int], Choice]:
    """By method, test domain and seed, among the finished draws. A tie goes to the earlier one."""
    helpers = defaultdict(list)
    for trial, result in runs:
        if trial.left_out is not None:
            helpers[trial.method, trial.test_domain, trial.seed, trial.draw].append(result)
    best: dict[tuple[str, str, int], tuple[float, Choice]] = {}
    for trial, result in sorted(runs, key=lambda run: run[0].draw):
        if result and trial.left_out is None:
            cell = trial.cell
            value, choice = _candidate(rule, trial, result, helpers[*cell, trial.draw])
            if value > best.get(cell, (-np.inf,))[0]:
                best[cell] = value, choice
    return {cell: choice for cell, (_, choice) in best.items()}
