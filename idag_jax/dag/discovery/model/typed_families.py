"""The score of a variable of any kind given a set of terms, on the data and on bootstrap resamples.

A resample weighs each row's log-likelihood by how often the row was drawn, and keeps the full fit's
parameters. One matrix product then scores a family on every resample.
"""

import functools
import operator
from typing import Any

import numpy as np
from scipy.special import chdtri

from idag_jax.dag.discovery.model import mechanisms
from idag_jax.dag.discovery.model.families import FamilyScore, FamilyScorer, as_set
from idag_jax.dag.discovery.model.problem import Floats, Rows
from idag_jax.dag.discovery.model.table import TypedTable
from idag_jax.dag.discovery.model.terms import Terms

_FAMILYWISE_ERROR = 0.04  # Bounds the probability of any edge among independent variables.
_MAX_BLOCKS = 512  # A longer table is resampled in random blocks of rows.


class TypedFamilies(FamilyScorer):
    """Scores families with each variable's own likelihood, on `rows` or else on all.

    Attributes:
        bootstrap: Each row's block, and [resample, block]: how often a block was drawn, less 1.
    """

    def __init__(self, table: TypedTable, terms: Terms, rows: Rows | None = None) -> None:
        self.table, self.terms = table, terms
        self.rows = np.arange(len(table.domain)) if rows is None else rows
        count, size = len(self.rows), terms.size
        bonferroni = chdtri(1, _FAMILYWISE_ERROR / max(size * (size - 1) / 2, 1)) / 2
        self.edge_penalty = max(np.log(count) / 2 + np.log(size), bonferroni)
        self.weight_penalty = max(np.log(count) / 4, 1.5)
        self.required = [as_set(row) for row in table.required]
        self.bootstrap: tuple[Rows, Floats] | None = None
        self.designs: dict[bytes, mechanisms.DesignMatrix] = {}
        self.mechanism = functools.cache(self._mechanism)
        self.fit = functools.cache(self._fit)

    def _mechanism(self, node: int) -> mechanisms.Gaussian | mechanisms.Discrete:
        table, key = self.table, self.table.intervened[:, node].tobytes()
        if key not in self.designs:
            rows = np.intersect1d(self.rows, table.observational_rows(node), assume_unique=True)
            self.designs[key] = mechanisms.DesignMatrix(self.terms, rows, table.domain_codes(rows))
        data, column = self.designs[key], table.columns[node]
        if column.kind == "continuous" or column.is_constant:
            return mechanisms.Gaussian(data, node, node == table.target, column.non_gaussian)
        return mechanisms.Discrete(data, column)

    def with_table(self, table: TypedTable) -> "TypedFamilies":
        """Returns a scorer with the same regressors, whose responses may be of other kinds."""
        other = TypedFamilies(table, self.terms)
        other.designs = self.designs
        return other

    def with_bootstrap(self, resamples: int, rng: np.random.Generator) -> "TypedFamilies":
        """Returns a scorer that also scores each family on some bootstrap resamples."""
        other, blocks = self.with_table(self.table), min(len(self.rows), _MAX_BLOCKS)
        counts = rng.multinomial(blocks, np.full(blocks, 1 / blocks), resamples)
        other.bootstrap = rng.permutation(len(self.rows)) % blocks, counts - 1.0
        return other

    def num_weights(self, node: int) -> np.ndarray:
        """Returns [variable, tier]: how many weights an edge from there into `node` has."""
        return self.terms.widths * len(self.table.columns[node].regressors)

    def penalty(self, num_weights: Any) -> Any:
        """Returns the BIC penalty of an edge that has so many weights."""
        return self.edge_penalty + self.weight_penalty * (num_weights - 1)

    def _fit(self, node: int, chosen: int) -> FamilyScore:
        mechanism, terms, table = self.mechanism(node), self.terms, self.table
        fit, (parents, columns) = mechanism.fit(chosen), terms.layout(chosen)
        data, is_discrete = mechanism.data, isinstance(mechanism, mechanisms.Discrete)
        penalties = np.where(terms.widths > 0, self.penalty(self.num_weights(node)), 0)
        tiers = np.zeros(terms.size, int)
        for parent, tier, _ in parents:
            tiers[parent] = tier
        current = np.arange(terms.size), tiers
        costs = [fit.loss + float(penalties[current].sum())]

        gains = fit.loss - fit.neighbour_losses()
        changes = penalties - penalties[current][:, None] - gains
        slack = 0.3 * np.abs(gains) if is_discrete else 0.0  # There the gains are approximate.
        if self.bootstrap is not None:
            block, extra_draws = self.bootstrap
            losses = fit.row_losses(data.selection, data.domain)
            by_block = np.bincount(block[data.selection], losses, extra_draws.shape[1])
            costs += (costs[0] + extra_draws @ by_block).tolist()
            # A gain of g has a standard deviation of √(2g) over resamples.
            slack = slack + 2.2 * np.sqrt(2 * np.abs(gains))
        added = terms.widths - terms.widths[current][:, None]
        room = len(data.rows) / 3 / len(table.columns[node].regressors) - len(columns)
        movable = terms.has_tier & table.allowed[node, :, None] & (added != 0)
        movable &= added <= max(room, 0)
        movable[:, 0] &= ~table.required[node]
        promising = movable & (changes < slack)
        ranked = np.argwhere(promising)[np.argsort(changes[promising], kind="stable")].tolist()
        moves = [terms.up_to[v][tier] ^ terms.up_to[v][tiers[v]] for v, tier in ranked]
        if is_discrete and len(data.counts) > 1:
            moves.insert(len(moves) if fit.varies else 0, terms.by_domain)
        return FamilyScore(costs, fit.varies, moves, functools.reduce(operator.or_, moves, 0))

    def best_parents(self, node: int, parents: int, candidates: int) -> tuple[int, float]:
        """Adds and drops the terms of `candidates` greedily. Returns the terms and their cost."""
        return super().best_parents(node, parents, self.terms.of(candidates))

    def best_tiers(self, node: int, parents: int) -> tuple[int, float]:
        """Keeps a parent set, and chooses each parent's tier. Returns the terms and their cost."""
        return self._hill_climb(node, parents, self.terms.of(parents) & ~self.terms.lines)
