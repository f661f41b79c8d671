"""`idag bench discovery`: `learn_dag` beside the `dagma` package, on graphs that are known."""

import importlib.util
import itertools
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from idag_bench import synthetic
from idag_bench.output.console import say
from idag_bench.speed.timing import check_writable, in_own_process, publish
from idag_jax import dag

_ROWS = 1000


def _ours(X: synthetic.Floats, score: Any) -> tuple[synthetic.Floats, float]:
    start = time.perf_counter()
    return dag.learn_dag(X, score=score).adjacency, time.perf_counter() - start


def _dagma(X: synthetic.Floats, _: str) -> tuple[synthetic.Floats, float]:
    os.environ["TQDM_DISABLE"] = "1"
    from dagma.linear import DagmaLinear

    with threadpool_limits(1, "blas"):  # As for ours; more threads slow such small matrices.
        start = time.perf_counter()
        return DagmaLinear(loss_type="l2").fit(X, lambda1=0.02).T, time.perf_counter() - start


def run_benchmark(sizes: list[int], json_path: Path | None) -> None:
    """Times and scores each fit in a fresh process, so that our times include compiling."""
    check_writable(json_path)
    methods: dict[str, Any] = {"least-squares": _ours, "likelihood": _ours}
    if importlib.util.find_spec("dagma"):
        methods["dagma"] = _dagma
    else:
        say("dagma is not installed, so it is left out. The `peers` extra brings it.")
    rows = []
    for nodes, kind in itertools.product(sizes, ("random", "scale-free")):
        rng = np.random.default_rng(nodes)
        truth = synthetic.random_dag(kind, nodes, rng)  # type: ignore[arg-type]
        raw = synthetic.sample(truth, rng.standard_normal((_ROWS, nodes)))
        for (data, X), (method, fit) in itertools.product(
            {"raw": raw, "standardised": raw / raw.std(0)}.items(), methods.items()
        ):
            say(f"Fitting {method} to a {kind} graph of {nodes} nodes, {data}")
            found, seconds = in_own_process(fit, X, method)
            case = {"graph": kind, "data": data, "method": method, "nodes": nodes}
            case |= {"edges": int(np.count_nonzero(truth)), "seconds": seconds}
            rows.append(case | dag.compare(found, truth)._asdict())
    columns = {key: (key, "") for key in ("graph", "data", "method", "nodes", "edges")}
    columns |= {"seconds": ("seconds", ".1f"), "hamming_distance": ("Hamming distance", "d")}
    columns |= {key: (key, ".2f") for key in ("precision", "recall")}
    print(f"Discovery from {_ROWS:,} rows with equal Gaussian noise")
    publish(rows, columns, ["jax", "scipy", *methods.keys() & {"dagma"}], json_path)
