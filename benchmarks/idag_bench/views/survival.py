"""Tests a view on frozen features: one that the label does not survive is no CIT."""

import dataclasses
from typing import Any

import numpy as np

from idag_data import Examples

LEAST_SURVIVAL = 0.5

_MOST_ROWS = 1500
_LEAST_ROWS = 60
_LEAST_SKILL = 0.2


def _skill(x: Any, views: Any, targets: Any) -> tuple[float, float]:
    """Fits one ridge regression to examples and views together, and scores each kind apart.

    The skill is the correlation of targets and predictions, for rows left out with their views.
    """
    both = np.stack([x, views]).astype(np.float64)
    both /= np.maximum(np.linalg.norm(both, axis=-1, keepdims=True), 1e-12)
    both -= both.mean(1, keepdims=True)
    predicted = np.zeros((2, *targets.shape))
    for fold in range(3):
        held = np.arange(len(x)) % 3 == fold
        own = np.concatenate(both[:, ~held])
        gram = own @ own.T
        ridge = np.trace(gram) / len(gram) + 1e-12
        duals = np.linalg.solve(gram + ridge * np.eye(len(gram)), np.tile(targets[~held], (2, 1)))
        predicted[:, held] = both[:, held] @ (own.T @ duals)
    sizes = np.linalg.norm(predicted, axis=(1, 2)) * np.linalg.norm(targets) + 1e-30
    return tuple(np.sum(predicted * targets, axis=(1, 2)) / sizes)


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
            plain, viewed = _skill(x, views, targets - targets.mean(0))
            found[name] = float(viewed / plain) if plain > _LEAST_SKILL else None
    return found


def failed(shares: dict[str, float | None]) -> list[str]:
    return [name for name, share in shares.items() if share is not None and share < LEAST_SURVIVAL]


def without(examples: Examples, names: list[str]) -> Examples:
    """Marks these views as absent, so that with none left RICE is ERM."""
    masks = {name: np.zeros(len(examples), bool) for name in names if name in examples.views}
    return dataclasses.replace(examples, view_masks={**examples.view_masks, **masks})
