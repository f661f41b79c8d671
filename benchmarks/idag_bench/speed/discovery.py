"""`idag bench discovery`: compares `learn_dag` with other packages, on known graphs."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from idag_bench import synthetic
from idag_bench.output.console import say
from idag_bench.speed import simulations
from idag_bench.speed.discovery_peers import PEERS, installed, orient_by_truth
from idag_bench.speed.timing import Row, check_writable, in_own_process, save_figures, show_figures
from idag_bench.synthetic import Floats
from idag_data.errors import choose
from idag_jax import dag
from idag_jax.dag.discovery.diagnostics.confidence import within_rate
from idag_jax.dag.discovery.diagnostics.independence import LEVEL

PARTS = ("sizes", "tables", "confidence", "empty")

_SIZES_ROWS, _NODES, _ROWS = 1000, 20, 2000
_RESAMPLES = 20

Method = Callable[[Floats], Floats]


def _learn_dag(X: Floats, score: Any = None) -> Floats:
    return dag.learn_dag(X, score=score).adjacency


def _timed(method: Method, X: Floats) -> tuple[Floats, float]:
    with threadpool_limits(1, "blas"):  # As `learn_dag` does: threads slow down small matrices.
        start = time.perf_counter()
        return method(X), time.perf_counter() - start


def _show(title: str, rows: list[Row], formats: dict[str, str]) -> None:
    print(title)
    show_figures(rows, {key: (key.replace("_", " "), formats.get(key, "")) for key in rows[0]})


def _sizes(sizes: list[int], peers: list[str]) -> list[Row]:
    """Fits linear graphs of each size, each in a fresh process so that times include compiling."""
    methods: dict[str, Method] = {
        score: functools.partial(_learn_dag, score=score)
        for score in ("least-squares", "likelihood")
    }
    methods |= {name: PEERS[name][1] for name in peers if name == "dagma"}
    rows = []
    for nodes, kind in itertools.product(sizes, ("random", "scale-free")):
        rng = np.random.default_rng(nodes)
        truth = synthetic.random_dag(kind, nodes, rng)  # type: ignore[arg-type]
        raw = synthetic.sample(truth, rng.standard_normal((_SIZES_ROWS, nodes)))
        for (data, X), (name, method) in itertools.product(
            {"raw": raw, "standardised": raw / raw.std(0)}.items(), methods.items()
        ):
            say(f"Fitting {name} to a {kind} graph of {nodes} nodes, {data}")
            learned, seconds = in_own_process(_timed, method, X)
            case = {"graph": kind, "data": data, "method": name, "nodes": nodes}
            case |= {"edges": int(np.count_nonzero(truth)), "seconds": seconds}
            rows.append(case | dag.compare(learned, truth)._asdict())
    title = f"Linear graphs, from {_SIZES_ROWS:,} rows with equal Gaussian noise"
    _show(title, rows, {"seconds": ".1f", "precision": ".2f", "recall": ".2f"})
    return rows


def _tables(seeds: int, peers: list[str]) -> list[Row]:
    """Scores each method on the kinds of table that satisfy discovery's assumptions."""
    methods: dict[str, Method] = {"ours": _learn_dag} | {name: PEERS[name][1] for name in peers}
    rows = []
    for setting, (name, method) in itertools.product(
        simulations.WITHIN_ASSUMPTIONS, methods.items()
    ):
        scores = []
        for seed in range(seeds):
            X, truth = simulations.simulate(setting, _NODES, _ROWS, seed)
            learned, seconds = _timed(method, X)
            edges = orient_by_truth(learned, truth)
            f1 = simulations.skeleton_f1(edges, truth)
            distance = dag.compare(edges, truth).hamming_distance
            scores.append((f1, distance, seconds))
            say(f"{setting}, {name}, seed {seed}: F1 {f1:.3f}, SHD {distance}, {seconds:.1f} s")
        means = zip(("skeleton_F1", "hamming_distance", "seconds"), np.mean(scores, 0), strict=True)
        rows.append({"table": setting, "method": name} | dict(means))
    title = f"{_NODES} nodes, {2 * _NODES} edges and {_ROWS:,} rows, as means over {seeds} seeds"
    _show(title, rows, {"skeleton_F1": ".3f", "hamming_distance": ".1f", "seconds": ".1f"})
    return rows


def _counts(setting: str, seed: int) -> Row:
    """Counts the edges that the bootstrap keeps on one table, and how many are real."""
    say(f"Resampling {setting}, seed {seed}")
    X, truth = simulations.simulate(setting, _NODES, _ROWS, seed)
    graph = dag.learn_dag(X, bootstrap=_RESAMPLES)
    assert graph.confidence is not None and graph.test is not None
    edges, real = graph.adjacency != 0, truth | truth.T
    pairs = graph.test.failures + graph.test.hidden_causes
    doubted = np.isin(graph.names, [*graph.test.not_additive, *(n for pair in pairs for n in pair)])
    confident = edges & (graph.confidence >= 0.9)
    kept = within_rate(graph.confidence, edges, 0.1, doubted)
    return {
        "edges": edges.sum(),
        "real": np.sum(edges & real),
        "at_0.9": confident.sum(),
        "real_at_0.9": np.sum(confident & real),
        "at_rate_0.1": kept.sum(),
        "real_at_rate_0.1": np.sum(kept & real),
        "settled": graph.settled.sum(),
        "settled_rightly": np.sum(graph.settled & truth),
        "graphs_doubted": graph.test.p_value < LEVEL or bool(graph.test.not_additive),
    }


def _confidence(seeds: int) -> list[Row]:
    """Sums `_counts` over the seeds, for every kind of table."""
    rows = []
    for setting in simulations.WITHIN_ASSUMPTIONS | simulations.OUTSIDE_ASSUMPTIONS:
        counts = [_counts(setting, seed) for seed in range(seeds)]
        rows.append({"table": setting} | {k: int(sum(c[k] for c in counts)) for k in counts[0]})
    _show(f"Edges over {seeds} seeds, with {_RESAMPLES} resamples", rows, {})
    return rows


def _empty(seeds: int) -> list[Row]:
    """Counts how often an edge is reported among independent columns."""
    rows = []
    for count in (200, _ROWS):
        say(f"Fitting unrelated columns of {count:,} rows")
        tables = (simulations.unrelated(_NODES, count, seed).X for seed in range(10 * seeds))
        wrong = sum(bool(_learn_dag(X).any()) for X in tables)
        rows.append({"rows": count, "graphs": 10 * seeds, "with_an_edge": wrong})
    _show(f"{_NODES} unrelated, skewed columns", rows, {})
    return rows


def run_benchmark(
    parts: list[str], sizes: list[int], seeds: int, peers: list[str], json_path: Path | None
) -> None:
    """Runs the given parts, or all of `PARTS`, and saves the figures after each."""
    check_writable(json_path)
    parts = [choose(part, PARTS, "part") for part in parts or PARTS]
    peers = [choose(peer, [*PEERS, "none"], "peer") for peer in peers or PEERS]
    peers = installed([peer for peer in peers if peer != "none"])
    runs = {
        "sizes": lambda: _sizes(sizes, peers),
        "tables": lambda: _tables(seeds, peers),
        "confidence": lambda: _confidence(seeds),
        "empty": lambda: _empty(seeds),
    }
    rows: list[Row] = []
    for part in parts:
        rows += [row | {"part": part} for row in runs[part]()]
        save_figures(rows, ["jax", "scipy", *(PEERS[peer][0] for peer in peers)], json_path)
