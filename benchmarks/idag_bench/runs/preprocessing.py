"""Encodes a split for training, and records what was fitted to do so."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_bench.runs.frozen import cached_features, pictures
from idag_bench.runs.views.rendered import list_drawn_views
from idag_bench.settings.config import DataSettings
from idag_bench.settings.model import BackboneSettings
from idag_bench.settings.parsing import class_numbers
from idag_bench.settings.view_names import Functions
from idag_data import Examples, InputError, Split
from idag_data.dataset import Rows
from idag_data.pipeline.encoding import Encoding
from idag_data.tables.formats import TableRows
from idag_data.tables.scale import clip_outliers, varies
from idag_jax import Classification, Regression
from idag_jax.core.tasks import Task

Frozen = tuple[BackboneSettings, Path]
"""A backbone that only gives features, and its weights."""


@dataclass(frozen=True)
class Preprocessing:
    """All that was fitted on the training split, apart from the model."""

    classes: tuple[str, ...]
    encoding: Encoding
    feature_scale: float = 1.0
    """Divides a frozen backbone's features."""
    class_weights: tuple[float, ...] | None = None
    class_shares: tuple[float, ...] = ()
    """The classes' shares in training, with the domains balanced and the classes weighted."""
    target_mean: float = 0.0
    target_spread: float = 1.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Preprocessing":
        fields = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        fields["encoding"] = Encoding.from_json(stored["encoding"])
        return cls(**fields)

    @property
    def task(self) -> Task:
        return (
            Classification(len(self.classes), self.class_weights) if self.classes else Regression()
        )

    def for_training(self, examples: Examples) -> Examples:
        """Returns the examples with a regression's targets standardised."""
        if self.classes:
            return examples
        y = (examples.y - self.target_mean) / self.target_spread
        return dataclasses.replace(examples, y=y.astype(np.float32))

    def in_units(self, outputs: Any) -> Any:
        """Undoes the target's standardisation; logits pass unchanged.

        NumPy outputs become float64 first, so that a target far from zero keeps its digits.
        """
        if self.classes:
            return outputs
        outputs = outputs.astype(np.float64) if isinstance(outputs, np.ndarray) else outputs
        return outputs * self.target_spread + self.target_mean


def _map_inputs(split: Split, function: Callable[[Rows], Rows]) -> Split:
    def apply(examples: Examples) -> Examples:
        x = function(examples.x)
        views = {look: function(view) for look, view in examples.views.items()}
        return dataclasses.replace(examples, x=x, views=views)

    return split.map(apply)


def _inputs(split: Split) -> list[Any]:
    """Lists all the inputs and stored views, in the order that `_map_inputs` visits them."""
    parts = (split.train, split.validation, split.test)
    return [x for part in parts for rows in part.values() for x in (rows.x, *rows.views.values())]


def _encoded(split: Split, encoding: Encoding) -> Split:
    """Encodes a table's domains in one call, as there may be thousands."""
    parts = _inputs(split)
    if not all(isinstance(x, TableRows) for x in parts):
        return _map_inputs(split, encoding)
    whole = np.asarray(encoding(TableRows(pd.concat(x.frame for x in parts))))
    encoded = iter(np.split(whole, np.cumsum(list(map(len, parts)))))
    return _map_inputs(split, lambda _: next(encoded))


def _frozen_features(
    frozen: Frozen, split: Split, shape: Sequence[int], functions: Functions, view_share: float
) -> tuple[Split, float]:
    """Replaces inputs and views with a frozen backbone's features, and returns their scale.

    The features are divided by that scale, their root mean square on the training part.
    """
    parts = list(map(pictures, _inputs(split)))
    drawn_views = list_drawn_views(functions, split, shape, view_share)
    parts += [view.pictures for view in drawn_views]
    features = iter(cached_features(*frozen, shape, parts))
    split = _map_inputs(split, lambda _: next(features))
    for view in drawn_views:
        examples = split.train[view.domain]
        filled = np.array(examples.x)
        filled[view.present] = next(features).reshape(-1, filled.shape[1])
        split.train[view.domain] = dataclasses.replace(
            examples,
            views={**examples.views, view.name: filled},
            view_masks={**examples.view_masks, view.name: view.present},
        )
    squares = [np.mean(np.asarray(examples.x) ** 2) for examples in split.train.values()]
    scale = float(np.sqrt(np.mean(squares))) or 1.0
    return _map_inputs(split, lambda x: np.asarray(x) / scale), scale


def _class_weights(config: DataSettings, classes: tuple[str, ...], shares: NDArray[Any]) -> Any:
    """Returns each class's weight, or None. The mean weight of a training example is 1."""
    if not config.class_weights:
        return None
    if [word.casefold() for word in config.class_weights] == ["balanced"]:
        weights = 1 / np.where(shares > 0, shares, 1)
    else:
        by_class = class_numbers(config.class_weights, classes, "--class-weights, if not balanced,")
        weights = np.array([by_class.get(name, 1.0) for name in classes])
    if not weights.all():
        raise InputError("A class's weight must be above 0.")
    return weights / (weights @ shares)


def _fit_labels(
    config: DataSettings, classes: tuple[str, ...], split: Split, robust: bool
) -> dict[str, Any]:
    """Returns the fields of `Preprocessing` that describe the labels."""
    labels = [examples.y for examples in split.train.values()]
    pooled = np.concatenate(labels)
    if not varies(pooled):
        only = classes[pooled[0]] if classes else pooled[0]
        raise InputError(
            f"Every training example has the label {only}, so there is nothing to learn."
        )
    if not classes:
        pooled = clip_outliers(pooled) if robust else pooled
        return {"target_mean": float(pooled.mean()), "target_spread": float(pooled.std())}
    shares = np.mean([np.bincount(y, minlength=len(classes)) / len(y) for y in labels], axis=0)
    weights = _class_weights(config, classes, shares)
    if weights is None:
        return {"class_shares": tuple(shares)}
    return {"class_shares": tuple(shares * weights), "class_weights": tuple(weights)}


def preprocess(
    config: DataSettings,
    classes: tuple[str, ...],
    split: Split,
    encoding: Encoding,
    frozen: Frozen | None,
    functions: Functions,
    robust: bool = False,
) -> tuple[Preprocessing, Split]:
    """Fits the rest of the preprocessing on the training part, and encodes all three parts."""
    labels = _fit_labels(config, classes, split, robust)
    split, scale = _encoded(split, encoding), 1.0
    if frozen:
        split, scale = _frozen_features(frozen, split, encoding.shape, functions, config.view_share)
    return Preprocessing(classes, encoding, scale, **labels), split
