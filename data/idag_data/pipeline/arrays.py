"""Training batches from arrays in memory, gathered many steps at a time."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Examples
from idag_data.pipeline.nested import NestedRows, leaves, map_leaves, with_tuples
from idag_data.pipeline.order import Order
from idag_data.pipeline.passes import Batch, as_array, as_floats, as_tree
from idag_data.pipeline.runtime import LAST_STEP, python_stage, tensorflow

_VALUES_PER_BLOCK = 2**21
_MAX_STEPS_PER_BLOCK = 50


def _stacked(trees: Sequence[Any]) -> Any:
    return map_leaves(lambda *arrays: np.stack(arrays, axis=2), *trees)


class ArrayBatches:
    """Produces the same batches as a NumPy iterator, without TensorFlow, or as a dataset."""

    def __init__(self, domains: Sequence[Examples], order: Order, num_views: int) -> None:
        self._domains, self._order, self._num_views = domains, order, num_views
        nested = isinstance(domains[0].x, NestedRows)
        self._convert = np.asarray if nested else as_floats
        self._inputs = [
            [(as_tree if nested else as_array)(x) for x in examples.inputs_and_views(num_views)]
            for examples in domains
        ]
        self._labels = [np.asarray(examples.y) for examples in domains]
        values = sum(leaf[:1].size for leaf in leaves(self._inputs)) * order.batch_size
        self._steps = min(max(_VALUES_PER_BLOCK // max(values, 1), 1), _MAX_STEPS_PER_BLOCK)

    def _read(self, domain: int, rows: NDArray[np.intp]) -> Batch:
        x, *views = map_leaves(lambda leaf: self._convert(leaf[rows]), self._inputs[domain])
        batch = {"x": x, "y": self._labels[domain][rows]}
        if views:
            present = self._domains[domain].views_present(self._num_views, rows)
            batch |= {"views": _stacked(views), "view_mask": present}
        return batch

    def _block(self, first_step: int) -> Batch:
        """Gathers several batches, as [steps, batch, domain, ...]."""
        rows = self._order.rows(int(first_step), self._steps)
        return _stacked([self._read(d, rows[..., d]) for d in range(len(self._domains))])

    def iterator(self, start_step: int = 0) -> Iterator[Batch]:
        for block in map(self._block, itertools.count(start_step, self._steps)):
            for step in range(self._steps):
                yield map_leaves(operator.itemgetter(step), block)

    def dataset(self, start_step: int) -> Any:
        tf = tensorflow()
        specs = map_leaves(lambda a: tf.TensorSpec(a.shape, a.dtype), self._block(start_step))
        first_steps = tf.data.Dataset.range(start_step, LAST_STEP, self._steps)
        blocks = first_steps.map(python_stage(self._block, with_tuples(specs)))
        return blocks.prefetch(2).unbatch()
