"""Finds rows that are copies or near-copies, so that no model is scored on rows it trained on.

A row's near-copies are the neighbours that lie several times closer to it than the next one does.
Chance makes such rows too, among few columns or few values. So they count only if they are much
more common than in the same table with every column shuffled on its own, and if their labels agree
much better than those of other neighbours do.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_jax.solvers.training_set import Floats, Labels, is_regression, renumber

_GAP = 4.0
_SEARCHED_DIMENSIONS = 6
_MIN_NEIGHBOURS, _MAX_NEIGHBOURS = 12, 64
_MAX_PAIRS = 2**19
_VALUES_AT_ONCE = 2**22
_MIN_GROUPS = _MIN_CLASS_SIZE = 10
_MAX_DISAGREEMENT = 0.15  # Relative to that between a row's label and its next neighbour's.


class _Groups(NamedTuple):
    """Holds, for each row, its group of equal rows, and its group of near or equal rows."""

    equal: NDArray[np.intp]
    near: NDArray[np.intp]
    next_row: NDArray[np.intp]
    """The row's nearest neighbour that is not a copy."""


def _neighbours(x: Floats, rng: np.random.Generator) -> tuple[NDArray[np.intp], Floats]:
    """Returns each row's neighbours in a random projection, and their distances, nearest first."""
    from scipy.spatial import KDTree  # Slow to import.

    count = min(len(x), int(np.clip(_MAX_PAIRS // len(x), _MIN_NEIGHBOURS, _MAX_NEIGHBOURS)))
    axes = np.linalg.qr(rng.normal(size=(x.shape[1], _SEARCHED_DIMENSIONS)))[0]
    projected = x @ axes.astype(x.dtype)
    rows = KDTree(projected).query(projected, count, eps=1)[1]
    step = max(_VALUES_AT_ONCE // (count * x.shape[1]), 1)
    parts = (slice(start, start + step) for start in range(0, len(x), step))
    distances = np.vstack([np.linalg.norm(x[rows[part]] - x[part, None], axis=2) for part in parts])
    order = distances.argsort(1)[:, 1:]
    return np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)


def _find_groups(x: Floats, rng: np.random.Generator) -> _Groups:
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    as_bytes = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}")[:, 0]
    _, first, equal = np.unique(as_bytes, return_index=True, return_inverse=True)
    if len(first) < _MIN_GROUPS:
        return _Groups(equal, equal, first[equal])
    neighbours, distances = _neighbours(x[first], rng)
    typical = np.median(distances[:, -1])  # A gap before an outlier makes no copies.
    precedes_gap = _GAP * distances[:, :-1] < np.minimum(distances[:, 1:], typical)
    is_copy = precedes_gap[:, ::-1].cumsum(1)[:, ::-1] > 0
    rows, ranks = np.nonzero(is_copy)
    links = coo_array((np.ones(len(rows)), (rows, neighbours[rows, ranks])), (len(first),) * 2)
    near = csgraph.connected_components(links, directed=False)[1]
    next_row = first[neighbours[np.arange(len(first)), is_copy.sum(1)]]
    return _Groups(equal, near[equal], next_row[equal])


def _labels_agree(group: NDArray[np.intp], next_row: NDArray[np.intp], y: Labels) -> bool:
    """Tests whether labels agree much better within groups than between neighbours."""
    original = np.unique(group, return_index=True)[1][group]
    rows = np.flatnonzero(original != np.arange(len(y)))
    gaps = (y[rows] - y[others[rows]] for others in (original, next_row))
    within, between = (np.sum(np.abs(gap) if is_regression(y) else gap != 0) for gap in gaps)
    return bool(len(rows) and within <= _MAX_DISAGREEMENT * between)


def _split_tight_classes(groups: _Groups, y: Labels) -> _Groups:
    """Splits each large near group that is most of its class, since that class is merely tight."""
    if is_regression(y):
        return groups
    size, class_size = (np.bincount(number)[number] for number in (groups.near, renumber(y)))
    tight = groups.near[(size >= _MIN_CLASS_SIZE) & (2 * size > class_size)]
    is_class = np.isin(groups.near, tight)
    return groups._replace(near=renumber(np.where(is_class, len(y) + groups.equal, groups.near)))


def copy_groups(x: NDArray[Any], y: Labels, columns: Any = None) -> NDArray[np.intp] | None:
    """Numbers the rows so that copies share a number, or returns None if chance explains them.

    Args:
        x: [rows, features], on comparable scales.
        y: [rows] classes, or float targets.
        columns: For each feature, the table's column that it comes from. By default its own.
    """
    if not x.size:
        return None
    rng, x = np.random.default_rng(0), x.reshape(len(x), -1).astype(np.float32)
    groups = _split_tight_classes(_find_groups(x, rng), y)
    plausible = [
        (kind, group)
        for kind, group in (("near", groups.near), ("equal", groups.equal))
        if group.max() + 1 >= _MIN_GROUPS and _labels_agree(group, groups.next_row, y)
    ]
    if not plausible:
        return None
    columns = np.arange(x.shape[1]) if columns is None else np.asarray(columns)
    for features in (columns == column for column in np.unique(columns)):
        x[:, features] = x[:, features][rng.permutation(len(x))]
    shuffled = _find_groups(x, rng)
    for kind, group in plausible:
        copies, by_chance = (len(x) - 1 - g.max() for g in (group, getattr(shuffled, kind)))
        if copies > 2 * by_chance + 3 * np.sqrt(by_chance + 1):
            return group
    return None


def copies_of(held: NDArray[np.bool_], groups: NDArray[np.intp] | None) -> NDArray[np.bool_]:
    """Marks the rows that are not `held`, but are copies of one that is."""
    return np.zeros_like(held) if groups is None else np.isin(groups, groups[held]) & ~held
