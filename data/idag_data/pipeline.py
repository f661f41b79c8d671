"""From examples to batches. Training batches come through tf.data."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from idag_data.dataset import Examples

Batch = dict[str, Any]


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, imported at first use because that takes seconds, and kept off the GPUs."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    return tf


def _scale(x: Any) -> np.float32:
    return np.float32(1 / 255 if x.dtype == np.uint8 else 1)


def _rows_at(step: Any, size: int, batch_size: int, seed: int, domain: int) -> Any:
    """A step's rows in an endless run of shuffled epochs, computed without the steps before it."""
    tf = tensorflow()
    positions = step * batch_size + tf.range(batch_size, dtype=tf.int64)
    epochs = positions // size
    seeds = tf.stack([tf.zeros_like(epochs) + seed, tf.zeros_like(epochs) + domain, epochs], axis=1)
    last = tf.constant(size - 1, tf.int64)
    return tf.random_index_shuffle(index=positions % size, seed=seeds, max_index=last, rounds=8)


def _reader(examples: Examples, num_views: int) -> Callable[[Any], Batch]:
    tf = tensorflow()
    arrays = [examples.x, *(examples.views.values() if num_views else ())]
    tensors = [(tf.constant(array), _scale(array)) for array in arrays]
    labels = tf.constant(examples.y)

    def read(rows: Any) -> Batch:
        x, *views = (tf.cast(tf.gather(all_, rows), tf.float32) * scale for all_, scale in tensors)
        batch = {"x": x, "y": tf.gather(labels, rows)}
        if num_views:
            batch["views"] = tf.stack(views + [x] * (num_views - len(views)), axis=1)
            batch["view_mask"] = tf.tile([tf.range(num_views) < len(views)], [tf.size(rows), 1])
        return batch

    return read


def training_batches(
    domains: Mapping[str, Examples], batch_size: int, *, seed: int = 0, views: bool = False
) -> Callable[[int], Iterator[Batch]]:
    """A function from a first step to an endless stream of [batch_size, domain, ...] batches.

    Every domain gives `batch_size` examples to every batch, and each of its examples once an epoch.
    A batch depends on the seed and the step alone, so the stream starts anywhere at once. With
    `views`, batches also carry the examples' `views` and `view_mask`.
    """
    tf = tensorflow()
    num_views = max(len(examples.views) for examples in domains.values()) if views else 0
    readers = [(_reader(examples, num_views), len(examples)) for examples in domains.values()]

    def batch_at(step: Any) -> Batch:
        parts = [
            read(_rows_at(step, size, batch_size, seed, domain))
            for domain, (read, size) in enumerate(readers)
        ]
        return {name: tf.stack([part[name] for part in parts], axis=1) for name in parts[0]}

    def batches(start_step: int = 0) -> Iterator[Batch]:
        steps = tf.data.Dataset.range(start_step, 2**40)
        mapped = steps.map(tf.autograph.experimental.do_not_convert(batch_at), tf.data.AUTOTUNE)
        return mapped.prefetch(2).as_numpy_iterator()

    return batches


def evaluation_batches(examples: Examples, batch_size: int = 256) -> Iterator[Batch]:
    """Every example once, in order, as [rows, ...] arrays. The last batch may be short."""
    for start in range(0, len(examples), batch_size):
        rows = slice(start, start + batch_size)
        x = examples.x[rows]
        yield {"x": x.astype(np.float32) * _scale(x), "y": examples.y[rows]}
