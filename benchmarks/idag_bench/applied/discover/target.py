"""The target in a discovered graph: its causes, their effects, and a predictor fitted on them."""

from typing import Any

import numpy as np
import pandas as pd

from idag_bench.output.console import show_table
from idag_bench.output.summaries import show_scores
from idag_data.errors import listed
from idag_data.tables.scale import digits_needed
from idag_data.tables.variables import Variables
from idag_jax import Classification, Regression
from idag_jax.dag import LearnedDag
from idag_jax.dag.discovery.diagnostics.effects import Estimate
from idag_jax.dag.discovery.diagnostics.independence import LEVEL
from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.table import read_column
from idag_jax.training import scores


def _parent_regressors(graph: LearnedDag, table: Variables, target: str) -> pd.DataFrame:
    regressors: dict[str, np.ndarray] = {}
    for name in graph.parents(target):
        column = read_column(name, table.values[name], graph.kinds[name])
        regressors |= dict(zip(column.regressor_names, column.regressors, strict=True))
    return pd.DataFrame(regressors, table.values.index, dtype=float)


def fit_predictor(graph: LearnedDag, table: Variables) -> dict[str, Any] | None:
    """Fits a linear or logistic model of the target in the columns' units, and scores its fit."""
    if table.target is None or graph.kinds[table.target] == "categorical":
        return None
    regressors = _parent_regressors(graph, table, table.target)
    X, y = regressors.to_numpy(), table.values[table.target].to_numpy()
    design = likelihoods.with_intercept(((X - X.mean(0)) / X.std(0)).T)
    binary = len(np.unique(y)) == 2
    positive = float(y.max()) if binary else None
    if binary:
        y = (y == positive).astype(int)
        fitted = likelihoods.fit("binary", design[:-1], y, tolerance=1e-11).parameters
    else:
        fitted = np.linalg.lstsq(design.T, y)[0]
    weights, linear = fitted[:-1] / X.std(0), fitted @ design
    outputs = np.column_stack([0 * linear, linear]) if binary else linear[:, None]
    task = Classification(2) if binary else Regression()
    domains = np.full(len(y), "all") if table.domains is None else table.domains
    return {
        "model": "logistic" if binary else "linear",
        "positive": positive,
        "intercept": float(fitted[-1] - weights @ X.mean(0)),
        "weights": dict(zip(regressors, weights.tolist(), strict=True)),
        "scores": {
            str(name): scores.with_intervals(task, outputs[domains == name], y[domains == name])
            for name in np.unique(domains)
        },
    }


def _invariance_summary(graph: LearnedDag, target: str) -> str:
    if (test := graph.invariance) is None:
        return "Without --domain, nothing tests whether these parents hold at another site."
    if test.p_value >= LEVEL:
        return f"Given them, {target} behaves alike in all domains (p = {test.p_value:.2g})."
    failed = f"They fail the invariance test (p = {test.p_value:.2g})"
    if test.passing is not None:
        return f"{failed}, but this set passes: {listed(test.passing) or 'no parents'}."
    return (
        f"{failed}, and no set of parents passes ({test.sets_tried:,} tried). That points to "
        "hidden causes or a shifted label: do not read these parents as the causes."
    )


def _formula(graph: LearnedDag, table: Variables, target: str, predictor: dict[str, Any]) -> str:
    """Writes the predictor as a formula, with enough digits that large offsets still cancel."""
    intercept, weights = predictor["intercept"], predictor["weights"]
    means = _parent_regressors(graph, table, target).mean()
    sizes = [abs(weight * means[name]) for name, weight in weights.items()]
    deviation = 1 if predictor["model"] == "logistic" else table.values[target].std()
    digits = digits_needed(max([abs(intercept), *sizes]), deviation, 4)
    terms = "".join(f" {weight:+.{digits}g}·{name}" for name, weight in weights.items())
    return f"{intercept:.{digits}g}{terms}"


def _interval(estimate: Estimate | None) -> str:
    return "" if estimate is None else "{:+.3g} ({:.3g} to {:.3g})".format(*estimate)


def _show_effects(graph: LearnedDag, outcome: str) -> None:
    print(f"\nEffects of one unit on {outcome}, if the graph is right, with 95% intervals:")
    rows = []
    for effect in graph.effects:
        levels = graph.levels.get(effect.cause)
        term = f"{effect.term}, against {levels[0]}" if levels else effect.term
        rows.append([term, _interval(effect.direct), _interval(effect.total)])
    show_table(["cause", "direct", "total"], rows, text_columns=1)
    if graph.mechanisms == "curves" or set(graph.scales.values()) - {"as given"}:
        print("Where a mechanism is curved, its effect is the slope of the best straight line.")


def show(graph: LearnedDag, table: Variables, target: str, predictor: Any) -> None:
    """Prints the target's parents, their invariance test, their effects and the predictor."""
    row = graph.names.index(target)
    print(f"\nParents of {target}: {', '.join(graph.parents(target)) or 'none'}")
    unsettled = (graph.adjacency != 0) & ~graph.settled
    if names := listed(graph.names[i] for i in np.flatnonzero(unsettled[row] | unsettled[:, row])):
        print(f"The data cannot settle whether these are its causes or its effects: {names}.")
    print(_invariance_summary(graph, target))
    if predictor is None:
        print("For effects and a predictor, make the target binary with --positive.")
        return
    outcome = f"logit({target})" if predictor["model"] == "logistic" else target
    if graph.effects:
        _show_effects(graph, outcome)
    formula = _formula(graph, table, target, predictor)
    print(f"\nPredictor, scored on its own rows: {outcome} = {formula}")
    show_scores(predictor["scores"], dict.fromkeys(predictor["scores"], "fitted"))
