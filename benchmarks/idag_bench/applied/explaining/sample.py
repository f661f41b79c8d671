"""The examples on which a run is explained, and the model's response to any inputs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from idag_bench.runs.folder import RunFolder
from idag_bench.runs.frozen import BATCH, cached_features, call, extracted, pictures
from idag_bench.runs.trained_model import TrainedModel
from idag_bench.settings.model import ModelSettings
from idag_data import Dataset, Examples
from idag_data.dataset import Rows
from idag_data.pipeline.nested import NestedRows
from idag_data.pipeline.passes import as_floats, as_tree
from idag_jax import Algorithm, State
from idag_jax.training.evaluate import predict_all

Floats = NDArray[np.floating]

_LARGEST_SMALL_PICTURE = 64 * 64 * 3
_MOST_VALUES = 2**23


def _respond(
    algorithm: Algorithm, count: int, scale: float, state: State, extractor: Any, x: Any
) -> Any:
    x = extractor(x) / scale if extractor else x
    outputs = algorithm.predict(state, x)
    if not (count and algorithm.children):
        return outputs
    return jnp.hstack([outputs, algorithm.children(state, x)[:, :count]])


@dataclass(frozen=True)
class Probe:
    """Maps encoded inputs to responses: the model's outputs, and then its children's values."""

    model: TrainedModel
    folder: RunFolder
    children: int

    @property
    def outputs(self) -> int:
        return len(self.model.classes) or 1

    @property
    def takes_pictures(self) -> bool:
        return len(self.model.preparation.encoding.shape) == 3

    @property
    def is_costly(self) -> bool:
        """Whether one example takes so long that only a few can be tried."""
        size = int(np.prod(self.model.preparation.encoding.shape))
        return self.model.config.frozen or (self.takes_pictures and size > _LARGEST_SMALL_PICTURE)

    @functools.cached_property
    def _function(self) -> Any:
        scale = self.model.preparation.feature_scale
        return functools.partial(_respond, self.model._algorithm, self.children, scale)

    @property
    def differentiable(self) -> Any:
        """The whole map, as a pytree that holds the weights."""
        return jax.tree_util.Partial(self._function, self.model.state, self.model._extractor)

    def _head(self, batches: Iterable[Any], size: int) -> Floats:
        head = jax.tree_util.Partial(self._function, self.model.state, None)
        return predict_all(call, head, batches, least_rows=size).astype(float)

    def _from_features(self, features: Floats) -> Floats:
        return self._head(_batches([features / self.model.preparation.feature_scale], 256), 256)

    def __call__(self, parts: Iterable[Any]) -> Floats:
        """Responds to one array or tree after another, and joins the rows."""
        size = BATCH if self.is_costly else 128
        if extractor := self.model._extractor:
            return self._from_features(extracted(extractor, _batches(parts, size), size))
        return self._head(_batches(parts, size), size)

    def stored(self, parts: list[Rows]) -> Floats:
        """Responds to a data set's own examples, whose frozen features may be in the cache."""
        size = self.folder.description().get("network_size", {})
        if not (backbone := ModelSettings.of(self.model.config).sized(size).extractor):
            return self(map(as_inputs, parts))
        shape, weights = self.model.preparation.encoding.shape, self.folder.weights
        features = cached_features(backbone, weights, shape, list(map(pictures, parts)))
        return self._from_features(np.concatenate(features))

    def change(self, before: Floats, after: Floats) -> Floats:
        """Gives for each row the probability that moves, or the target's move in deviations."""
        before, after = before[..., : self.outputs], after[..., : self.outputs]
        if not self.model.classes:
            return np.abs(after - before)[..., 0]
        return np.abs(softmax(after, axis=-1) - softmax(before, axis=-1)).sum(-1) / 2


def _batches(parts: Iterable[Any], size: int) -> Iterable[Any]:
    for part in map(NestedRows, parts):
        yield from (part[start : start + size].tree for start in range(0, len(part), size))


def as_inputs(x: Rows) -> Any:
    """Reads encoded rows into the array or the tree that the model takes."""
    return as_tree(x) if isinstance(x, NestedRows) else as_floats(as_tree(x))


class Sample(NamedTuple):
    """Holds some examples of each domain, one domain after another."""

    examples: dict[str, Examples]
    """With their inputs encoded, and their labels numbered as the model's are."""
    y: NDArray[Any]
    domain: NDArray[np.str_]
    responses: Floats

    def inputs(self, rows: NDArray[np.integer]) -> Any:
        """Reads these rows, in this order."""
        parts, order, start = [], [], 0
        for examples in self.examples.values():
            if len(own := np.flatnonzero((start <= rows) & (rows < start + len(examples)))):
                parts.append(as_inputs(examples.x[rows[own] - start]))
                order += own.tolist()
            start += len(examples)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[np.argsort(order)], *parts)

    def spread(self, count: int) -> NDArray[np.integer]:
        """Picks rows evenly over the domains."""
        return np.linspace(0, len(self.y) - 1, min(count, len(self.y))).round().astype(int)

    def varied(self, rows: NDArray[np.integer], count: int) -> NDArray[np.integer]:
        """Picks the first of these rows, with the labels taking turns."""
        turns = [np.sum(self.y[rows[:at]] == self.y[row]) for at, row in enumerate(rows)]
        return rows[np.argsort(turns, kind="stable")[:count]]


def draw_sample(probe: Probe, dataset: Dataset, class_numbers: NDArray[np.integer]) -> Sample:
    """Draws equally many examples from each domain, and the same ones every time."""
    encoding, rng = probe.model.preparation.encoding, np.random.default_rng(0)
    total = int(np.clip(_MOST_VALUES // np.prod(encoding.shape), 128, 3000))
    if probe.takes_pictures:
        total = min(total, 900)
    if probe.is_costly:  # Only the children need many, and training has cached frozen features.
        total = 16 if not probe.children else 240 if probe.model.config.frozen else 64
    examples = {}
    for name in list(dataset.domains)[:total]:
        whole = dataset.domains[name]
        own = whole.take(rng.permutation(len(whole))[: -(-total // len(dataset.domains))])
        y = class_numbers[own.y] if probe.model.classes else own.y
        examples[name] = Examples(encoding(own.x), y, own.views, None, own.view_masks)
    return Sample(
        examples,
        np.concatenate([each.y for each in examples.values()]),
        np.repeat(list(examples), list(map(len, examples.values()))),
        probe.stored([each.x for each in examples.values()]),
    )
