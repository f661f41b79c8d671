"""Simulated tables with a known graph, some within discovery's assumptions and some outside."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from idag_bench.synthetic import Floats, random_dag, sample
from idag_jax.dag.discovery.search.orderings import topological_order


class Simulation(NamedTuple):
    """Holds a table and its graph."""

    X: Floats
    """[rows, nodes], standardised. Categorical columns are coded as numbers, and not marked."""
    edges: NDArray[np.bool_]
    """[effect, cause]"""


Mechanism = Callable[[Floats, Floats, np.random.Generator], Floats]
"""Draws a variable from its parents, [rows, parents], and their weights."""

_CURVES: tuple[Callable[[Floats], Floats], ...] = (
    lambda z: np.tanh(2 * z),
    lambda z: np.sin(2 * z),
    np.square,
    np.abs,
    lambda z: np.logaddexp(0, 3 * z),
    lambda z: np.exp(-(z**2)),
)


def _standardised(X: Floats) -> Floats:
    return (X - X.mean(0)) / X.std(0)


def _ancestral(mechanism: Mechanism, A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    """Draws each variable from its parents, in topological order."""
    X = np.zeros((rows, len(A)))
    for node in topological_order(A != 0, range(len(A))):
        parents = A[node] != 0
        X[:, node] = _standardised(mechanism(X[:, parents], A[node, parents], rng))
    return X


def _linear(A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    return sample(A, rng.standard_normal((rows, len(A))))


def _additive(parents: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
    value = rng.standard_normal(len(parents))
    for z, weight in zip(parents.T, weights, strict=True):
        value += weight * _standardised(_CURVES[rng.integers(len(_CURVES))](z + rng.uniform(-1, 1)))
    return value


def _mixed(parents: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
    """Draws a continuous variable, or a binary, ordinal, count or categorical one."""
    signal, kind = parents @ weights, rng.choice(5, p=[0.4, 0.15, 0.15, 0.15, 0.15])
    latent = signal + rng.standard_normal(len(signal))
    if kind == 0:
        return latent
    if kind == 1:
        return 1.0 * (rng.random(len(signal)) < expit(signal + rng.uniform(-1, 1)))
    if kind == 2:
        return 1.0 * np.digitize(latent, np.quantile(latent, [0.15, 0.4, 0.7, 0.9]))
    if kind == 3:
        return 1.0 * rng.poisson(np.exp(0.7 + 0.6 * signal / max(signal.std(), 1)))
    logits = parents @ (weights[:, None] * rng.standard_normal((len(weights), 4)))
    return 1.0 * np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def _interacting(parents: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
    products = np.tanh(parents) * np.roll(np.tanh(parents), 1, axis=1)
    return (parents + 1.5 * products) @ weights + rng.standard_normal(len(parents))


def _heteroscedastic(parents: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
    spread = np.exp(np.tanh(parents @ rng.standard_normal(len(weights))))
    return parents @ weights + spread * rng.standard_normal(len(parents))


def _log_normal(A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    return np.exp(_standardised(_linear(A, rows, rng)))


def _confounded(A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    """Gives one pair of variables in every five nodes a common cause that is not in the table."""
    noise = rng.standard_normal((rows, len(A)))
    for _ in range(len(A) // 5):
        noise[:, rng.choice(len(A), 2, replace=False)] += rng.standard_normal((rows, 1))
    return sample(A, noise)


def _noisily_measured(A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    """Adds measurement error to each variable, with a quarter of its standard deviation."""
    X = _ancestral(lambda parents, w, rng: parents @ w + rng.standard_normal(rows), A, rows, rng)
    return X + 0.25 * rng.standard_normal(X.shape)


def _outliers(A: Floats, rows: int, rng: np.random.Generator) -> Floats:
    X = _standardised(_linear(A, rows, rng))
    return X + (rng.random(X.shape) < 0.003) * 30 * rng.standard_normal(X.shape)


Simulator = Callable[[Floats, int, np.random.Generator], Floats]

WITHIN_ASSUMPTIONS: dict[str, Simulator] = {
    "linear Gaussian": _linear,
    "additive non-linear": partial(_ancestral, _additive),
    "log-normal margins": _log_normal,
    "mixed types": partial(_ancestral, _mixed),
}
OUTSIDE_ASSUMPTIONS: dict[str, Simulator] = {
    "heavy tails": lambda A, rows, rng: sample(A, rng.standard_t(2, (rows, len(A)))),
    "skewed noise": lambda A, rows, rng: sample(A, rng.exponential(1, (rows, len(A)))),
    "outliers": _outliers,
    "interactions": partial(_ancestral, _interacting),
    "uneven noise": partial(_ancestral, _heteroscedastic),
    "hidden causes": _confounded,
    "measurement error": _noisily_measured,
}


def simulate(setting: str, nodes: int, rows: int, seed: int) -> Simulation:
    """Draws a graph with two edges for each node, and a table from it."""
    rng = np.random.default_rng(seed)
    A = random_dag("random", nodes, rng)
    return Simulation(
        _standardised((WITHIN_ASSUMPTIONS | OUTSIDE_ASSUMPTIONS)[setting](A, rows, rng)), A != 0
    )


def unrelated(nodes: int, rows: int, seed: int) -> Simulation:
    """Draws independent log-normal columns, of mild to extreme skew."""
    rng = np.random.default_rng(seed)
    X = rng.lognormal(0, rng.uniform(0.5, 2.5, nodes), (rows, nodes))
    return Simulation(_standardised(X), np.zeros((nodes, nodes), bool))


def skeleton_f1(learned: NDArray[np.bool_], edges: NDArray[np.bool_]) -> float:
    """Returns the F1 score of the learned edges, ignoring their directions."""
    learned, edges = learned | learned.T, edges | edges.T
    return float(2 * np.sum(learned & edges) / (learned.sum() + edges.sum()))
