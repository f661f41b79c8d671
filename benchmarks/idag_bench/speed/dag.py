"""`idag bench dag`: the time and the error of h with its gradient, in float32."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from idag_bench.output.console import say
from idag_bench.speed.dag_contenders import LAYER, Matrices, Timing, time_jax, time_torch
from idag_bench.speed.timing import check_writable, has_torch, in_own_process, show_and_save
from idag_data import InputError

_MOST_ENTRIES = 20_000_000


def example_matrices(nodes: int, graphs: int = 1) -> Matrices:
    """Builds three graphs whose norms call for different amounts of work.

    "initial" is iDAG's start. "mid-training" imitates a trained graph: label parents around 1 and
    every other edge around 0.005. In "dense", A∘A has spectral radius 8 and h is about 3,000.
    Several `graphs` of a kind make a stack.
    """
    rng = np.random.default_rng(nodes)
    initial = np.zeros((nodes, nodes) if graphs == 1 else (graphs, nodes, nodes))
    initial[..., -1, :-1] = 1
    noise = rng.standard_normal(initial.shape) * (1 - np.eye(nodes))
    matrices = {
        "initial": initial,
        "mid-training": initial * rng.uniform(0, 1.5, nodes) + 0.005 * noise,
        "dense": noise * np.sqrt(8 / nodes),
    }
    return {name: A.astype(np.float32) for name, A in matrices.items()}


def _truth(A: NDArray[np.floating]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    A = A.astype(np.float64)
    E = scipy.linalg.expm(A * A)
    return np.sum(E.diagonal(0, -2, -1) - 1, -1), 2 * A * E.swapaxes(-2, -1)


def _error(value: Any, truth: Any) -> float:
    """Computes the relative error, or the absolute error where the truth is zero."""
    return float(np.linalg.norm(value - truth) / (np.linalg.norm(truth) or 1))


def _rows(nodes: int, matrices: Matrices, timings: list[Timing]) -> list[dict[str, Any]]:
    rows = []
    for name, A in matrices.items():
        h, gradient = _truth(A)
        mine = [timing for timing in timings if timing.matrix == name]
        layer = next(timing for timing in mine if timing.method == LAYER)
        rows += [
            {
                "nodes": nodes,
                "matrix": name,
                "method": timing.method,
                "device": timing.device,
                "compile_ms": timing.compile_ms,
                "median_ms": timing.median_ms,
                "products": timing.median_ms / timing.product_ms,
                "matrices_held": timing.matrices_held,
                "times_idag_jax": timing.median_ms / layer.median_ms,
                "h_error": _error(timing.h, h),
                "gradient_error": None
                if timing.gradient is None
                else _error(timing.gradient, gradient),
            }
            for timing in mine
        ]
    return rows


def run_benchmark(sizes: list[int], graphs: int, repeats: int, json_path: Path | None) -> None:
    check_writable(json_path)
    if (entries := graphs * max(sizes) ** 2) > _MOST_ENTRIES:
        raise InputError(f"{entries:,} matrix entries are over the limit of {_MOST_ENTRIES:,}.")
    libraries = {"jax": time_jax}
    if has_torch():
        libraries["torch"] = time_torch
    rows = []
    for nodes in sizes:
        matrices, timings = example_matrices(nodes, graphs), []
        for library, measure in libraries.items():
            say(f"Timing {library} at {nodes} nodes")
            timings += in_own_process(measure, matrices, repeats)
        rows += _rows(nodes, matrices, timings)

    columns = {
        "matrix": ("matrix", ""),
        "method": ("method", ""),
        "nodes": ("nodes", "d"),
        "compile_ms": ("compile ms", ".0f"),
        "median_ms": ("median ms", ".3f"),
        "products": ("products", ".1f"),
        "matrices_held": ("matrices held", ".1f"),
        "times_idag_jax": ("× idag_jax", ".1f"),
        "h_error": ("h error", ".0e"),
        "gradient_error": ("∇ error", ".0e"),
    }
    devices = ", ".join(sorted({row["device"] for row in rows}))
    print(f"h and its gradient in float32 on {devices}", *[f"for {graphs} graphs"] * (graphs > 1))
    show_and_save(rows, columns, list(libraries), json_path)
