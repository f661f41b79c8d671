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
from idag_data.images.decoding import open_image, pixel_view
from idag_data.images.files import ImageFiles
from idag_data.pipeline.order import ROUNDS, Order
from idag_data.pipeline.passes import Batch
from idag_data.pipeline.runtime import LAST_STEP, python_stage, tensorflow, traced

_MAX_THREADS = 32
_PREFETCHED_BATCHES = 2
_MAX_PRECOMPUTED_EPOCH = 2**13


def _shuffled_rows(order: Order, domain: int, step: Any) -> Any:
    """Returns one domain's rows for a step, as `Order.rows` does, in bounded memory.

    TensorFlow's shuffle stores no epoch, but encrypts 65,536 / size numbers for each row that it
    returns. So a small domain's epochs are computed whole instead.
    """
    tf, size = tensorflow(), order.sizes[domain]
    offsets = np.arange(order.batch_size, dtype=np.int64)[order.local]

    def from_whole_epochs(step: np.int64) -> NDArray[np.intp]:
        return order.of_domain(domain, step * order.batch_size + offsets[None])[0]

    if size <= _MAX_PRECOMPUTED_EPOCH:
        return python_stage(from_whole_epochs, tf.TensorSpec(offsets.shape, tf.int64))(step)
    positions = step * order.batch_size + offsets
    seed, number = (np.full_like(offsets, value) for value in (order.seed % 2**32, domain))
    keys = tf.stack([seed, number, positions // size], axis=1)
    rows = tf.random_index_shuffle(positions % size, keys, np.int64(size - 1), rounds=ROUNDS)
    return tf.ensure_shape(rows, offsets.shape)


def _picture(
    files: ImageFiles, row: int, size: int, draws: NDArray[Any], crop: augment.Crop
) -> NDArray[np.uint8]:
    image = open_image(files.paths[row], size, files.ranges)
    if not len(draws):
        return pixel_view(image.resize((size, size), Image.Resampling.BILINEAR))
    return augment.augmented(image, size, draws, crop)


class ImageBatches:
    """Builds the pipeline: step → rows and random draws → pixels, in parallel → batch."""

    def __init__(
        self,
        domains: Sequence[Examples],
        order: Order,
        num_views: int,
        augmented: bool,
        as_bytes: bool,
        crop: augment.Crop,
    ) -> None:
        self._domains, self._order, self._num_views = domains, order, num_views
        self._as_bytes, self._crop = as_bytes, crop
        self._files = [cast(list[ImageFiles], d.inputs_and_views(num_views)) for d in domains]
        self._labels = [np.asarray(examples.y) for examples in domains]
        self._size = self._files[0][0].size
        self._pixels_shape = (len(domains), 1 + num_views, self._size, self._size, 3)
        self._num_draws = (augment.CROP_DRAWS + augment.COLOUR_DRAWS) * augmented
        self._host_draws = min(augment.CROP_DRAWS, self._num_draws) if as_bytes else self._num_draws

    def _metadata(self, step: int, rows: NDArray[np.int64]) -> Batch:
        """Returns a batch's labels, view mask and random numbers."""
        rng = np.random.default_rng([self._order.seed % 2**64, int(step)])
        shape = (self._order.batch_size, len(self._domains), self._num_draws)
        batch = {"draws": rng.random(shape, np.float32)[self._order.local]}
        batch["y"] = np.stack([y[rows[:, d]] for d, y in enumerate(self._labels)], 1)
        if count := self._num_views:
            masks = [e.views_present(count, rows[:, d]) for d, e in enumerate(self._domains)]
            batch["view_mask"] = np.stack(masks, 1)
        return batch

    def _decode(self, rows: NDArray[np.int64], draws: NDArray[np.float32]) -> Batch:
        """Reads one example of each domain, with its views.

        An error message is returned, because an exception would be buried in TensorFlow's own.
        """
        pixels = np.empty(self._pixels_shape, np.uint8)
        try:
            for domain, row in enumerate(rows.tolist()):
                host_draws = draws[domain, : self._host_draws]
                for view, files in enumerate(self._files[domain]):
                    picture = _picture(files, row, self._size, host_draws, self._crop)
                    for channel in range(3):  # NumPy is slow at a strided copy of triples.
                        pixels[domain, view, ..., channel] = picture[..., channel]
        except InputError as error:
            message = f"An image has become unreadable: {error}"
            return {"pixels": pixels, "error": message.encode(errors="backslashreplace")}
        return {"pixels": pixels, "error": b""}

    def _finish(self, example: Batch) -> Batch:
        tf, draws = tensorflow(), example.pop("draws")
        if self._as_bytes:
            return example | ({"jitter": draws[:, self._host_draws :]} if self._num_draws else {})
        images = tf.cast(example.pop("pixels"), tf.float32) * np.float32(1 / 255)
        return example | {"x": images[:, 0]} | ({"views": images[:, 1:]} if self._num_views else {})

    def _dataset_with_errors(self, start_step: int) -> Any:
        tf, order = tensorflow(), self._order
        local_size = len(range(order.batch_size)[order.local])
        sample = self._metadata(0, np.zeros((local_size, len(self._domains)), np.int64))
        metadata = python_stage(
            self._metadata, {name: tf.TensorSpec(a.shape, a.dtype) for name, a in sample.items()}
        )
        pixels, message = tf.TensorSpec(self._pixels_shape, tf.uint8), tf.TensorSpec((), tf.string)
        decode = python_stage(self._decode, {"pixels": pixels, "error": message})

        def plan(step: Any) -> tuple[Any, Batch]:
            rows = tf.stack([_shuffled_rows(order, d, step) for d in range(len(order.sizes))], 1)
            return rows, metadata(step, rows)

        def read(rows: Any, example: Batch) -> Batch:
            return self._finish(example | decode(rows, example["draws"]))

        threads = min(usable_cores() + 1, _MAX_THREADS)  # One is spare, for waits on the disk.
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        options.threading.max_intra_op_parallelism = 1
        options.autotune.enabled = False
        plans = tf.data.Dataset.range(start_step, LAST_STEP).map(traced(plan)).unbatch()
        examples = plans.map(traced(read), threads, deterministic=True)
        batches = examples.batch(local_size, drop_remainder=True)
        return batches.prefetch(_PREFETCHED_BATCHES).with_options(options)

    def iterator(self, start_step: int = 0) -> Iterator[Batch]:
        for batch in self._dataset_with_errors(start_step):
            for message in filter(None, batch.pop("error").numpy()):
                raise InputError(message.decode())
            yield {name: tensor.numpy() for name, tensor in batch.items()}

    def dataset(self, start_step: int) -> Any:
        tf = tensorflow()

        def checked(batch: Batch) -> Batch:
            messages = batch.pop("error")
            message = messages[tf.argmax(tf.strings.length(messages))]
            with tf.control_dependencies([tf.Assert(message == b"", [message])]):
                return tf.nest.map_structure(tf.identity, batch)

        return self._dataset_with_errors(start_step).map(traced(checked))
