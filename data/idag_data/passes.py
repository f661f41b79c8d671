"""Every example once, in order and unaugmented. This needs no TensorFlow."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Examples, Rows
from idag_data.errors import InputError
from idag_data.images import ImageFiles
from idag_data.tables.source import TableRows

Batch = dict[str, Any]

_VALUES_IN_AN_EVALUATION_BATCH = 16 * 224 * 224 * 3
_MOST_ROWS_IN_AN_EVALUATION_BATCH = 256


def scale_of(x: Any) -> np.float32:
    return np.float32(1 / 255 if x.dtype == np.uint8 else 1)


def as_array(x: Rows) -> NDArray[Any]:
    if isinstance(x, TableRows):
        raise InputError("A table must be encoded first: see idag_data.fit_encoding.")
    return x.pixels() if isinstance(x, ImageFiles) else np.asarray(x)


def _fitting_rows(x: Rows) -> int:
    fitting = _VALUES_IN_AN_EVALUATION_BATCH // max(as_array(x[:1]).size, 1)
    return min(max(fitting, 1), _MOST_ROWS_IN_AN_EVALUATION_BATCH)


def input_batches(x: Rows, batch_size: int | None = None) -> Iterator[NDArray[np.float32]]:
    """Every input once, in order and unaugmented. By default, large inputs come a few at a time."""
    if not len(x):
        return
    batch_size = batch_size or _fitting_rows(x)
    for start in range(0, len(x), batch_size):
        values = as_array(x[start : start + batch_size])
        yield values.astype(np.float32) * scale_of(values)


def evaluation_batches(examples: Examples, batch_size: int | None = None) -> Iterator[Batch]:
    """`input_batches` with their labels, as [rows, ...] arrays. The last batch may be short."""
    start = 0
    for x in input_batches(examples.x, batch_size):
        yield {"x": x, "y": examples.y[start : start + len(x)]}
        start += len(x)


def full_pass(domains: Mapping[str, Examples], multiple_of: int = 1) -> Iterator[Batch]:
    """Every example once and unaugmented, as [batch, domain, ...] batches with a `mask`."""
    parts = list(domains.values())
    size = max(_fitting_rows(max(parts, key=len).x) // multiple_of, 1) * multiple_of
    for own in itertools.zip_longest(*(evaluation_batches(part, size) for part in parts)):
        like = next(filter(None, own))
        shape = (size, len(parts))
        batch = {name: np.zeros(shape + like[name].shape[1:], like[name].dtype) for name in like}
        batch["mask"] = np.zeros(shape, bool)
        for domain, part in enumerate(own):
            for name, values in (part | {"mask": np.ones(len(part["y"]))}).items() if part else ():
                batch[name][: len(values), domain] = values
        yield batch
