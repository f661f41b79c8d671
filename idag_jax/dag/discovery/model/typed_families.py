"""The cost of giving a variable of any kind a set of terms, in the table and in its resamples.

A resample weighs each row's log-likelihood by how often the row was drawn, and keeps the full fit's
parameters. One matrix product then scores a family in every resample.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from idag_jax.dag.discovery.model.families import as_set
from idag_jax.dag.discovery.model.mechanisms import Continuous, Discrete, Fitted, Sample
from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Column, Rows, Table
from idag_jax.dag.discovery.model.terms import Terms

_FALSE_ALARMS = 0.04  # The chance of any edge among independent variables is at most this.
_MOST_BLOCKS = 512


class Family(NamedTuple):
    """Holds the fit of one variable on a set of terms."""

    costs: list[float]
    """In the table, and then in each resample."""
    varies: bool
    moves: tuple[int, ...]
    """The sets of terms whose adding or dropping may lower the cost, the likeliest first."""


class Draws(NamedTuple):
    """Holds resamples of the rows, which are drawn in random blocks when there are many."""

    block: Rows
    """[rows]"""
    extra: Floats
    """[resample, block]: how often it was drawn, less 1."""


def draw(rows: int, resamples: int, rng: np.random.Generator) -> Draws:
    blocks = min(rows, _MOST_BLOCKS)
    counts = rng.multinomial(blocks, np.full(blocks, 1 / blocks), resamples)
    return Draws(rng.permutation(rows) % blocks, counts - 1.0)


class TypedFamilies:
    """Fits each family once, on `rows` or else on all.

    Attributes:
        resample: Whose costs `best_parents` goes by: 0 for the table's, or a resample's, from 1.
    """

    def __init__(
        self, table: Table, terms: Terms, rows: Rows | None = None, draws: Draws | None = None
    ) -> None:
        self.table, self.terms, self.draws, self.resample = table, terms, draws, 0
        self.rows = np.arange(len(table.domain)) if rows is None else rows
        count, size = len(self.rows), terms.size
        bonferroni = chdtri(1, _FALSE_ALARMS / max(size * (size - 1) / 2, 1)) / 2
        self.per_edge = max(np.log(count) / 2 + np.log(size), bonferroni)
        self.per_weight = max(np.log(count) / 4, 1.5)
        self.required = [as_set(row) for row in table.required]
        self.samples: dict[bytes, Sample] = {}
        self.mechanism = functools.cache(self._mechanism)
        self.fit = functools.cache(self._fit)

    def _mechanism(self, node: int) -> Continuous | Discrete:
        table, key = self.table, self.table.intervened[:, node].tobytes()
        if key not in self.samples:
            rows = np.intersect1d(self.rows, table.observed(node), assume_unique=True)
            self.samples[key] = Sample(self.terms, rows, table.sites(rows))
        column = table.columns[node]
        if column.kind == "continuous" or not column.varies:
            return Continuous(self.samples[key], node, node == table.target, column.any_noise)
        return Discrete(self.samples[key], column)

    def with_column(self, node: int, column: Column) -> "TypedFamilies":
        """Returns families in which a variable, as an effect, is of another kind."""
        columns = (*self.table.columns[:node], column, *self.table.columns[node + 1 :])
        other = TypedFamilies(dataclasses.replace(self.table, columns=columns), self.terms)
        other.samples = self.samples
        return other

    def outputs(self, node: int) -> int:
        """Returns how many weights each regressor of a variable takes."""
        return len(self.table.columns[node].regressors)

    def _resampled(self, sample: Sample, fitted: Fitted) -> Floats:
        assert self.draws is not None
        losses = fitted.losses(sample.selection, sample.sites)
        blocks = self.draws.block[sample.selection]
        return self.draws.extra @ np.bincount(blocks, losses, self.draws.extra.shape[1])

    def _fit(self, node: int, chosen: int) -> Family:
        mechanism, terms, table = self.mechanism(node), self.terms, self.table
        fitted, (parents, columns) = mechanism.fit(chosen), terms.layout(chosen)
        weights = terms.widths * self.outputs(node)
        charges = np.where(weights > 0, self.per_edge + self.per_weight * (weights - 1), 0)
        tiers = np.zeros(terms.size, int)
        for parent, tier, _ in parents:
            tiers[parent] = tier
        now = np.arange(terms.size), tiers
        cost = fitted.loss + float(charges[now].sum())

        gains = fitted.loss - fitted.neighbours()
        changes = charges - charges[now][:, None] - gains
        doubt = 0.3 * np.abs(gains) if isinstance(mechanism, Discrete) else 0.0
        if self.draws is not None:  # A gain of g has a standard deviation of √(2g) in resamples.
            doubt = doubt + 2.2 * np.sqrt(2 * np.abs(gains))
        added = terms.widths - terms.widths[now][:, None]
        room = len(mechanism.sample.rows) / 3 / self.outputs(node) - len(columns)
        movable = terms.offered & table.allowed[node, :, None] & (added != 0)
        movable &= added <= max(room, 0)
        movable[:, 0] &= ~table.required[node]
        others, goals = np.nonzero(movable & (changes < doubt))
        order = np.argsort(changes[others, goals], kind="stable")
        moves = [
            terms.up_to[other][goal] ^ terms.up_to[other][tiers[other]]
            for other, goal in zip(others[order].tolist(), goals[order].tolist(), strict=True)
        ]
        if isinstance(mechanism, Discrete) and len(mechanism.sample.counts) > 1:
            moves.insert(len(moves) if fitted.varies else 0, terms.site)
        costs = [cost]
        if self.draws is not None:
            costs += (cost + self._resampled(mechanism.sample, fitted)).tolist()
        return Family(costs, fitted.varies, tuple(moves))

    def _descend(self, node: int, chosen: int, movable: int) -> tuple[int, float]:
        fit, resample, fixed = self.fit, self.resample, ~movable
        family = fit(node, chosen)
        while True:
            cost = family.costs[resample]
            for move in family.moves:
                if not move & fixed and (moved := fit(node, chosen ^ move)).costs[resample] < cost:
                    chosen, family = chosen ^ move, moved
                    break
            else:
                return chosen, cost

    def best_parents(self, node: int, parents: int, candidates: int) -> tuple[int, float]:
        """Adds and drops the terms of `candidates` greedily. Returns the terms and their cost."""
        movable = self.terms.of(candidates)
        return self._descend(node, parents & movable | self.required[node], movable)

    def best_terms(self, node: int, parents: int) -> tuple[int, float]:
        """Chooses a tier for each of some parents, and keeps them all."""
        return self._descend(node, parents, self.terms.of(parents) & ~self.terms.lines)
