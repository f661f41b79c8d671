"""Training batches from image files, through tf.data.

Pillow decodes, because TensorFlow's decoders refuse some formats and misread rotation, palettes
and transparency. It does so in tf.data's threads, and releases the GIL to decode and to resize.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from idag_data.cores import usable_cores
from idag_data.dataset import Examples
from idag_data.errors import InputError
from idag_data.images import augment
from idag_data.images.files import ImageFiles, open_image, pixel_view
from idag_data.pipeline.order import ROUNDS, Order
from idag_data.pipeline.passes import Batch
from idag_data.pipeline.runtime import LAST_STEP, python_stage, tensorflow, traced
from idag_data.pipeline.views import view_mask, with_views

_MOST_THREADS = 32
_BATCHES_AHEAD = 2
_LARGEST_EPOCH_HELD = 2**13


def _shuffled_rows(order: Order, domain: int, step: Any) -> Any:
    """Returns one domain's rows for a step, as `Order.rows` does, in memory that has a bound.

    TensorFlow's shuffle holds no epoch, but enciphers 65,536 / size numbers for each row that it
    returns. So a small domain's epochs are computed whole.
    """
    tf, size = tensorflow(), order.sizes[domain]
    places = np.arange(order.batch_size, dtype=np.int64)[order.own]

    def from_whole_epochs(step: np.int64) -> NDArray[np.intp]:
        return order.of_domain(domain, step * order.batch_size + places[None])[0]

    if size <= _LARGEST_EPOCH_HELD:
        return python_stage(from_whole_epochs, tf.TensorSpec(places.shape, tf.int64))(step)
    positions = step * order.batch_size + places
    seed, number = (np.full_like(places, each) for each in (order.seed % 2**32, domain))
    keys = tf.stack([seed, number, positions // size], axis=1)
    rows = tf.random_index_shuffle(positions % size, keys, np.int64(size - 1), rounds=ROUNDS)
    return tf.ensure_shape(rows, places.shape)


def _picture(files: ImageFiles, row: int, size: int, draws: NDArray[Any]) -> NDArray[np.uint8]:
    image = open_image(files.paths[row], size, files.ranges)
    if not len(draws):
        return pixel_view(image.resize((size, size), Image.Resampling.BILINEAR))
    return augment.augmented(image, size, draws)


class ImageBatches:
    """Builds the pipeline: step → rows and random draws → pixels, in parallel → batch."""

    def __init__(
        self,
        domains: Sequence[Examples],
        order: Order,
        num_views: int,
        augmented: bool,
        as_bytes: bool,
    ) -> None:
        self._domains, self._order, self._num_views = domains, order, num_views
        self._as_bytes = as_bytes
        files = [cast(list[ImageFiles], with_views(each, num_views)) for each in domains]
        self._files = files
        self._labels = [np.asarray(examples.y) for examples in domains]
        self._size = files[0][0].size
        self._pixels_shape = (len(domains), 1 + num_views, self._size, self._size, 3)
        self._num_draws = (augment.CROP_DRAWS + augment.COLOUR_DRAWS) * augmented
        self._host_draws = min(augment.CROP_DRAWS, self._num_draws) if as_bytes else self._num_draws

    def _describe(self, step: int, rows: NDArray[np.int64]) -> Batch:
        """Returns all of a batch but its pixels."""
        rng = np.random.default_rng([self._order.seed % 2**64, int(step)])
        shape = (self._order.batch_size, len(self._domains), self._num_draws)
        labels = [y[own] for y, own in zip(self._labels, rows.T, strict=True)]
        batch = {"draws": rng.random(shape, np.float32)[self._order.own], "y": np.stack(labels, 1)}
        if self._num_views:
            pairs = zip(self._domains, rows.T, strict=True)
            masks = [view_mask(examples, self._num_views, own) for examples, own in pairs]
            batch["view_mask"] = np.stack(masks, 1)
        return batch

    def _decode(self, rows: NDArray[np.int64], draws: NDArray[np.float32]) -> Batch:
        """Reads one example of each domain, with its views.

        A fault is returned, since raised it would be buried in TensorFlow's own error.
        """
        pixels = np.empty(self._pixels_shape, np.uint8)
        try:
            for domain, row in enumerate(rows.tolist()):
                own_draws = draws[domain, : self._host_draws]
                for view, files in enumerate(self._files[domain]):
                    picture = _picture(files, row, self._size, own_draws)
                    for channel in range(3):  # NumPy is slow at a strided copy of triples.
                        pixels[domain, view, ..., channel] = picture[..., channel]
        except InputError as error:
            fault = f"An image has become unreadable: {error}"
            return {"pixels": pixels, "fault": fault.encode(errors="backslashreplace")}
        return {"pixels": pixels, "fault": b""}

    def _finish(self, example: Batch) -> Batch:
        tf, draws = tensorflow(), example.pop("draws")
        if self._as_bytes:
            return example | ({"jitter": draws[:, self._host_draws :]} if self._num_draws else {})
        images = tf.cast(example.pop("pixels"), tf.float32) * np.float32(1 / 255)
        return example | {"x": images[:, 0]} | ({"views": images[:, 1:]} if self._num_views else {})

    def _with_faults(self, start_step: int) -> Any:
        tf, order = tensorflow(), self._order
        own_size = len(range(order.batch_size)[order.own])
        like = self._describe(0, np.zeros((own_size, len(self._domains)), np.int64))
        describe = python_stage(
            self._describe, {name: tf.TensorSpec(a.shape, a.dtype) for name, a in like.items()}
        )
        pixels, fault = tf.TensorSpec(self._pixels_shape, tf.uint8), tf.TensorSpec((), tf.string)
        decode = python_stage(self._decode, {"pixels": pixels, "fault": fault})

        def plan(step: Any) -> tuple[Any, Batch]:
            rows = tf.stack([_shuffled_rows(order, d, step) for d in range(len(order.sizes))], 1)
            return rows, describe(step, rows)

        def read(rows: Any, example: Batch) -> Batch:
            return self._finish(example | decode(rows, example["draws"]))

        threads = min(usable_cores() + 1, _MOST_THREADS)  # One is spare, for waits on the disk.
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        options.threading.max_intra_op_parallelism = 1
        options.autotune.enabled = False
        plans = tf.data.Dataset.range(start_step, LAST_STEP).map(traced(plan)).unbatch()
        examples = plans.map(traced(read), threads, deterministic=True)
        batches = examples.batch(own_size, drop_remainder=True)
        return batches.prefetch(_BATCHES_AHEAD).with_options(options)

    def iterator(self, start_step: int = 0) -> Iterator[Batch]:
        for batch in self._with_faults(start_step):
            for fault in filter(None, batch.pop("fault").numpy()):
                raise InputError(fault.decode())
            yield {name: tensor.numpy() for name, tensor in batch.items()}

    def dataset(self, start_step: int) -> Any:
        tf = tensorflow()

        def checked(batch: Batch) -> Batch:
            faults = batch.pop("fault")
            fault = faults[tf.argmax(tf.strings.length(faults))]
            with tf.control_dependencies([tf.Assert(fault == b"", [fault])]):
                return tf.nest.map_structure(tf.identity, batch)

        return self._with_faults(start_step).map(traced(checked))
