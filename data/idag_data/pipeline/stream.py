"""Endless, seeded training batches from any source, as a `tf.data.Dataset` or as an iterator."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from idag_data.dataset import Examples
from idag_data.errors import InputError, listed
from idag_data.images.augment import Crop
from idag_data.images.files import ImageFiles
from idag_data.pipeline.arrays import ArrayBatches
from idag_data.pipeline.images import ImageBatches
from idag_data.pipeline.order import Order, check_start, local_slice
from idag_data.pipeline.passes import Batch

Stream = Callable[[int], Iterator[Batch]]


def _batches(
    domains: Mapping[str, Examples],
    batch_size: int,
    seed: int,
    views: bool,
    augmented: bool,
    share: tuple[int, int],
    as_bytes: bool,
    crop: Crop,
) -> ArrayBatches | ImageBatches:
    if not isinstance(domains, Mapping) or not domains:
        raise InputError("Give each domain's examples under its name, as in `split.train`.")
    if empty := [name for name, examples in domains.items() if not len(examples)]:
        raise InputError(f"There are no examples to train on in {listed(empty)}.")
    parts = list(domains.values())
    order = Order(tuple(map(len, parts)), batch_size, seed, local_slice(batch_size, share))
    num_views = max(len(part.views) for part in parts) if views else 0
    if isinstance(parts[0].x, ImageFiles):
        return ImageBatches(parts, order, num_views, augmented, as_bytes, crop)
    return ArrayBatches(parts, order, num_views)


def tf_dataset(
    domains: Mapping[str, Examples],
    batch_size: int,
    *,
    seed: int = 0,
    start_step: int = 0,
    views: bool = False,
    augmented: bool = True,
    share: tuple[int, int] = (0, 1),
    as_bytes: bool = False,
    crop: Crop = "fitted",
) -> Any:
    """Builds an endless, seeded and prefetched `tf.data.Dataset` of training batches.

    Each domain gives each of its examples once an epoch. A batch depends on the seed and the step
    alone, so resuming skips no data and costs no time. The examples are read by this Python
    process, so the dataset cannot be sent to a tf.data service.

    Args:
        domains: Each domain's `Examples`, such as `Split.train`. A table's must be encoded first.
        batch_size: The number of examples from each domain in a batch.
        seed: The seed of the order and the augmentation.
        start_step: The step of the first batch.
        views: Whether batches also carry the examples' `views` and `view_mask`.
        augmented: Whether to augment image files, each example and its views alike. Arrays are
            never augmented.
        share: `(i, n)` reads only the i-th of n equal parts of each batch, for one of n processes.
        as_bytes: Whether image files come as uint8 `pixels`, in place of `x` and `views`, with
            random numbers in `jitter`. `idag_jax.fit` then flips and recolours them on the device.
        crop: "fitted" keeps a random crop near the image's own shape. "torchvision" follows
            `RandomResizedCrop`, whose crops are near square and a little smaller.

    Returns:
        A dataset of dicts with `x`, [batch_size, domain, ...], and `y`, [batch_size, domain]. Every
        shape is static. Reading it raises `tf.errors.InvalidArgumentError`, with the file's name,
        if an image has become unreadable since it was loaded.

    Example:
        >>> examples = idag_data.Examples(np.zeros((8, 5), np.float32), np.arange(8))
        >>> domains = {"a": examples, "b": examples}
        >>> dataset = idag_data.tf_dataset(domains, batch_size=4)
        >>> dataset.element_spec["x"].shape
        TensorShape([4, 2, 5])
        >>> resumed = idag_data.tf_dataset(domains, batch_size=4, start_step=3)
        >>> np.array_equal(next(iter(resumed))["y"], next(iter(dataset.skip(3)))["y"])
        True
    """
    check_start(start_step)
    batches = _batches(domains, batch_size, seed, views, augmented, share, as_bytes, crop)
    return batches.dataset(int(start_step))


def training_batches(
    domains: Mapping[str, Examples],
    batch_size: int,
    *,
    seed: int = 0,
    views: bool = False,
    augmented: bool = True,
    share: tuple[int, int] = (0, 1),
    as_bytes: bool = False,
    crop: Crop = "fitted",
) -> Stream:
    """Builds an endless, seeded stream of training batches that can start at any step.

    The batches are those of `tf_dataset`, as NumPy arrays. Image files are read through tf.data,
    and one that has become unreadable raises `InputError`. Arrays in memory need no TensorFlow.

    Args:
        domains: Each domain's `Examples`, such as `Split.train`. A table's must be encoded first.
        batch_size: The number of examples from each domain in a batch.
        seed: The seed of the order and the augmentation.
        views: Whether batches also carry the examples' `views` and `view_mask`.
        augmented: Whether to augment image files, each example and its views alike. Arrays are
            never augmented.
        share: `(i, n)` reads only the i-th of n equal parts of each batch, for one of n processes.
        as_bytes: Whether image files come as uint8 `pixels`, in place of `x` and `views`, with
            random numbers in `jitter`. `idag_jax.fit` then flips and recolours them on the device.
        crop: "fitted" keeps a random crop near the image's own shape. "torchvision" follows
            `RandomResizedCrop`, whose crops are near square and a little smaller.

    Returns:
        A function from the first step to an iterator, to pass to `idag_jax.fit`. Its batches hold
        `x`, [batch_size, domain, ...], and `y`, [batch_size, domain].

    Example:
        >>> examples = idag_data.Examples(np.zeros((8, 5), np.float32), np.arange(8) % 2)
        >>> batches = idag_data.training_batches({"a": examples, "b": examples}, 4)
        >>> next(iter(batches(0)))["x"].shape
        (4, 2, 5)
    """
    return _batches(domains, batch_size, seed, views, augmented, share, as_bytes, crop).iterator
