"""Tests a view on frozen features: one that the label does not survive is no CIT."""

import dataclasses
from typing import Any

import numpy as np

from idag_bench.runs.views.prompts import unit_length
from idag_data import Examples

LEAST_SURVIVAL = 0.6

_MOST_ROWS = 1000
_LEAST_ROWS = 60
_LEAST_SKILL = 0.2


def _skill(kinds: list[Any], targets: Any) -> float:
    """Fits one ridge regression to all the kinds of features, and scores it on the last kind.

    The skill is the correlation of targets and predictions, for rows that were left out.
    """
    x = unit_length(np.stack(kinds).astype(np.float32))
    x -= x.mean(1, keepdims=True)
    predicted = np.zeros(targets.shape)
    for fold in range(3):
        held = np.arange(len(targets)) % 3 == fold
        own = np.concatenate(x[:, ~held])
        gram = own @ own.T
        gram[np.diag_indices_from(gram)] += np.trace(gram) / len(gram) + 1e-9
        duals = np.linalg.solve(gram, np.tile(targets[~held], (len(x), 1)))
        predicted[held] = x[-1, held] @ (own.T @ duals)
    sizes = np.linalg.norm(predicted) * np.linalg.norm(targets) + 1e-30
    return float(np.sum(predicted * targets) / sizes)


def survival(train: dict[str, Examples], is_classification: bool) -> dict[str, float | None]:
    """By view, how well the label can be read from it, as a share of how well from the example.

    It is None where there are too few views, or the examples themselves show too little.
    """
    found: dict[str, float | None] = {}
    for name in dict.fromkeys(name for each in train.values() for name in each.views):
        parts = [
            each.take(np.flatnonzero(each.view_masks.get(name, np.ones(len(each)))))
            for each in train.values()
            if name in each.views
        ]
        y = np.concatenate([each.y for each in parts])
        rows, found[name] = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS], None
        if len(rows) >= _LEAST_ROWS:
            x = np.concatenate([each.x for each in parts])[rows]
            views = np.concatenate([each.views[name] for each in parts])[rows]
            targets = y[rows, None] == np.unique(y) if is_classification else y[rows, None]
            targets = targets - targets.mean(0)
            if (plain := _skill([x], targets)) > _LEAST_SKILL:
                found[name] = _skill([x, views], targets) / plain
    return found


def failed(shares: dict[str, float | None]) -> list[str]:
    return [name for name, share in shares.items() if share is not None and share < LEAST_SURVIVAL]


def without(examples: Examples, names: list[str]) -> Examples:
    """Marks these views as absent, so that with none left RICE is ERM."""
    masks = {name: np.zeros(len(examples), bool) for name in names if name in examples.views}
    return dataclasses.replace(examples, view_masks={**examples.view_masks, **masks})
