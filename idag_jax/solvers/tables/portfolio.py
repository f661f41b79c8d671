"""Fits all of a table's candidate models, and stores a blend of them as arrays that predict."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from idag_jax.solvers.progress import stage
from idag_jax.solvers.tables import linear, trees
from idag_jax.solvers.tables.network import Networks, fit_networks
from idag_jax.solvers.tables.ramps import Ramps, fit_ramps
from idag_jax.solvers.tables.trees import BoostedTrees, Forest, join_trees
from idag_jax.solvers.threads import is_small, limit_threads
from idag_jax.solvers.training_set import Floats, TrainingSet, is_regression

_EPOCHS = {"networks, briefly trained": 6, "networks": 25}
_ROWS_AT_ONCE = 8192
_MIN_ROWS = 60  # With fewer, networks and trees are not worth their time.
_EMPTY = np.zeros(0, np.float32)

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
    """Holds a weighted sum of candidates. A part that it does not use has empty arrays."""

    ramps: Ramps = Ramps(*[_EMPTY] * len(Ramps._fields))
    head: Any = _EMPTY
    """[ramps + 1, outputs]: the sum of the linear candidates."""
    networks: Networks = Networks(*[_EMPTY] * len(Networks._fields))  # type: ignore[arg-type]
    forest: Forest = Forest(*[_EMPTY] * len(Forest._fields))

    def __call__(self, x: Float[Array, "rows features"]) -> Float[Array, "rows outputs"]:
        if not self.head.size:
            raise ValueError("This state has not been solved: see `Solver.solve`.")
        with jax.default_matmul_precision("highest"):
            basis = self.ramps(jnp.asarray(x))
            outputs = basis @ self.head[:-1] + self.head[-1]
            if self.networks.last.size:
                outputs += self.networks(basis).sum(0)
            return outputs + self.forest(x) if self.forest.root.size else outputs


class Portfolio:
    """Fits every candidate. The mean stands in for networks and trees that the rows do not suit."""

    def __init__(self, data: TrainingSet, outputs: int, seed: int) -> None:
        self.ramps, y, small = fit_ramps(data.x), data.y, is_small(data.x.size)
        mean = np.zeros((len(self.ramps.feature) + 1, outputs), np.float32)
        if is_regression(y):
            mean[-1] = y.mean()
        else:
            mean[-1] = np.log(np.bincount(y, minlength=outputs) + 0.01) - np.log(len(y))
        enough, stop = len(y) >= _MIN_ROWS and np.ptp(y) > 0, threading.Event()
        train = functools.partial(fit_networks, data, self.ramps, outputs, seed=seed, stop=stop)
        with ThreadPoolExecutor(1) as background, ExitStack() as on_exit:
            on_exit.callback(stop.set)  # After a signal or an error, the thread must not go on.
            mapping: Any = background.map if small else map  # Small fits leave a core free.
            networks = mapping(train, _EPOCHS.values() if enough else ())
            with stage("linear models"):
                fits = linear.fit_linear(data, self.ramps, outputs)
                heads, self.statuses = zip(*fits, strict=True)
            self.heads, self.boosted = np.stack([mean, *heads]), []
            for deep in (False, True) if enough and outputs <= trees.MAX_CLASSES else ():
                # A long fit gives up the cores that other jobs have taken since it began.
                threads = nullcontext() if small else limit_threads(data.x.size, "openmp")
                with threads, stage("boosted trees"):
                    self.boosted.append(BoostedTrees(data, outputs, deep, seed))
            with stage("networks"):
                self.networks = list(networks)

    def _fitted_outputs(self, x: Floats) -> Iterator[Floats]:
        basis = self.ramps(x)
        yield from basis @ self.heads[:, :-1] + self.heads[:, -1:]
        yield from (networks(basis).mean(0) for networks in self.networks)
        for boosted in self.boosted:
            yield from boosted.outputs(x)

    def outputs(self, x: Floats) -> Floats:
        """Returns every candidate's outputs, [candidates, rows, outputs]."""
        result = np.tile(self.heads[0, -1], (len(NAMES), len(x), 1))
        for rows in (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(x), _ROWS_AT_ONCE)):
            for candidate, outputs in enumerate(self._fitted_outputs(x[rows])):
                result[candidate, rows] = outputs
        return result

    def blend(self, weights: Floats, bias: Floats) -> Blend:
        """Returns the model whose outputs are `bias` plus the weighted sum of the candidates'."""
        counts = len(self.heads), len(self.networks), len(self.boosted) * len(trees.STAGES)
        of_heads, of_networks, of_trees, unfitted = np.split(weights, np.cumsum(counts))
        head = np.tensordot(of_heads, self.heads, 1)
        head[-1] += bias + unfitted.sum() * self.heads[0, -1]
        all_trees = []
        for boosted, shares in zip(self.boosted, of_trees.reshape(2, -1), strict=False):
            weighted_trees, tree_bias = boosted.weighted_sum(shares)
            all_trees += weighted_trees
            head[-1] += tree_bias
        ensembles = [
            networks._replace(last=networks.last * np.float32(weight / len(networks.last)))
            for networks, weight in zip(self.networks, of_networks, strict=True)
            if weight
        ]
        blend = Blend(self.ramps, head.astype(np.float32))
        if ensembles:
            blend = blend._replace(networks=jax.tree.map(lambda *a: np.concatenate(a), *ensembles))
        return blend._replace(forest=join_trees(all_trees)) if all_trees else blend
