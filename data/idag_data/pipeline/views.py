"""An example's views, lined up so that every domain has as many."""

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Examples, Rows


def with_views(examples: Examples, count: int) -> list[Rows]:
    """Lists the inputs and then `count` views. The inputs stand in for missing views."""
    views = list(examples.views.values())[:count]
    return [examples.x, *views, *[examples.x] * (count - len(views))]


def view_mask(examples: Examples, count: int, rows: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Says which of `count` views each of the rows really has, as [*rows, count]."""
    present = np.zeros((*rows.shape, count), bool)
    for index, name in enumerate(list(examples.views)[:count]):
        mask = examples.view_masks.get(name)
        present[..., index] = True if mask is None else np.asarray(mask)[rows]
    return present
