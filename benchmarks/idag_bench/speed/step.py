"""`idag bench step`: a whole training step, beside the same in PyTorch."""

import dataclasses
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.speed.step_cases import CASES, Case, Measured
from idag_bench.speed.timing import check_writable, has_torch, in_own_process, publish
from idag_data.errors import InputError, choose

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


def _ours(*arguments: Any) -> Any:
    from idag_bench.speed.step_jax import LEARNING_RATE, time_step

    return *time_step(*arguments), LEARNING_RATE


def _peer(*arguments: Any) -> Measured:
    from idag_bench.speed.step_torch import time_step

    return time_step(*arguments)


def _rows(case: Case, dtype: str, repeats: int, with_torch: bool) -> list[dict[str, Any]]:
    say(f"Timing {case.algorithm} on {case.backbone}")
    ours, weights, rate = in_own_process(_ours, case, dtype, repeats)
    found = {"idag_jax": ours}
    if case.with_peer and with_torch:
        found["PyTorch"] = peer = in_own_process(_peer, case, weights, dtype, rate, repeats)
        exact = dtype == "float32" and ours.device == "cpu"  # A GPU's products are coarser.
        if not abs(peer.loss - ours.loss) <= (1e-4 if exact else 5e-2) * abs(ours.loss):
            raise InputError(f"PyTorch's loss is {peer.loss} and ours {ours.loss}: not one step.")
    return [
        dataclasses.asdict(case)
        | each._asdict()
        | {"library": library, "dtype": dtype, "times_idag_jax": each.median_ms / ours.median_ms}
        for library, each in found.items()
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
    publish(rows, _COLUMNS, ["jax", "torch"][: 1 + with_torch], json_path)
