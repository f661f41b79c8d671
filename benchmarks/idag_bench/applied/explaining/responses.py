"""The examples on which a run is explained, and its model's responses to them.

A response is a row of the model's outputs, followed by the values of the label's children.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from idag_bench.runs.folder import RunFolder
from idag_bench.runs.frozen import BATCH, cached_features, call, extract_features, pictures
from idag_bench.runs.trained_model import TrainedModel
from idag_bench.settings.model import ModelSettings
from idag_data import Dataset, Examples
from idag_data.dataset import Rows
from idag_data.pipeline.nested import NestedRows
from idag_data.pipeline.passes import as_floats, as_tree
from idag_jax import Algorithm, State
from idag_jax.training.evaluate import predict_all

Floats = NDArray[np.floating]
Indices = NDArray[np.integer]

_LARGEST_SMALL_PICTURE = 64 * 64 * 3
_MOST_VALUES = 2**23


def _respond(
    algorithm: Algorithm, num_children: int, scale: float, state: State, extractor: Any, x: Any
) -> Any:
    x = extractor(x) / scale if extractor else x
    outputs = algorithm.predict(state, x)
    if not (num_children and algorithm.children):
        return outputs
    return jnp.hstack([outputs, algorithm.children(state, x)[:, :num_children]])


class ExplainedModel:
    """Maps encoded inputs to responses, [rows, num_outputs + num_children].

    Attributes:
        is_costly: Whether one example takes so long that only a few can be tried.
        differentiable: The map from inputs to responses, as a pytree that holds the weights.
    """

    def __init__(self, trained: TrainedModel, folder: RunFolder, num_children: int) -> None:
        self.trained, self.folder, self.num_children = trained, folder, num_children
        self.classes, self.encoding = trained.classes, trained.preparation.encoding
        self.num_outputs = len(self.classes) or 1
        self.takes_pictures = len(self.encoding.shape) == 3
        is_large = self.takes_pictures and np.prod(self.encoding.shape) > _LARGEST_SMALL_PICTURE
        self.is_costly = bool(trained.config.frozen or is_large)
        scale = trained.preparation.feature_scale
        respond = functools.partial(_respond, trained._algorithm, num_children, scale)
        self.differentiable = jax.tree_util.Partial(respond, trained.state, trained._extractor)
        self._head = jax.tree_util.Partial(respond, trained.state, None)

    def _run_head(self, parts: Iterable[Any], size: int) -> Floats:
        """Returns the responses of all that follows any frozen backbone."""
        return predict_all(call, self._head, _batches(parts, size), least_rows=size).astype(float)

    def _from_features(self, features: Floats) -> Floats:
        return self._run_head([features / self.trained.preparation.feature_scale], 256)

    def __call__(self, parts: Iterable[Any]) -> Floats:
        """Returns the responses to several arrays or trees of inputs, concatenated."""
        size = BATCH if self.is_costly else 128
        if extractor := self.trained._extractor:
            return self._from_features(extract_features(extractor, _batches(parts, size), size))
        return self._run_head(parts, size)

    def respond_cached(self, parts: list[Rows]) -> Floats:
        """Returns the responses to a data set's rows, using the cache of frozen features."""
        size = self.folder.description().get("network_size", {})
        if not (backbone := ModelSettings.of(self.trained.config).sized(size).extractor):
            return self(map(as_inputs, parts))
        images = list(map(pictures, parts))
        features = cached_features(backbone, self.folder.weights, self.encoding.shape, images)
        return self._from_features(np.concatenate(features))

    def change(self, before: Floats, after: Floats) -> Floats:
        """Returns how far each row's prediction moves between two responses.

        That is the total variation distance between the class probabilities or, for regression,
        the absolute difference in standard deviations of the label.
        """
        before, after = before[..., : self.num_outputs], after[..., : self.num_outputs]
        if not self.classes:
            return np.abs(after - before)[..., 0]
        return np.abs(softmax(after, axis=-1) - softmax(before, axis=-1)).sum(-1) / 2


def _batches(parts: Iterable[Any], size: int) -> Iterable[Any]:
    for part in map(NestedRows, parts):
        yield from (part[start : start + size].tree for start in range(0, len(part), size))


def as_inputs(x: Rows) -> Any:
    """Reads encoded rows into the array or the tree that the model takes."""
    return as_tree(x) if isinstance(x, NestedRows) else as_floats(as_tree(x))


class DrawnExamples(NamedTuple):
    """The examples drawn from each domain. Their rows are numbered one domain after another."""

    by_domain: dict[str, Examples]
    """With their inputs encoded, and their classes numbered as the model's are."""
    y: NDArray[Any]
    domain: NDArray[np.str_]
    responses: Floats

    def inputs(self, rows: Indices) -> Any:
        """Reads the inputs of these rows, in this order."""
        parts, order, start = [], [], 0
        for examples in self.by_domain.values():
            if len(in_domain := np.flatnonzero((start <= rows) & (rows < start + len(examples)))):
                parts.append(as_inputs(examples.x[rows[in_domain] - start]))
                order += in_domain.tolist()
            start += len(examples)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[np.argsort(order)], *parts)

    def evenly_spaced(self, count: int) -> Indices:
        """Returns up to `count` rows, spread evenly over the domains."""
        return np.linspace(0, len(self.y) - 1, min(count, len(self.y))).round().astype(int)

    def balance_labels(self, rows: Indices, count: int) -> Indices:
        """Returns `count` of these rows: the first of each label, then the second, and so on."""
        rank_in_label = [np.sum(self.y[rows[:i]] == self.y[row]) for i, row in enumerate(rows)]
        return rows[np.argsort(rank_in_label, kind="stable")[:count]]


def draw_examples(model: ExplainedModel, dataset: Dataset, class_numbers: Indices) -> DrawnExamples:
    """Draws equally many examples from each domain, and the same ones every time."""
    total = int(np.clip(_MOST_VALUES // np.prod(model.encoding.shape), 128, 3000))
    if model.takes_pictures:
        total = min(total, 900)
    if model.is_costly:  # Only the children need many, and training has cached frozen features.
        total = 16 if not model.num_children else 240 if model.trained.config.frozen else 64
    by_domain, rng = {}, np.random.default_rng(0)
    for name, examples in list(dataset.domains.items())[:total]:
        part = examples.take(rng.permutation(len(examples))[: -(-total // len(dataset.domains))])
        y = class_numbers[part.y] if model.classes else part.y
        by_domain[name] = Examples(model.encoding(part.x), y, part.views, None, part.view_masks)
    return DrawnExamples(
        by_domain,
        np.concatenate([part.y for part in by_domain.values()]),
        np.repeat(list(by_domain), list(map(len, by_domain.values()))),
        model.respond_cached([part.x for part in by_domain.values()]),
    )
