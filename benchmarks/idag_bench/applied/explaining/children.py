"""What the data says about each child: its strength elsewhere, its columns and its two ends."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.applied.explaining.pixels import shown_examples
from idag_bench.applied.explaining.sample import Floats, Probe, Sample
from idag_bench.runs.children import child_name, leading_columns

_LEAST_ROWS = 30
_PICTURES_AT_AN_END = 8


def _targets(probe: Probe, sample: Sample) -> Floats:
    return np.eye(probe.outputs)[sample.y] if probe.model.classes else sample.y[:, None] * 1.0


def _regress(values: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Gives the slopes and the residuals of a regression with an intercept."""
    values, targets = values - values.mean(0), targets - targets.mean(0)
    slopes = np.linalg.lstsq(targets, values, rcond=1e-8)[0]
    return slopes, values - targets @ slopes


def _correlations(left: Floats, right: Floats, targets: Floats, domain: NDArray[Any]) -> Floats:
    """Gives [left, right] correlations, among examples of the same label and domain."""
    both = np.hstack([left, right], dtype=float)
    for name in np.unique(domain):
        both[domain == name] = _regress(both[domain == name], targets[domain == name])[1]
    both /= np.maximum(np.linalg.norm(both, axis=0), 1e-6)
    return both[:, : left.shape[1]].T @ both[:, left.shape[1] :]


def unseen_strengths(
    values: Floats, targets: Floats, domain: NDArray[Any], trained: dict[str, float]
) -> dict[str, float]:
    """Measures a child in the other domains, along the pattern that it has in the `trained` ones.

    That pattern fixes the sign, so nothing is measured if the rows have no training domain.
    """
    rows = {str(name): domain == name for name in dict.fromkeys(domain)}
    pattern = np.zeros(targets.shape[1])
    for name in (name for name in rows if name in trained):
        pattern += trained[name] * _regress(values[rows[name]], targets[rows[name]])[0]
    strengths = {}
    for name, own in rows.items():
        expected = targets[own] @ pattern
        if name not in trained and own.sum() >= _LEAST_ROWS and np.ptp(expected):
            noise = _regress(values[own], targets[own])[1].std()
            slope = _regress(values[own], expected[:, None])[0][0]
            strengths[name] = float(slope * expected.std() / max(noise, 1e-6))
    return strengths


def _end(sample: Sample, values: Floats) -> NDArray[np.integer]:
    """Picks from the tenth of the rows with the lowest values."""
    order = np.argsort(values)
    tail = order[: max(len(order) // 10, min(_PICTURES_AT_AN_END, -(-len(order) // 2)))]
    return sample.varied(tail, _PICTURES_AT_AN_END)


def child_loadings(probe: Probe, sample: Sample) -> Floats | None:
    """Gives a table's [features, children] correlations, given the label."""
    model = probe.model
    spec, columns = model.config.components.algorithm, model.preparation.encoding.features
    if not (columns and probe.children and spec.children):
        return None
    children, in_inputs = spec.children(model.state)
    if in_inputs and len(children.loadings) == len(columns):
        return np.asarray(children.loadings, float)[:, : probe.children]
    if not (values := sample.responses[:, probe.outputs :]).size:
        return None
    x = sample.inputs(np.arange(len(values)))
    return _correlations(x, values, _targets(probe, sample), sample.domain)


def measure_children(
    probe: Probe, sample: Sample, stored: list[dict[str, Any]], loadings: Floats | None
) -> list[dict[str, Any]]:
    """Adds to the run's own description of each child."""
    outputs, values = np.hsplit(sample.responses, [probe.outputs])
    if probe.model.classes:
        outputs = outputs - outputs.mean(1, keepdims=True)
    targets, features = _targets(probe, sample), probe.model.preparation.encoding.features
    follows = np.abs(_correlations(outputs, values, targets, sample.domain)).max(0)
    described = []
    for at, child in enumerate(stored):
        child = child | {"unseen_strengths": {}, "model_correlation": None, "ends": None}
        if loadings is not None:
            child["columns"] = leading_columns(loadings[:, at], features)
            child["name"] = child_name(at + 1, list(child["columns"]))
        if values.size:  # An algorithm may describe its children, and not compute them.
            own, trained = values[:, at], child["strengths"]
            child["unseen_strengths"] = unseen_strengths(own, targets, sample.domain, trained)
            child["model_correlation"] = float(follows[at]) if len(own) >= _LEAST_ROWS else None
            if probe.takes_pictures:
                child["ends"] = {
                    end: shown_examples(probe, sample, _end(sample, sign * own))
                    for end, sign in (("low", 1), ("high", -1))
                }
        described.append(child)
    return described
