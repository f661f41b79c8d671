"""Every candidate, fitted to one set of rows; and a blend of them, as arrays that predict."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from idag_jax.solvers.linear.solver import Floats, Rows
from idag_jax.solvers.tables import linear, trees
from idag_jax.solvers.tables.network import Networks, fit_networks
from idag_jax.solvers.tables.ramps import Ramps, fit_ramps
from idag_jax.solvers.tables.trees import Boosted, Forest, forest_of
from idag_jax.solvers.threads import is_small, threads_again
from idag_jax.solvers.watching import stage

_EPOCHS = {"networks, briefly trained": 6, "networks": 25}
_ROWS_AT_ONCE = 8192
_LEAST_ROWS = 60  # With fewer, networks and trees are not worth their time.

NAMES = (
    "the mean",
    *linear.CANDIDATES,
    *_EPOCHS,
    *(f"{kind} boosted trees{stage}" for kind in ("shallow", "deep") for stage in trees.STAGES),
)
"""The candidates, in the order of `Portfolio.outputs`."""

PRIOR = np.array([2, *[0.6] * (len(linear.CANDIDATES) - 1), 1, 2, 2, 0.5, 0.5, 1, 0.5, 1, 1.5])
"""Their weights before any evidence. The linear models are alike, so each has little."""


class Blend(NamedTuple):
    """Holds a weighted sum of candidates. The linear ones add up to one head."""

    ramps: Ramps
    head: Any
    """[ramps + 1, outputs]"""
    networks: Networks
    forest: Forest

    def __call__(self, x: Float[Array, "rows features"]) -> Float[Array, "rows outputs"]:
        if not self.head.size:
            raise ValueError("This state has not been solved: see `Solver.solve`.")
        with jax.default_matmul_precision("highest"):
            basis = self.ramps(jnp.asarray(x))
            outputs = basis @ self.head[:-1] + self.head[-1]
            if self.networks.last.size:
                outputs += self.networks(basis).sum(0)
            return outputs + self.forest(x) if self.forest.root.size else outputs


def empty(kind: Any) -> Any:
    """Gives one of the tuples above with no values, as an unsolved state holds it."""
    if kind is Blend:
        return Blend(empty(Ramps), np.zeros(0, "f"), empty(Networks), empty(Forest))
    return kind(*[np.zeros(0, np.float32)] * len(kind._fields))


class Portfolio:
    """Fits every candidate. The mean stands in for those at the end that the rows do not suit."""

    def __init__(self, rows: Rows, outputs: int, seed: int) -> None:
        self.ramps = fit_ramps(rows.x)
        mean = np.zeros((len(self.ramps.feature) + 1, outputs), np.float32)
        if rows.y.dtype.kind == "f":
            mean[-1] = rows.y.mean()
        else:
            mean[-1] = np.log(np.bincount(rows.y, minlength=outputs) + 0.01) - np.log(len(rows.y))
        enough = len(rows.y) >= _LEAST_ROWS and np.ptp(rows.y) > 0
        grows = enough and outputs <= trees.MOST_CLASSES
        stop = threading.Event()
        train = functools.partial(fit_networks, rows, self.ramps, outputs, seed=seed, stop=stop)
        with ThreadPoolExecutor(1) as beside:  # A small table's other fits leave a core free.
            mapping: Any = beside.map if is_small(rows.x.size) else map
            try:
                networks = mapping(train, _EPOCHS.values() if enough else ())
                with stage("linear models"):
                    self.heads = np.stack([mean, *linear.fit_linear(rows, self.ramps, outputs)])
                self.boosted = []
                for deep in (False, True) if grows else ():
                    with stage("boosted trees"), threads_again(rows.x.size):
                        self.boosted.append(Boosted(rows, outputs, deep, seed))
                with stage("networks"):
                    self.networks = list(networks)
            finally:
                stop.set()  # After a signal or an error, the other thread is not waited for long.

    def _each(self, x: Floats) -> Iterator[Floats]:
        basis = self.ramps(x)
        yield from basis @ self.heads[:, :-1] + self.heads[:, -1:]
        yield from (networks(basis).mean(0) for networks in self.networks)
        for boosted in self.boosted:
            yield from boosted.outputs(x)

    def outputs(self, x: Floats) -> Floats:
        """Gives [candidates, rows, outputs]."""
        found = np.tile(self.heads[0, -1], (len(NAMES), len(x), 1))
        for rows in (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(x), _ROWS_AT_ONCE)):
            for index, own in enumerate(self._each(x[rows])):
                found[index, rows] = own
        return found

    def blend(self, weights: Floats, bias: Floats) -> Blend:
        """Gives the model whose outputs are `bias` plus the weighted sum of the candidates'."""
        counts = len(self.heads), len(self.networks), len(self.boosted) * len(trees.STAGES)
        of_heads, of_networks, of_trees, unfitted = np.split(weights, np.cumsum(counts))
        head = np.tensordot(of_heads, self.heads, 1)
        head[-1] += bias + unfitted.sum() * self.heads[0, -1]
        grown = []
        for boosted, shares in zip(self.boosted, of_trees.reshape(2, -1), strict=False):
            own, start = boosted.blended(shares)
            grown += own
            head[-1] += start
        used = [
            each._replace(last=each.last * np.float32(weight / len(each.last)))
            for each, weight in zip(self.networks, of_networks, strict=True)
            if weight
        ]
        networks = jax.tree.map(lambda *each: np.concatenate(each), *used) if used else None
        return Blend(
            self.ramps,
            head.astype(np.float32),
            networks or empty(Networks),
            forest_of(grown) if grown else empty(Forest),
        )
