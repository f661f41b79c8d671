"""Measures each child of the label: its strength in new domains, its columns and its extremes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.applied.explaining.pixels import describe_pictures
from idag_bench.applied.explaining.responses import DrawnExamples, ExplainedModel, Floats, Indices
from idag_bench.runs.children import child_name, leading_columns

_LEAST_ROWS = 30
_PICTURES_AT_AN_END = 8


def _targets(model: ExplainedModel, drawn: DrawnExamples) -> Floats:
    """Returns the labels as regressors: one-hot for classes, and otherwise one column."""
    return np.eye(model.num_outputs)[drawn.y] if model.classes else drawn.y[:, None] * 1.0


def _regress(values: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Returns the slopes and the residuals of a regression with an intercept."""
    values, targets = values - values.mean(0), targets - targets.mean(0)
    slopes = np.linalg.lstsq(targets, values, rcond=1e-8)[0]
    return slopes, values - targets @ slopes


def _correlations(left: Floats, right: Floats, targets: Floats, domain: NDArray[Any]) -> Floats:
    """Returns the partial correlations, [left, right], given the label and the domain."""
    both = np.hstack([left, right], dtype=float)
    for name in np.unique(domain):
        both[domain == name] = _regress(both[domain == name], targets[domain == name])[1]
    both /= np.maximum(np.linalg.norm(both, axis=0), 1e-6)
    return both[:, : left.shape[1]].T @ both[:, left.shape[1] :]


def unseen_strengths(
    values: Floats, targets: Floats, domain: NDArray[Any], trained: dict[str, float]
) -> dict[str, float]:
    """Returns a child's strength in each domain that the run did not train on.

    `trained` has its strength in each training domain. How the child depends on the label there
    fixes the sign, so nothing is measured unless some rows are from a training domain.
    """
    rows = {str(name): domain == name for name in dict.fromkeys(domain)}
    pattern = np.zeros(targets.shape[1])
    for name in (name for name in rows if name in trained):
        pattern += trained[name] * _regress(values[rows[name]], targets[rows[name]])[0]
    strengths = {}
    for name, in_domain in rows.items():
        expected = targets[in_domain] @ pattern
        if name not in trained and in_domain.sum() >= _LEAST_ROWS and np.ptp(expected):
            noise = _regress(values[in_domain], targets[in_domain])[1].std()
            slope = _regress(values[in_domain], expected[:, None])[0][0]
            strengths[name] = float(slope * expected.std() / max(noise, 1e-6))
    return strengths


def _lowest_rows(drawn: DrawnExamples, values: Floats) -> Indices:
    """Returns a few rows from the tenth with the lowest values, balanced by label."""
    order = np.argsort(values)
    tail = order[: max(len(order) // 10, min(_PICTURES_AT_AN_END, -(-len(order) // 2)))]
    return drawn.balance_labels(tail, _PICTURES_AT_AN_END)


def child_loadings(model: ExplainedModel, drawn: DrawnExamples) -> Floats | None:
    """Returns a table's correlations, [features, children], given the label, if it has children."""
    spec, columns = model.trained.config.components.algorithm, model.encoding.features
    if not (columns and model.num_children and spec.children):
        return None
    children, in_inputs = spec.children(model.trained.state)
    if in_inputs and len(children.loadings) == len(columns):
        return np.asarray(children.loadings, float)[:, : model.num_children]
    if not (values := drawn.responses[:, model.num_outputs :]).size:
        return None
    x = drawn.inputs(np.arange(len(values)))
    return _correlations(x, values, _targets(model, drawn), drawn.domain)


def measure_children(
    model: ExplainedModel,
    drawn: DrawnExamples,
    stored: list[dict[str, Any]],
    loadings: Floats | None,
) -> list[dict[str, Any]]:
    """Returns the run's `stored` description of each child, with what the examples show added."""
    outputs, values = np.hsplit(drawn.responses, [model.num_outputs])
    if model.classes:
        outputs = outputs - outputs.mean(1, keepdims=True)
    targets, features = _targets(model, drawn), model.encoding.features
    correlations = np.abs(_correlations(outputs, values, targets, drawn.domain)).max(0).tolist()
    described = []
    for i, child in enumerate(stored):
        child = child | {"unseen_strengths": {}, "model_correlation": None, "ends": None}
        if loadings is not None:
            child["columns"] = leading_columns(loadings[:, i], features)
            child["name"] = child_name(i + 1, list(child["columns"]))
        if values.size:  # An algorithm may describe its children, and not compute them.
            value, trained = values[:, i], child["strengths"]
            child["unseen_strengths"] = unseen_strengths(value, targets, drawn.domain, trained)
            child["model_correlation"] = correlations[i] if len(value) >= _LEAST_ROWS else None
            if model.takes_pictures:
                child["ends"] = {
                    end: describe_pictures(model, drawn, _lowest_rows(drawn, sign * value))
                    for end, sign in (("low", 1), ("high", -1))
                }
        described.append(child)
    return described
