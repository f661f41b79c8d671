"""What every source produces."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Examples:
    """One domain's examples, or some of them."""

    x: NDArray[Any]
    """[rows, ...]. Pixels may be uint8, and then reach the model divided by 255."""
    y: NDArray[Any]
    views: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Arrays paired with `x` row by row, each under the name of the domain whose look it has."""
    twins: str | None = None
    """Domains with the same value show the same objects row by row, and are split alike."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: NDArray[np.integer] | slice) -> "Examples":
        views = {name: view[rows] for name, view in self.views.items()}
        return Examples(self.x[rows], self.y[rows], views, self.twins)


@dataclass(frozen=True)
class Dataset:
    """Named domains, whose labels index one shared list of classes."""

    domains: dict[str, Examples]
    classes: tuple[str, ...]
