"""`idag bench dag`: the time and the error of each constraint with its gradient."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.output.console import say
from idag_bench.output.destinations import check_file
from idag_bench.output.files import write_figure
from idag_bench.speed import dag_cases
from idag_bench.speed.dag_cases import DENSE_CONSTRAINTS, LARGE_CONSTRAINTS, Timing, Workload
from idag_bench.speed.dag_plot import figure_of
from idag_bench.speed.timing import Row, check_writable, has_torch, in_own_process, show_and_save
from idag_data import InputError
from idag_data.errors import choose

_BUILT_IN = (*DENSE_CONSTRAINTS, *LARGE_CONSTRAINTS)
_MOST_ENTRIES = 20_000_000
_SIZES, _STACKED_SIZE, _LARGE_SIZE = (17, 65, 257, 513, 1025, 2049), 33, 100_000
_NODES_FOR_ERRORS = 257
_PLOT_MARK = "idag bench dag"
_COLUMNS = {
    "constraint": ("constraint", ""),
    "matrix": ("matrix", ""),
    "method": ("method", ""),
    "nodes": ("nodes", "d"),
    "compile_ms": ("compile ms", ".0f"),
    "median_ms": ("median ms", ".3f"),
    "spread": ("spread", ".0%"),
    "products": ("products", ".1f"),
    "matrices_held": ("matrices held", ".1f"),
    "times_idag_jax": ("× idag_jax", ".1f"),
    "h_error": ("h error", ".0e"),
    "gradient_error": ("∇ error", ".0e"),
}


def _error(value: Any, truth: Any) -> float | None:
    """Computes the relative error, or the absolute error where the truth is zero."""
    if value is None:
        return None
    return float(np.linalg.norm(value - truth) / (np.linalg.norm(truth) or 1))


def _rows(work: Workload, graph: str, timings: list[Timing]) -> list[Row]:
    """Compares the timings on one graph with the first, which is ours, and with the truth."""
    if work.constraint in _BUILT_IN:
        h, gradient = dag_cases.truth(work, graph)
    else:
        h, gradient = in_own_process("idag_bench.speed.dag_jax:users_truth", work, graph)
    quartiles = [np.percentile(timing.times_ms, [25, 50, 75]).tolist() for timing in timings]
    return [
        {
            "constraint": work.constraint,
            "nodes": work.nodes,
            "matrix": graph,
            "method": timing.method,
            "device": timing.device,
            "compile_ms": timing.compile_ms,
            "median_ms": median,
            "quartiles_ms": [low, high],
            "spread": (high - low) / median,
            "products": median / timing.product_ms,
            "matrices_held": timing.matrices_held,
            "times_idag_jax": median / quartiles[0][1],
            "true_h": float(np.mean(h)),
            "h_error": _error(timing.h, h),
            "gradient_error": _error(timing.gradient, gradient),
        }
        for timing, (low, median, high) in zip(timings, quartiles, strict=True)
    ]


def _sizes(constraint: str, nodes: Sequence[int], graphs: int) -> Sequence[int]:
    """Returns the sizes to time a constraint at, and refuses one that is too large."""
    if constraint in LARGE_CONSTRAINTS:
        if graphs > 1:
            raise InputError(f"--graphs is for dense graphs, and not for {constraint}.")
        return nodes or [_LARGE_SIZE]
    sizes = nodes or (_SIZES if graphs == 1 else [_STACKED_SIZE])
    if (entries := graphs * max(sizes) ** 2) > _MOST_ENTRIES:
        raise InputError(
            f"{entries:,} matrix entries are over the limit of {_MOST_ENTRIES:,}. For a larger "
            "graph, give --constraint sparse or --constraint low_rank."
        )
    return sizes


def _check_plot(plot: Path, constraints: Sequence[str]) -> None:
    if plot.suffix.lower() != ".png" or not plot.parent.is_dir():
        raise InputError(f"--plot must name a .png file in a folder that exists, not {plot}.")
    if set(constraints) <= set(LARGE_CONSTRAINTS):
        raise InputError("--plot draws the constraints on dense graphs. Add one, such as log_det.")
    check_file(
        plot, "bench", lambda path: _PLOT_MARK.encode() in path.read_bytes(), option="--plot"
    )


def run_benchmark(
    constraints: Sequence[str],
    nodes: Sequence[int],
    graphs: int,
    repeats: int,
    precision: str,
    json_path: Path | None,
    plot: Path | None,
) -> None:
    """Times the `constraints`, by default all, at these numbers of `nodes` or the usual ones."""
    check_writable(json_path)
    precision = choose(precision, ("float32", "tensorfloat32", "bfloat16"), "precision")
    constraints = [
        name if ":" in name else choose(name, _BUILT_IN, "constraint")
        for name in constraints or (_BUILT_IN if graphs == 1 else DENSE_CONSTRAINTS)
    ]
    sizes = {name: _sizes(name, nodes, graphs) for name in constraints}
    if plot:
        _check_plot(plot, constraints)
    libraries, rows = ["jax", *["torch"] * has_torch()], []
    for constraint, own_sizes in sizes.items():
        size_for_errors = plot and min(own_sizes, key=lambda size: abs(size - _NODES_FOR_ERRORS))
        for size in own_sizes:
            say(f"Timing {constraint} at {size:,} nodes")
            work = dag_cases.workload(constraint, size, graphs, near_dags=size == size_for_errors)
            timings = in_own_process("idag_bench.speed.dag_jax:time_jax", work, repeats, precision)
            if "torch" in libraries:
                timings += in_own_process("idag_bench.speed.dag_torch:time_torch", work, repeats)
            for graph in work.graphs:
                rows += _rows(work, graph, [timing for timing in timings if timing.graph == graph])

    devices = ", ".join(sorted({row["device"] for row in rows}))
    print(
        f"h and its gradient in {precision} on {devices}", *[f"for {graphs} graphs"] * (graphs > 1)
    )
    show_and_save(rows, _COLUMNS, libraries, json_path)
    if plot:
        write_figure(plot, figure_of(rows), 110, _PLOT_MARK)
