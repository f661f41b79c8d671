"""Training batches from a user's own `tf.data.Dataset` for each domain."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from idag_data.errors import InputError
from idag_data.pipeline.order import check_start, local_slice
from idag_data.pipeline.runtime import tensorflow, traced

_BUFFER_BYTES = 2**28
_MAX_BUFFER = 10_000
_BUFFER_FOR_UNKNOWN_SHAPES = 1_000


def _as_dicts(name: object, dataset: Any) -> Any:
    """Checks that a domain's elements are single examples, and turns pairs into dicts."""
    tf = tensorflow()
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"Domain {name} is a {type(dataset).__name__}, not a tf.data.Dataset.")
    spec = dataset.element_spec
    if isinstance(spec, tuple) and len(spec) == 2:
        dataset = dataset.map(traced(lambda x, y: {"x": x, "y": y}))
    elif not (isinstance(spec, Mapping) and "x" in spec):
        raise InputError(
            f"Domain {name} must give dicts with 'x' and 'y', or (x, y) pairs, not {spec}."
        )
    if dataset.cardinality() == 0:
        raise InputError(f"There are no examples to train on in domain {name}.")
    shapes = [leaf.shape for leaf in tf.nest.flatten(dataset.element_spec)]
    if "y" in dataset.element_spec and all(shape.rank and shape[0] is None for shape in shapes):
        raise InputError(
            f"Domain {name} must give single examples of one shape. If it is batched, call "
            ".unbatch() on it; if its examples differ in length, pad them."
        )
    return dataset


def _check_same_specs(datasets: Mapping[Any, Any]) -> None:
    tf = tensorflow()
    (first, expected), *others = ((name, domain.element_spec) for name, domain in datasets.items())
    for name, spec in others:
        try:
            fits = tf.nest.map_structure(lambda a, b: a.is_compatible_with(b), expected, spec)
        except (TypeError, ValueError):  # The structures differ.
            fits = False
        if not all(tf.nest.flatten(fits)):
            raise InputError(
                "All domains must give the same keys, shapes and types, but "
                f"domain {first} gives {expected} and domain {name} gives {spec}."
            )


def _default_buffer(dataset: Any) -> int:
    tf = tensorflow()
    specs = tf.nest.flatten(dataset.element_spec)
    if any(not spec.shape.is_fully_defined() or spec.dtype == tf.string for spec in specs):
        return _BUFFER_FOR_UNKNOWN_SHAPES
    size = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
    return min(max(_BUFFER_BYTES // max(size, 1), 1), _MAX_BUFFER)


def _endless(dataset: Any, buffer: int, seed: int) -> Any:
    """Repeats a dataset, reshuffled in each epoch, in the same order for every iterator."""
    if buffer <= 1:
        return dataset.repeat()
    # A shuffle counts its epochs across iterators, unless each iterator builds its own.
    once = tensorflow().data.Dataset.range(1)
    return once.flat_map(traced(lambda _: dataset.shuffle(buffer, seed).repeat()))


def zip_domains(
    datasets: Iterable[Any] | Mapping[str, Any],
    batch_size: int,
    *,
    seed: int = 0,
    start_step: int = 0,
    shuffle_buffer: int | None = None,
    share: tuple[int, int] = (0, 1),
) -> Any:
    """Combines one `tf.data.Dataset` for each domain into an endless dataset of training batches.

    Each domain is shuffled and repeated on its own, so a small one comes round more often and no
    example is dropped. Values and types are left as they are: scale pixels first. If the datasets
    are deterministic, so are the batches.

    Args:
        datasets: A list or a dict of datasets of single examples: `(x, y)` pairs, or dicts with
            `x`, `y` and any other keys, such as `views`. `x` may itself be a dict or a tuple.
        batch_size: The number of examples from each domain in a batch.
        seed: The seed of the shuffle.
        start_step: The step of the first batch. The examples before it are read and discarded.
        shuffle_buffer: The number of examples that each domain's shuffle holds; 0 keeps their
            order. By default 10,000, or as many as fit in 256 MiB, or 1,000 of unknown size. Data
            sorted by class needs a buffer as large as itself, or a shuffle before it is decoded.
        share: `(i, n)` keeps only the i-th of n equal parts of each batch, for one of n processes.
            Each still reads every example. To divide the reading too, give each process its own
            files and its own part of `batch_size` instead.

    Returns:
        A prefetched dataset of dicts, in which every array is [batch_size, domain, ...].

    Example:
        >>> import tensorflow as tf
        >>> small = tf.data.Dataset.from_tensor_slices((np.zeros((2, 5)), [0, 1]))
        >>> large = tf.data.Dataset.from_tensor_slices((np.ones((4, 5)), [2, 3, 4, 5]))
        >>> batches = idag_data.zip_domains([small, large], batch_size=4, shuffle_buffer=0)
        >>> next(batches.as_numpy_iterator())["y"].T.tolist()
        [[0, 1, 0, 1], [2, 3, 4, 5]]
    """
    tf, local = tensorflow(), local_slice(batch_size, share)
    check_start(start_step)
    if isinstance(datasets, tf.data.Dataset) or not (
        named := dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))
    ):
        raise InputError("Give a list of datasets, one for each domain.")
    domains = {name: _as_dicts(name, dataset) for name, dataset in named.items()}
    _check_same_specs(domains)
    columns = []
    for number, dataset in enumerate(domains.values()):
        buffer = _default_buffer(dataset) if shuffle_buffer is None else shuffle_buffer
        domain_seed = np.random.default_rng([seed % 2**64, number]).integers(1, 2**31 - 1)
        examples = _endless(dataset, buffer, int(domain_seed)).skip(int(start_step) * batch_size)
        columns.append(examples.batch(batch_size, drop_remainder=True))

    def stacked(*batches: Any) -> Any:
        return tf.nest.map_structure(lambda *arrays: tf.stack(arrays, axis=1)[local], *batches)

    return tf.data.Dataset.zip(tuple(columns)).map(traced(stacked)).prefetch(2)
