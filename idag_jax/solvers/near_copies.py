"""Finds rows that are copies or near-copies of one another, so that no fold is scored on its own.

A row's near-copies are the neighbours that lie several times closer to it than the next one does.
Chance makes such rows too, among few columns or few values. So they count only if they are much
more common than in the same table with every column shuffled on its own, and if their labels agree
much better than those of other neighbours do.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_GAP = 4.0
_SEARCHED_DIMENSIONS = 6
_MOST_NEIGHBOURS, _LEAST_NEIGHBOURS = 64, 12
_MOST_PAIRS = 2**19
_VALUES_AT_ONCE = 2**22
_LEAST_GROUPS = _LEAST_CLASS = 10
_MOST_DISAGREEMENT = 0.15  # Of that between a row's label and its next neighbour's.


class _Groups(NamedTuple):
    """Holds a number for each row."""

    equal: NDArray[np.intp]
    near: NDArray[np.intp]
    """Its group of near or equal rows."""
    next_row: NDArray[np.intp]
    """Its nearest neighbour that is no copy."""


def _neighbours(x: NDArray[Any], rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """Gives near rows and their distances, nearest first. A random projection finds them."""
    from scipy.spatial import KDTree  # Slow to import.

    count = min(len(x), int(np.clip(_MOST_PAIRS // len(x), _LEAST_NEIGHBOURS, _MOST_NEIGHBOURS)))
    axes = np.linalg.qr(rng.normal(size=(x.shape[1], _SEARCHED_DIMENSIONS)))[0]
    projected = x @ axes.astype(x.dtype)
    rows = KDTree(projected).query(projected, count, eps=1)[1]
    step = max(_VALUES_AT_ONCE // (count * x.shape[1]), 1)
    parts = (slice(start, start + step) for start in range(0, len(x), step))
    distances = np.vstack([np.linalg.norm(x[rows[own]] - x[own, None], axis=2) for own in parts])
    order = distances.argsort(1)[:, 1:]
    return np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)


def _groups(x: NDArray[Any], rng: np.random.Generator) -> _Groups:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    as_bytes = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}")[:, 0]
    _, first, equal = np.unique(as_bytes, return_index=True, return_inverse=True)
    if len(first) < _LEAST_GROUPS:
        return _Groups(equal, equal, first[equal])
    neighbours, distances = _neighbours(x[first], rng)
    usual = np.median(distances[:, -1])  # A gap before an outlier makes no copies.
    precedes_gap = _GAP * distances[:, :-1] < np.minimum(distances[:, 1:], usual)
    is_copy = precedes_gap[:, ::-1].cumsum(1)[:, ::-1] > 0
    rows, places = np.nonzero(is_copy)
    links = coo_array((np.ones(len(rows)), (rows, neighbours[rows, places])), (len(first),) * 2)
    next_row = first[neighbours[np.arange(len(first)), is_copy.sum(1)]]
    return _Groups(equal, connected_components(links, directed=False)[1][equal], next_row[equal])


def _share_labels(groups: NDArray[np.intp], next_row: NDArray[np.intp], y: NDArray[Any]) -> bool:
    original = np.unique(groups, return_index=True)[1][groups]
    rows = np.flatnonzero(original != np.arange(len(y)))
    gaps = (y[rows] - y[others[rows]] for others in (original, next_row))
    within, between = (np.sum(np.abs(gap) if y.dtype.kind == "f" else gap != 0) for gap in gaps)
    return bool(len(rows) and within <= _MOST_DISAGREEMENT * between)


def _without_classes(found: _Groups, y: NDArray[Any]) -> _Groups:
    """Undoes each large near group that is most of its class, since that class is merely tight."""
    if y.dtype.kind == "f":
        return found
    classes = np.unique(y, return_inverse=True)[1]
    size, class_size = (np.bincount(each)[each] for each in (found.near, classes))
    is_class = np.isin(found.near, found.near[(size >= _LEAST_CLASS) & (2 * size > class_size)])
    near = np.where(is_class, len(y) + found.equal, found.near)
    return found._replace(near=np.unique(near, return_inverse=True)[1])


def copy_groups(x: NDArray[Any], y: NDArray[Any], columns: Any = None) -> NDArray[np.intp] | None:
    """Numbers the rows so that copies share a number, or gives None if chance explains them.

    Args:
        x: [rows, features], on comparable scales.
        y: [rows] classes, or float targets.
        columns: For each feature, the table's column that it comes from. By default its own.
    """
    if not x.size:
        return None
    rng, x = np.random.default_rng(0), x.reshape(len(x), -1).astype(np.float32)
    found = _without_classes(_groups(x, rng), y)
    kinds = [
        (kind, groups)
        for kind in ("near", "equal")
        if (groups := getattr(found, kind)).max() + 1 >= _LEAST_GROUPS
        and _share_labels(groups, found.next_row, y)
    ]
    if not kinds:
        return None
    columns = np.arange(x.shape[1]) if columns is None else np.asarray(columns)
    for features in (columns == each for each in np.unique(columns)):
        x[:, features] = x[:, features][rng.permutation(len(x))]
    shuffled = _groups(x, rng)
    for kind, groups in kinds:
        copies, by_chance = (len(x) - 1 - g.max() for g in (groups, getattr(shuffled, kind)))
        if copies > 2 * by_chance + 3 * np.sqrt(by_chance + 1):
            return groups
    return None


def copies_of(held: NDArray[np.bool_], groups: NDArray[np.intp] | None) -> NDArray[np.bool_]:
    """Marks the rows that are not `held`, but are copies of one that is."""
    return np.zeros_like(held) if groups is None else np.isin(groups, groups[held]) & ~held
