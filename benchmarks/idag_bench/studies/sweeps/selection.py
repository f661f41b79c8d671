"""Model selection: which draw stands for each method, held-out domain and seed."""

import math
from collections import Counter
from typing import Any, NamedTuple

from idag_bench.runs.scoring import selection_value
from idag_bench.studies.sweeps.folder import Result, Results
from idag_bench.studies.sweeps.study import Rule
from idag_bench.studies.sweeps.trials import DiwaAverage, SweepTrial, group_by

RULES: dict[str, str] = {
    "validation": "training-domain validation",
    "leave-one-domain-out": "leave-one-domain-out validation",
    "last": "the last step, with the draw chosen on training-domain validation",
    "oracle": "ORACLE: the last step, with the draw chosen on a part of the test domain",
}


class SelectedRun(NamedTuple):
    """A selected trial, and the test domain's scores that go in the table."""

    trial: SweepTrial
    scores: dict[str, Any]


def validation_scores(scores: dict[str, Any], result: Result) -> dict[str, Any]:
    """Returns the scores of the domains that selection uses. A domain of one example has none."""
    names: Any = result.get("validation_domains", result["train_domains"])
    return {name: scores[name] for name in names if name in scores}


def _merit(rule: Rule, result: Result, model: Result, left_out_runs: Results) -> float:
    """Returns what the rule maximises, or NaN if a run that it needs is missing."""
    if rule == "oracle":
        scores = {"": model["test_parts"].get("held_out", {})}
    elif rule == "leave-one-domain-out":
        scores = {r["test_domain"]: r["scores"][r["test_domain"]] for _, r in left_out_runs if r}
        if len(scores) != len(result["train_domains"]):
            return math.nan
    else:
        scores = validation_scores(model["scores"], result)
    return selection_value(scores, result["select_by"])


def _best_step(result: Result, left_out_runs: Results) -> tuple[float, dict[str, Any]]:
    """Returns the left-out domains' best mean score at any step, and the test scores there."""
    curves = {r["test_domain"]: r["test_by_step"] for _, r in left_out_runs if r}
    if len(curves) != len(result["train_domains"]):
        return math.nan, {}
    merits = {
        step: selection_value({name: curves[name][step] for name in curves}, result["select_by"])
        for step in result["test_by_step"]
    }
    step = max(merits, key=merits.__getitem__)
    return merits[step], result["test_by_step"][step]


def select_runs(
    rule: Rule, runs: Results, domainbed: bool = False
) -> dict[tuple[str, str, int], SelectedRun]:
    """Returns the best finished draw of each cell. A tie goes to the earlier draw.

    With `domainbed`, the scores leave out the part of the test domain that an oracle would see,
    and leaving one domain out chooses the step as well.
    """
    inner = (run for run in runs if run[0].left_out is not None)
    left_out = group_by(inner, lambda run: (run[0].cell, run[0].draw))
    sizes = Counter(trial.cell for trial, _ in runs)
    best: dict[tuple[str, str, int], float] = {}
    selected = {}
    for trial, result in sorted(runs, key=lambda run: run[0].draw):
        if not result or trial.left_out is not None:
            continue
        at_last_step = rule in ("last", "oracle") and result["selection"] != "swad"
        model = result["last"] if at_last_step else result
        value = _merit(rule, result, model, left_out.get((trial.cell, trial.draw), []))
        is_unvalidated = len(model["scores"]) == 1
        if isinstance(trial, DiwaAverage) or (is_unvalidated and sizes[trial.cell] == 1):
            value = 0.0  # It has no rival.
        scores = model["scores"][trial.test_domain]
        scores = model["test_parts"]["rest"] if rule == "oracle" or domainbed else scores
        if domainbed and rule == "leave-one-domain-out" and result.get("test_by_step"):
            value, scores = _best_step(result, left_out.get((trial.cell, trial.draw), []))
        if value > best.get(trial.cell, -math.inf):
            best[trial.cell], selected[trial.cell] = value, SelectedRun(trial, scores)
    return selected
