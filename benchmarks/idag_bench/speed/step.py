"""`idag bench step`: times a whole training step, and the same step in PyTorch."""

import dataclasses
from pathlib import Path

from idag_bench.output.console import say
from idag_bench.speed.step_cases import CASES, Case
from idag_bench.speed.step_jax import time_step
from idag_bench.speed.timing import Row, check_writable, has_torch, in_own_process, show_and_save
from idag_data.errors import InputError, choose

_PEER = "idag_bench.speed.step_torch:time_step"
_COLUMNS = {
    "backbone": ("backbone", ""),
    "algorithm": ("algorithm", ""),
    "library": ("library", ""),
    "batch": ("batch", "d"),
    "domains": ("domains", "d"),
    "classes": ("classes", "d"),
    "first_ms": ("first ms", ",.0f"),
    "median_ms": ("median ms", ",.2f"),
    "times_idag_jax": ("× idag_jax", ".2f"),
    "peak_mb": ("peak MB", ",.0f"),
    "loss": ("first loss", ".5f"),
}


def _rows(case: Case, dtype: str, repeats: int, with_torch: bool) -> list[Row]:
    """Times one case in each library, and checks that their first losses agree."""
    say(f"Timing {case.algorithm} on {case.backbone}")
    ours, weights = in_own_process(time_step, case, dtype, repeats)
    results = {"idag_jax": ours}
    if case.with_peer and with_torch:
        results["PyTorch"] = peer = in_own_process(_PEER, case, weights, dtype, repeats)
        exact = dtype == "float32" and ours.device == "cpu"  # A GPU multiplies less precisely.
        if not abs(peer.loss - ours.loss) <= (1e-4 if exact else 5e-2) * abs(ours.loss):
            raise InputError(
                f"PyTorch's loss is {peer.loss} and ours is {ours.loss}, so they do not compute "
                "the same step, and their times cannot be compared."
            )
    shared = dataclasses.asdict(case) | {"dtype": dtype}
    return [
        shared | m._asdict() | {"library": library, "times_idag_jax": m.median_ms / ours.median_ms}
        for library, m in results.items()
    ]


def run_benchmark(
    names: list[str], batch: int | None, dtype: str, repeats: int, json_path: Path | None
) -> None:
    check_writable(json_path)
    dtype, with_torch = choose(dtype, ("float32", "bfloat16"), "dtype"), has_torch()
    cases = [case for name in names for case in CASES[choose(name, CASES, "case")]]
    cases = [dataclasses.replace(case, batch=batch or case.batch) for case in cases]
    rows = [row for case in cases for row in _rows(case, dtype, repeats, with_torch)]
    print(f"A training step in {dtype} on {rows[0]['device']}")
    show_and_save(rows, _COLUMNS, ["jax", "torch"] if with_torch else ["jax"], json_path)
