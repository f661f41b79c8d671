"""Other packages' discovery methods, with their defaults. Each returns an [effect, cause] matrix.

An edge that a method leaves undirected appears in both directions.
"""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from idag_bench.output.console import say
from idag_bench.synthetic import Floats

_MLP_SPEEDUP = 50  # Its default schedule can take an hour for 20 nodes.


def dagma(X: Floats) -> Floats:
    os.environ["TQDM_DISABLE"] = "1"
    from dagma.linear import DagmaLinear

    return DagmaLinear(loss_type="l2").fit(X, lambda1=0.02).T


def dagma_mlp(X: Floats) -> Floats:
    """Runs DAGMA's MLP for a fiftieth of its default steps, at fifty times the learning rate."""
    os.environ["TQDM_DISABLE"] = "1"
    import torch
    from dagma.nonlinear import DagmaMLP, DagmaNonlinear

    torch.manual_seed(0)
    torch.set_num_threads(1)
    steps = {"warm_iter": 50_000 // _MLP_SPEEDUP, "max_iter": 80_000 // _MLP_SPEEDUP}
    solver = DagmaNonlinear(DagmaMLP([X.shape[1], 10, 1]))
    return solver.fit(X, lr=2e-4 * _MLP_SPEEDUP, checkpoint=1000 // _MLP_SPEEDUP, **steps).T


def _from_marks(marks: Any) -> Floats:
    """Converts causal-learn's graph, whose [i, j] is the mark at i: 1 (arrowhead) or −1 (tail)."""
    return 1.0 * ((marks == 1) | (marks == -1) & (marks.T == -1))


def pc(X: Floats) -> Floats:
    from causallearn.search.ConstraintBased.PC import pc

    return _from_marks(pc(X, show_progress=False).G.graph)


def ges(X: Floats) -> Floats:
    from causallearn.search.ScoreBased.GES import ges

    return _from_marks(ges(X)["G"].graph)


PEERS: dict[str, tuple[str, Callable[[Floats], Floats]]] = {
    "dagma": ("dagma", dagma),
    "dagma-mlp": ("dagma", dagma_mlp),
    "pc": ("causal-learn", pc),
    "ges": ("causal-learn", ges),
}
"""Each peer's package and function, by name."""


def installed(names: list[str]) -> list[str]:
    """Returns the named peers that are installed, and tells the user of the others."""
    usable = [name for name in names if importlib.util.find_spec(PEERS[name][0].replace("-", ""))]
    if missing := [name for name in names if name not in usable]:
        say(f"Not installed, and so left out: {', '.join(missing)}. The `peers` extra has them.")
    return usable


def orient_by_truth(learned: Floats, truth: np.ndarray) -> np.ndarray:
    """Directs each undirected edge, as in the true graph if it is there. This favours the peer."""
    edges = learned != 0
    both = edges & edges.T
    return edges & ~both | both & np.where(truth | truth.T, truth, np.tri(len(truth), dtype=bool))
