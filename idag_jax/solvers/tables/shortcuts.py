"""Sets a table's shortcuts aside: first single columns, then the label's children in the rest."""

import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.children import Children, find_children
from idag_jax.invariance.columns import as_children, shortcut_columns
from idag_jax.invariance.covariances import Flags, within_domains
from idag_jax.invariance.moments import grouped_moments, label_columns
from idag_jax.invariance.parents import carriers
from idag_jax.solvers.folds import in_largest_domains
from idag_jax.solvers.linear.solver import Rows
from idag_jax.solvers.shortcuts import Shortcuts, appraised
from idag_jax.solvers.tables.ramps import fences

_MOST_ROWS = 50_000
_MOST_PRODUCTS = 2**22  # Domains × features². In a larger table, children are always projected out.


def _usual(rows: Rows) -> Rows:
    """Gives a sample with no far-out target, and with far-out features clipped."""
    is_usual = (rows.y == rows.y.clip(*fences(rows.y))) | (rows.y.dtype.kind != "f")
    is_usual &= in_largest_domains(rows.domain)
    kept = np.random.default_rng(0).permutation(np.flatnonzero(is_usual))[:_MOST_ROWS]
    x = np.column_stack([values.clip(*fences(values, 2)) for values in rows.x[kept].T])
    return Rows(x, rows.y[kept], rows.domain[kept])


def _in_the_rest(rows: Rows, rest: Flags) -> tuple[Children, Flags]:
    """Finds the children in some features, and any few that carry them, in the table's width."""
    x, place = rows.x[:, rest], np.flatnonzero(rest)
    children, carries = find_children(x, rows.y, rows.domain), np.zeros_like(rest)
    if children.count and (domains := rows.domain.max() + 1) * len(place) ** 2 <= _MOST_PRODUCTS:
        label = label_columns(rows.y)
        by_domain = grouped_moments(x - children.centre, label, rows.domain, domains)
        covariances = within_domains(by_domain.total(0), by_domain.counts, by_domain.means)
        carries[place] = carriers(children, by_domain, covariances)
    read, write, loadings = widened = np.zeros((3, len(rest), children.count))
    widened[:, place] = children[1:4]
    return Children(rows.x.mean(0), read, write, loadings, children.strengths), carries


def find_shortcuts(
    rows: Rows, columns: NDArray[np.integer], keep: bool = False
) -> tuple[Flags, Shortcuts]:
    """Marks the features to drop, and gives all the children, with those to project out.

    `columns` numbers the column that each feature comes from. A column is dropped as a whole.
    """
    sample = _usual(rows)
    sampled, domain = np.unique(sample.domain, return_inverse=True)
    x, y, sample = sample.x, sample.y, Rows(sample.x, sample.y, domain)
    alone = shortcut_columns(x, y, domain, columns)
    mixed, carries = _in_the_rest(sample, ~alone)
    carries &= not np.isin(columns, columns[alone | carries]).all()
    dropped = np.isin(columns, columns[alone | carries])
    single = as_children(x, y, domain, [columns == each for each in np.unique(columns[alone])])
    read, write, loadings, in_sample = map(np.hstack, zip(single[1:], mixed[1:], strict=True))
    strengths = np.zeros((rows.domain.max() + 1, read.shape[1]))
    strengths[sampled] = in_sample
    moves = mixed.write[:, :0] if carries.any() else mixed.write
    children = Children(mixed.centre, read, write, loadings, strengths)
    return dropped, appraised(sample, children, moves, keep=keep, columns=~dropped)
