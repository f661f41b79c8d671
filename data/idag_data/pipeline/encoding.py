"""Preprocessing that is fitted on the training split and stored with a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Rows
from idag_data.errors import InputError, listed
from idag_data.images.array_scale import fit_scale, like_training_arrays, like_training_files
from idag_data.images.bit_depth import Ranges
from idag_data.images.files import ImageFiles, fit_ranges
from idag_data.pipeline.nested import (
    NestedRows,
    match_structure,
    structure_of,
    with_tuples,
    zeros_of,
)
from idag_data.tables.encoding import Column, fit_columns
from idag_data.tables.formats import Kind, TableRows

MAX_FEATURES = 100_000


@dataclass(frozen=True)
class Encoding:
    """Turns a source's inputs into the arrays or files that the pipeline takes."""

    kind: Literal["images", "array", "table", "nested"]
    shape: tuple[int, ...]
    """The shape of one encoded example. It is empty for nested inputs."""
    scale: float = 1.0
    """The divisor of arrays that are not uint8."""
    columns: tuple[Column, ...] = ()
    structure: Any = None
    """For nested inputs, each array's type and the shape of one of its rows."""
    ranges: Ranges | None = None
    """The values that are black and white in deep image files and in arrays.

    It is None for tables, nested inputs, and runs that began before run format 4.
    """

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        columns = tuple(
            Column(**c | {"exact": tuple(c.get("exact", ()))}) for c in stored["columns"]
        )
        structure = with_tuples(stored.get("structure"))
        shape, ranges = tuple(stored["shape"]), Ranges.from_json(stored.get("ranges"))
        return cls(stored["kind"], shape, stored["scale"], columns, structure, ranges)

    def zeros(self, *rows: int) -> Any:
        """Builds encoded inputs with these leading axes, to trace a model on."""
        return zeros_of(self.structure or f"float32{list(self.shape)}", rows)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {column.name: column.kind for column in self.columns}

    @property
    def features(self) -> list[str]:
        """A table's encoded columns, by name."""
        return [name for column in self.columns for name in column.features]

    @property
    def origins(self) -> list[str]:
        """For each of a table's features, the column that it comes from."""
        return [column.name for column in self.columns for _ in column.features]

    def notices(self, x: Rows) -> Iterator[str]:
        """Yields warnings about a table's out-of-range values, which are encoded as blanks."""
        columns = dict(x.frame.items()) if isinstance(x, TableRows) else {}
        for column in self.columns:
            if column.name in columns and (values := column.out_of_range(columns[column.name])):
                yield column.notice(values)

    def __call__(self, x: Rows) -> Rows:
        if self.kind == "nested":
            return match_structure(self.structure, x.tree if isinstance(x, NestedRows) else x)
        if isinstance(x, NestedRows) or isinstance(x, TableRows) != (self.kind == "table"):
            raise InputError(f"This model takes {'table rows' if self.columns else 'images'}.")
        if isinstance(x, TableRows):
            if list(x.frame.columns) != list(self.kinds):
                raise InputError(f"This model takes the columns {listed(self.kinds)}.")
            encoded = [column.encode(x.frame[column.name]) for column in self.columns]
            return np.concatenate(encoded, axis=1, dtype=np.float32)
        if isinstance(x, ImageFiles):
            x = x.read_with(self.ranges)
            return x if self.kind == "images" else self.match_channels(x.pixels(*self.shape[:2]))
        array = np.asarray(x)
        if array.shape[1:] != self.shape:
            raise InputError(
                f"This model takes examples of shape {self.shape}, not {array.shape[1:]}."
            )
        if self.ranges and self.kind == "images":
            return like_training_files(array, self.ranges)
        if self.ranges and self.ranges.floats:
            return like_training_arrays(array, self.ranges.floats)
        return array if array.dtype == np.uint8 else (array / self.scale).astype(np.float32)

    def match_channels(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Converts RGB images to grey if the model takes one channel."""
        if self.shape[-1] not in (1, 3):
            raise InputError(f"This model takes arrays of shape {self.shape}, not image files.")
        if self.shape[-1] == 3:
            return rgb
        return (rgb @ [[0.299], [0.587], [0.114]]).round().astype(np.uint8)


def fit_encoding(
    inputs: Iterable[Any], robust: bool = False, as_released: bool = False
) -> Encoding:
    """Learns from the training inputs how to turn any inputs into arrays for a model.

    A table's numbers and dates are standardised, and its categories become centred indicators.
    Arrays are scaled to at most 1 in absolute value. Nested inputs and token ids are not changed.

    Args:
        inputs: The `x` of each training domain. Leave out validation and test data.
        robust: Whether a column's mean and spread ignore how far out its outliers are.
        as_released: Whether to scale arrays as releases before run format 4 did.

    Returns:
        An `Encoding`. Call it on any `x`. Its `shape` is that of one encoded row.

    Example:
        >>> parts = idag_data.split(idag_data.load(patients, label="ill", domain="site"))
        >>> encoding = idag_data.fit_encoding(domain.x for domain in parts.train.values())
        >>> encoding.features, encoding(parts.validation["a"].x).shape[1:]
        (['age', 'dose'], (2,))
    """
    parts = list(inputs)
    if isinstance(parts[0], ImageFiles):
        return Encoding("images", (parts[0].size, parts[0].size, 3), ranges=fit_ranges(parts))
    if isinstance(parts[0], NestedRows):
        return Encoding("nested", (), structure=structure_of(parts[0].tree))
    if isinstance(parts[0], TableRows):
        columns = tuple(fit_columns(parts, robust))
        width = sum(len(column.features) for column in columns)
        if not 0 < width <= MAX_FEATURES:
            advice = (
                "Leave some out with --ignore." if width else "Give a column that is not blank."
            )
            raise InputError(
                f"The columns make {width:,} features, not 1 to {MAX_FEATURES:,}. {advice}"
            )
        return Encoding("table", (width,), columns=columns)
    scale, ranges = fit_scale(parts, as_released)
    return Encoding("array", parts[0].shape[1:], scale, ranges=ranges)
