"""The types that every source produces: `Examples` by domain, in a `Dataset`."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError


class Rows(Protocol):
    """Inputs with a length and row indexing: an array, `ImageFiles`, `TableRows`, `NestedRows`."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


class Part(enum.IntEnum):
    """Marks an example's role in data that comes with a split."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    ID_VALIDATION = 3
    """Scored as validation, but not used for selection if any domain has `VALIDATION` rows."""


@dataclass(frozen=True)
class Examples:
    """Holds the inputs and labels of one domain, or of a part of it.

    Attributes:
        x: The inputs, [rows, ...]: an array, image files or a table's rows. Pixels may be uint8,
            and then reach the model divided by 255. `NestedRows` reach it unchanged.
        y: The labels, [rows]: positions in the list of classes, or numbers to regress on.
        views: Inputs paired with `x` row by row, each under the name of the domain whose style it
            has.
        twins: Domains with the same value show the same objects row by row, and are split alike.
        view_masks: For a view that only some examples have, [rows] booleans that say which. The
            view's other rows are never trained on.
        parts: If the data comes with a split, [rows] numbers: 0 to train on, 1 to select on, 2 to
            test on, and 3 for WILDS's in-distribution validation.

    Example:
        >>> examples = idag_data.Examples(np.zeros((8, 5)), np.arange(8) % 2)
        >>> len(examples), examples.take(slice(3)).y.tolist()
        (8, [0, 1, 0])
    """

    x: Rows
    y: NDArray[Any]
    views: Mapping[str, Rows] = field(default_factory=dict)
    twins: str | None = None
    view_masks: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    parts: NDArray[np.int8] | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: NDArray[np.integer] | slice) -> "Examples":
        """Returns the examples at the given positions, with their views."""
        views = {name: view[rows] for name, view in self.views.items()}
        masks = {name: mask[rows] for name, mask in self.view_masks.items()}
        parts = None if self.parts is None else self.parts[rows]
        return Examples(self.x[rows], self.y[rows], views, self.twins, masks, parts)

    def inputs_and_views(self, count: int) -> list[Rows]:
        """Lists `x` and then `count` views. `x` stands in for the views that are missing."""
        return [self.x, *self.views.values(), *[self.x] * count][: 1 + count]

    def views_present(self, count: int, rows: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Returns which of `count` views each of the rows really has, as [*rows, count]."""
        present = np.zeros((*rows.shape, count), bool)
        for index, name in enumerate(list(self.views)[:count]):
            mask = self.view_masks.get(name)
            present[..., index] = True if mask is None else np.asarray(mask)[rows]
        return present


@dataclass(frozen=True)
class Dataset:
    """Holds the examples of several named domains, which share one list of classes.

    Attributes:
        domains: Each domain's `Examples`, by name.
        classes: The classes' names, which the labels index. Empty for regression.
        notices: Sentences about anything that was left out or looked odd when loading.
        keeps_copies: Whether `split` lets copies of test examples train, as the published protocols
            of the named sets do.
        as_released: Whether it was read for a run that began before run format 4.

    Example:
        >>> dataset = idag_data.load(patients, label="ill", domain="site")
        >>> sorted(dataset.domains), dataset.classes
        (['a', 'b', 'c'], ('0', '1'))
    """

    domains: dict[str, Examples]
    classes: tuple[str, ...]
    notices: tuple[str, ...] = ()
    keeps_copies: bool = False
    as_released: bool = False


def in_parts(domains: Mapping[str, Examples], *parts: Part) -> dict[str, Examples]:
    """Returns the examples in these parts of the data's own split, omitting empty domains."""
    return {
        name: domain.take(rows)
        for name, domain in domains.items()
        if domain.parts is not None and len(rows := np.flatnonzero(np.isin(domain.parts, parts)))
    }


def by_domain(
    examples: Examples, domain: NDArray[np.integer], names: tuple[str, ...]
) -> dict[str, Examples]:
    """Groups the examples by domain. A row whose domain is −1 is left out."""
    order = np.argsort(domain, kind="stable")
    starts = np.searchsorted(domain[order], np.arange(len(names)))
    rows = dict(zip(names, np.split(order, starts)[1:], strict=True))
    domains = {name: examples.take(members) for name, members in rows.items() if len(members)}
    if not domains:
        raise InputError("No example has both a label and a domain.")
    return domains


def without_views(domains: Mapping[str, Examples], style: str | None = None) -> dict[str, Examples]:
    """Drops the views in the style of the domain `style`, or all views if it is None."""

    def kept(by_style: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_style.items() if style not in (name, None)}

    return {
        name: replace(domain, views=kept(domain.views), view_masks=kept(domain.view_masks))
        for name, domain in domains.items()
    }
