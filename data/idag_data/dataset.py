"""What every source produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError


class Rows(Protocol):
    """Inputs that can be counted and subset: an array, `ImageFiles` or `TableRows`."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class Examples:
    """One domain's examples, or some of them."""

    x: Rows
    """Pixels may be uint8, and then reach the model divided by 255."""
    y: NDArray[Any]
    views: Mapping[str, Rows] = field(default_factory=dict)
    """Inputs paired with `x` row by row, each under the name of the domain whose look it has."""
    twins: str | None = None
    """Domains with the same value show the same objects row by row, and are split alike."""
    view_masks: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For a view that only some examples have, which do. The other rows are never trained on."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: NDArray[np.integer] | slice) -> "Examples":
        views = {name: view[rows] for name, view in self.views.items()}
        masks = {name: mask[rows] for name, mask in self.view_masks.items()}
        return Examples(self.x[rows], self.y[rows], views, self.twins, masks)


@dataclass(frozen=True)
class Dataset:
    """Named domains, whose labels index one shared list of classes."""

    domains: dict[str, Examples]
    classes: tuple[str, ...]
    """Empty if the labels are numbers to regress on."""
    notices: tuple[str, ...] = ()
    """What the source left out or found odd."""


def by_domain(
    examples: Examples, domain: NDArray[np.integer], names: tuple[str, ...]
) -> dict[str, Examples]:
    """Deals the rows out to `names`. A row whose domain is −1 goes nowhere."""
    rows = {name: np.flatnonzero(domain == index) for index, name in enumerate(names)}
    domains = {name: examples.take(own) for name, own in rows.items() if len(own)}
    if not domains:
        raise InputError("No example has both a label and a domain.")
    return domains


def without_views(domains: Mapping[str, Examples], look: str | None = None) -> dict[str, Examples]:
    """Drops the views that have this look, or all of them."""

    def kept(by_look: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in by_look.items() if look not in (name, None)}

    return {
        name: replace(each, views=kept(each.views), view_masks=kept(each.view_masks))
        for name, each in domains.items()
    }
