"""From examples to batches. Training batches come through tf.data."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data import augment
from idag_data.dataset import Examples, Rows
from idag_data.errors import InputError
from idag_data.images import ImageFiles, open_image, resized
from idag_data.tables.source import TableRows

Batch = dict[str, Any]

_VALUES_IN_AN_EVALUATION_BATCH = 16 * 224 * 224 * 3
_MOST_ROWS_IN_AN_EVALUATION_BATCH = 256


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, imported at first use because that takes seconds, and kept off the GPUs."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # Importing JAX sets it to 1.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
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


def _array_reader(examples: Examples, num_views: int) -> Callable[[Any], Batch]:
    tf = tensorflow()
    arrays = map(_array, [examples.x, *(examples.views.values() if num_views else ())])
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


def _map(dataset: Any, function: Callable[..., Any]) -> Any:
    tf = tensorflow()
    return dataset.map(tf.autograph.experimental.do_not_convert(function), tf.data.AUTOTUNE)


def _array_stream(domains: list[Examples], num_views: int) -> Callable[[Any], Any]:
    tf = tensorflow()
    readers = [_array_reader(examples, num_views) for examples in domains]

    def gather(step: Any, rows: Any) -> Batch:
        parts = [read(rows[:, domain]) for domain, read in enumerate(readers)]
        return {name: tf.stack([part[name] for part in parts], axis=1) for name in parts[0]}

    return lambda steps: _map(steps, gather)


def _image_stream(
    domains: list[Examples], batch_size: int, seed: int, augmented: bool
) -> Callable[[Any], Any]:
    """Pillow decodes, because TensorFlow's decoder misreads rotation, palettes and transparency."""
    tf = tensorflow()
    files: list[Any] = [examples.x for examples in domains]
    paths, size = np.concatenate([each.paths for each in files]), files[0].size
    labels = tf.constant(np.concatenate([examples.y for examples in domains]))
    offsets = np.cumsum([0, *map(len, files)])[:-1]
    count = batch_size * len(domains)

    def deal(step: Any, rows: Any) -> tuple[Any, Any]:
        shape = [count, augment.CROP_DRAWS + augment.COLOUR_DRAWS]
        draws = tf.random.stateless_uniform(shape, [tf.constant(seed, tf.int64), step])
        return tf.reshape(rows + offsets, [count]), draws

    def decode(row: int, draws: NDArray[np.floating]) -> tuple[NDArray[np.uint8], str]:
        try:
            if augmented:
                return augment.read_cropped(paths[row], size, draws), ""
            return resized(open_image(paths[row], size), size, size), ""
        except InputError as error:  # Raised here, it would come out buried in TensorFlow's own.
            return np.zeros((size, size, 3), np.uint8), str(error)

    def read(row: Any, draws: Any) -> Batch:
        crop, colour = draws[: augment.CROP_DRAWS], draws[augment.CROP_DRAWS :]
        pixels, problem = tf.numpy_function(decode, [row, crop], (tf.uint8, tf.string))
        x = tf.cast(tf.ensure_shape(pixels, (size, size, 3)), tf.float32) * _scale(np.uint8())
        x = augment.flip_and_jitter(tf, x, colour) if augmented else x
        return {"x": x, "y": tf.gather(labels, row), "problem": problem}

    def unflatten(batch: Batch) -> Batch:
        shape = (batch_size, len(domains))
        return batch | {k: tf.reshape(batch[k], shape + batch[k].shape[1:]) for k in ("x", "y")}

    return lambda steps: _map(_map(steps, deal).unbatch(), read).batch(count).map(unflatten)


def _checked(batch: Batch) -> Batch:
    for problem in filter(None, batch.pop("problem", ())):
        raise InputError(f"An image has become unreadable: {problem.decode()}")
    return batch


def training_batches(
    domains: Mapping[str, Examples],
    batch_size: int,
    *,
    seed: int = 0,
    views: bool = False,
    augmented: bool = True,
) -> Callable[[int], Iterator[Batch]]:
    """A function from a first step to an endless stream of [batch_size, domain, ...] batches.

    Every domain gives `batch_size` examples to every batch, and each of its examples once an epoch.
    A batch depends on the seed and the step alone, so the stream starts anywhere at once. With
    `views`, batches also carry the examples' `views` and `view_mask`. Image files are streamed from
    disk and `augmented`; arrays are used as they are.
    """
    tf = tensorflow()
    parts = list(domains.values())
    if isinstance(parts[0].x, ImageFiles):
        stream = _image_stream(parts, batch_size, seed, augmented)
    else:
        stream = _array_stream(parts, max(len(part.views) for part in parts) if views else 0)

    def rows_at(step: Any) -> tuple[Any, Any]:
        rows = [_rows_at(step, len(part), batch_size, seed, i) for i, part in enumerate(parts)]
        return step, tf.stack(rows, axis=1)

    def batches(start_step: int = 0) -> Iterator[Batch]:
        steps = _map(tf.data.Dataset.range(start_step, 2**40), rows_at)
        return map(_checked, stream(steps).prefetch(2).as_numpy_iterator())

    return batches


def _array(x: Rows) -> NDArray[Any]:
    if isinstance(x, TableRows):
        raise InputError("A table must be encoded first: see idag_data.fit_encoding.")
    return x.pixels() if isinstance(x, ImageFiles) else np.asarray(x)


def _fitting_rows(x: Rows) -> int:
    fitting = _VALUES_IN_AN_EVALUATION_BATCH // max(_array(x[:1]).size, 1)
    return min(max(fitting, 1), _MOST_ROWS_IN_AN_EVALUATION_BATCH)


def input_batches(x: Rows, batch_size: int | None = None) -> Iterator[NDArray[np.float32]]:
    """Every input once, in order and unaugmented. By default, large inputs come a few at a time."""
    batch_size = batch_size or _fitting_rows(x)
    for start in range(0, len(x), batch_size):
        values = _array(x[start : start + batch_size])
        yield values.astype(np.float32) * _scale(values)


def evaluation_batches(examples: Examples, batch_size: int | None = None) -> Iterator[Batch]:
    """`input_batches` with their labels, as [rows, ...] arrays. The last batch may be short."""
    start = 0
    for x in input_batches(examples.x, batch_size):
        yield {"x": x, "y": examples.y[start : start + len(x)]}
        start += len(x)


def full_pass(domains: Mapping[str, Examples], multiple_of: int = 1) -> Iterator[Batch]:
    """Every example once and unaugmented, as [batch, domain, ...] batches with a `mask`."""
    parts = list(domains.values())
    size = max(_fitting_rows(parts[0].x) // multiple_of, 1) * multiple_of
    for own in itertools.zip_longest(*(evaluation_batches(part, size) for part in parts)):
        like = next(filter(None, own))
        shape = (size, len(parts))
        batch = {name: np.zeros(shape + like[name].shape[1:], like[name].dtype) for name in like}
        batch["mask"] = np.zeros(shape, bool)
        for domain, part in enumerate(own):
            for name, values in (part | {"mask": np.ones(len(part["y"]))}).items() if part else ():
                batch[name][: len(values), domain] = values
        yield batch
