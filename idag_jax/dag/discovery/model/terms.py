"""The regressors by which one variable can act on another: a line, a spline and a finer spline.

Each of these tiers adds columns to the one before. A set of terms is the bits of an integer: with
d variables, bit j is variable j's line, d + j its spline, and 2d + j its finer spline. Bit 3d gives
a discrete variable an intercept for each domain.
"""

import functools

import numpy as np
from scipy.special import ndtr

from idag_jax.dag.discovery.model.families import members
from idag_jax.dag.discovery.model.problem import Floats, Rows
from idag_jax.dag.discovery.model.table import TypedColumn, TypedTable, standardised

LINE, SPLINE, FINE_SPLINE = 1, 2, 3

_KNOTS = ndtr(np.linspace(-2.6, 2.6, 13))  # As quantiles. The coarser spline has every third.


def spline(values: Floats, fine: bool = False) -> list[Floats]:
    """Returns a natural cubic spline's basis, without the line and the constant."""
    x = standardised(values)
    knots = np.unique(np.quantile(x, _KNOTS if fine else _KNOTS[::3]))
    ramps = np.maximum(x - knots[:, None], 0)
    cubes = ramps * ramps * ramps
    differences = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
    return list(differences[:-1] - differences[-1:])


def _orthogonal_basis(column: TypedColumn, top_tier: int) -> tuple[list[Floats], list[int]]:
    """Returns standardised, uncorrelated regressors, and how many there are up to each tier."""
    basis: list[Floats] = []
    widths = [0]
    for tier in range(LINE, top_tier + 1):
        if tier == LINE:
            added = list(column.regressors)
        elif column.kind in ("binary", "categorical"):
            added = []
        else:  # A transformed variable may still act on its children on its original scale.
            added = [column.raw, *spline(column.values, fine=tier == FINE_SPLINE)]
        for row in map(standardised, added):
            for earlier in basis:
                row = row - earlier * (earlier @ row / len(row))
            if row.std() > 1e-5:
                basis.append(standardised(row))
        basis = basis or [np.zeros(len(column.values))]
        widths.append(len(basis))
    return basis, widths


class Terms:
    """Every variable's regressors, up to `top_tier`.

    Attributes:
        design: [columns, rows]. The last column is zero, for padding.
        index: [variable, width]: each variable's columns in `design`, padded.
        widths: [variable, tier]: how many of them each tier takes, from none at tier 0.
        has_tier: [variable, tier]: whether the tier adds any column.
        up_to: [variable][tier]: the set of the variable's terms up to that tier.
        lines: The set of all the variables' lines.
        by_domain: The term that gives each domain an intercept.
    """

    def __init__(self, table: TypedTable, top_tier: int) -> None:
        bases, widths = zip(*(_orthogonal_basis(c, top_tier) for c in table.columns), strict=True)
        self.size, self.widths = len(bases), np.array(widths)
        self.design = np.array([*(row for rows in bases for row in rows), 0 * bases[0][0]])
        self.lines, self.by_domain = (1 << self.size) - 1, 1 << 3 * self.size
        starts, offset = np.cumsum([0, *map(len, bases)]), np.arange(self.widths.max())
        self.index = np.where(offset < self.widths[:, -1:], starts[:-1, None] + offset, starts[-1])
        self.has_tier = np.diff(self.widths, prepend=-1) > 0
        self.up_to = [
            [sum(1 << node + t * self.size for t in range(tier)) for tier in range(top_tier + 1)]
            for node in range(self.size)
        ]
        self.layout = functools.cache(self._layout)

    @functools.cached_property
    def linear(self) -> Floats:
        """[variable, rows]: each variable's first regressor."""
        return self.design[self.index[:, 0]]

    def of(self, nodes: int) -> int:
        """Returns the set of all the terms of some variables, with `by_domain`."""
        return nodes | nodes << self.size | nodes << 2 * self.size | self.by_domain

    def has_spline(self, terms: int) -> bool:
        return bool(terms & ~self.lines & ~self.by_domain)

    def regressors(self, terms: int, rows: Rows) -> Floats:
        """Returns [columns, rows] of the design, for a set of terms."""
        return self.design[np.ix_(self.layout(terms)[1], rows)]

    def _layout(self, terms: int) -> tuple[list[tuple[int, int, range]], Rows]:
        """Returns each parent's (node, tier, positions among the columns), and the columns."""
        parents, columns = [], list[int]()
        for node in members(terms & self.lines):
            tier = (terms & self.up_to[node][-1]).bit_count()
            added = self.index[node, : self.widths[node, tier]].tolist()
            parents.append((node, tier, range(len(columns), len(columns) + len(added))))
            columns += added
        return parents, np.array(columns, np.intp)
