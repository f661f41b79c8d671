"""The regressors by which one variable can act on another: a line, a curve and a finer curve.

Each of these tiers adds columns to the one before. A set of terms is the bits of an integer: with
d variables, bit j is variable j's line, d + j its curve, and 2d + j its finer curve. Bit 3d gives
a discrete variable an intercept for each domain.
"""

import functools

import numpy as np
from scipy.special import ndtr

from idag_jax.dag.discovery.model.families import members
from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Column, Rows, Table, standardised

LINE, CURVE, FINE = 1, 2, 3

_KNOTS = ndtr(np.linspace(-2.6, 2.6, 13))  # As quantiles. A curve has every third.


def spline(values: Floats, fine: bool = False) -> list[Floats]:
    """Returns a natural cubic spline's basis, without the line and the constant."""
    x = standardised(values)
    knots = np.unique(np.quantile(x, _KNOTS if fine else _KNOTS[::3]))
    past = np.maximum(x - knots[:, None], 0)
    cubes = past * past * past
    parts = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
    return list(parts[:-1] - parts[-1:])


def _tiers(column: Column, given: Column, tiers: int) -> tuple[list[Floats], list[int]]:
    """Returns standardised, uncorrelated columns, and how many there are up to each tier."""
    basis: list[Floats] = []
    widths = [0]
    for tier in range(LINE, tiers + 1):
        if tier == LINE:
            added = list(column.regressors)
        elif column.kind in ("binary", "categorical"):
            added = []
        else:  # A rescaled variable may yet act on its children in the scale that it came in.
            added = [given.values, *spline(column.values, fine=tier == FINE)]
        for row in map(standardised, added):
            for earlier in basis:
                row = row - earlier * (earlier @ row / len(row))
            if row.std() > 1e-5:
                basis.append(standardised(row))
        basis = basis or [np.zeros(len(column.values))]
        widths.append(len(basis))
    return basis, widths


class Terms:
    """Holds every variable's regressors.

    Attributes:
        design: [columns, rows]. The last is zero, and pads.
        index: [variable, width]: each variable's columns in `design`, padded.
        widths: [variable, tier]: how many of them each tier takes, from none at tier 0.
    """

    def __init__(self, table: Table, given: Table, tiers: int) -> None:
        bases, widths = zip(
            *(_tiers(*pair, tiers) for pair in zip(table.columns, given.columns, strict=True)),
            strict=True,
        )
        self.size, self.widths = len(bases), np.array(widths)
        self.design = np.array([*(row for rows in bases for row in rows), 0 * bases[0][0]])
        self.lines, self.site = (1 << self.size) - 1, 1 << 3 * self.size
        starts, within = np.cumsum([0, *map(len, bases)]), np.arange(self.widths.max())
        self.index = np.where(within < self.widths[:, -1:], starts[:-1, None] + within, starts[-1])
        self.offered = np.diff(self.widths, prepend=-1) > 0
        """[variable, tier]: whether the tier adds anything."""
        self.up_to = [
            [sum(1 << node + t * self.size for t in range(tier)) for tier in range(tiers + 1)]
            for node in range(self.size)
        ]
        """[variable][tier]: the set of the variable's terms up to that tier."""
        self.layout = functools.cache(self._layout)

    def of(self, nodes: int) -> int:
        """Returns the set of all the terms of some variables, and the domain's."""
        return nodes | nodes << self.size | nodes << 2 * self.size | self.site

    def _layout(self, terms: int) -> tuple[list[tuple[int, int, range]], Rows]:
        """Returns each parent with its tier and its place among the columns, and the columns."""
        parents, columns = [], list[int]()
        for node in members(terms & self.lines):
            tier = (terms & self.up_to[node][-1]).bit_count()
            own = self.index[node, : self.widths[node, tier]].tolist()
            parents.append((node, tier, range(len(columns), len(columns) + len(own))))
            columns += own
        return parents, np.array(columns, np.intp)
