"""Tests on frozen features whether a view keeps the label. One that does not is no CIT."""

import dataclasses
from typing import Any

import numpy as np

from idag_bench.runs.views.prompts import unit_length
from idag_data import Examples

LEAST_SURVIVAL = 0.6
LEAST_WHEN_FINE_TUNING = 0.4  # A backbone that trains can learn to read a view.

_MOST_ROWS = 1000
_LEAST_ROWS = 60
_LEAST_SKILL = 0.2


def _skill(feature_sets: list[Any], targets: Any) -> float:
    """Fits one ridge regression to several sets of features, and scores it on the last set.

    The score is the correlation of the targets with 3-fold cross-validated predictions.
    """
    x = unit_length(np.stack(feature_sets).astype(np.float32))
    x -= x.mean(1, keepdims=True)
    predicted = np.zeros(targets.shape)
    for fold in range(3):
        held = np.arange(len(targets)) % 3 == fold
        training = np.concatenate(x[:, ~held])
        gram = training @ training.T
        gram[np.diag_indices_from(gram)] += np.trace(gram) / len(gram) + 1e-9
        duals = np.linalg.solve(gram, np.tile(targets[~held], (len(x), 1)))
        predicted[held] = x[-1, held] @ (training.T @ duals)
    sizes = np.linalg.norm(predicted) * np.linalg.norm(targets) + 1e-30
    return float(np.sum(predicted * targets) / sizes)


def survival(train: dict[str, Examples], is_classification: bool) -> dict[str, float | None]:
    """Returns, for each view, how well it predicts the label relative to the example itself.

    It is None where there are too few views, or the examples themselves predict too little.
    """
    shares: dict[str, float | None] = {}
    for name in dict.fromkeys(name for examples in train.values() for name in examples.views):
        parts = [
            examples.take(np.flatnonzero(examples.view_masks.get(name, np.ones(len(examples)))))
            for examples in train.values()
            if name in examples.views
        ]
        y = np.concatenate([examples.y for examples in parts])
        rows, shares[name] = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS], None
        if len(rows) >= _LEAST_ROWS:
            x = np.concatenate([examples.x for examples in parts])[rows]
            views = np.concatenate([examples.views[name] for examples in parts])[rows]
            targets = y[rows, None] == np.unique(y) if is_classification else y[rows, None]
            targets = targets - targets.mean(0)
            if (plain := _skill([x], targets)) > _LEAST_SKILL:
                shares[name] = _skill([x, views], targets) / plain
    return shares


def failed_views(shares: dict[str, float | None], least: float = LEAST_SURVIVAL) -> list[str]:
    """Names the views that keep too little of the label."""
    return [name for name, share in shares.items() if share is not None and share < least]


def without_views_named(examples: Examples, names: list[str]) -> Examples:
    """Marks these views as absent, so that with none left RICE is ERM."""
    masks = {name: np.zeros(len(examples), bool) for name in names if name in examples.views}
    return dataclasses.replace(examples, view_masks={**examples.view_masks, **masks})
