"""How every benchmark measures and reports."""

import importlib.util
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from idag_bench.output.console import say, show_table
from idag_bench.output.destinations import check_file, is_versioned
from idag_bench.output.files import refuse_url, write_json
from idag_bench.settings.allocator import reuse_memory
from idag_data import InputError
from idag_data.cores import usable_cores

SECONDS_FOR_A_STEP = 20.0  # Enough that the few steps in which the heap grows are no majority.
_FEWEST_REPEATS = 3


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def median_milliseconds(call: Callable[[], Any], repeats: int, seconds: float = 3.0) -> float:
    """Returns the median time of `call`, which must block and must already have run once.

    Once `seconds` have passed, three repeats are enough.
    """
    times: list[float] = []
    while len(times) < repeats:
        times.append(milliseconds(call))
        if len(times) >= _FEWEST_REPEATS and sum(times) > 1e3 * seconds:
            break
    return statistics.median(times)


def peak_megabytes(device_bytes: int | None = None) -> float | None:
    """Returns the accelerator's peak memory if given, or else this process's (Linux only)."""
    if device_bytes or not (status := Path("/proc/self/status")).exists():
        return device_bytes and device_bytes / 1e6
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _fresh_process() -> None:
    reuse_memory()  # For the peers as for us.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Compile times are to be real.


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a function in a fresh process, as JAX's and PyTorch's threads disturb each other."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _fresh_process) as pool:
        return pool.submit(function, *arguments).result()


def has_torch() -> bool:
    if not (found := importlib.util.find_spec("torch") is not None):
        say("PyTorch is not installed, so it is left out. The `peers` extra brings it.")
    return found


def check_writable(json_path: Path | None) -> None:
    if json_path:
        refuse_url(json_path)
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise InputError(f"--json must name a file in a folder that exists, not {json_path}.")
    if json_path:
        check_file(json_path, "bench", lambda p: is_versioned(p, "machine"), option="--json")


def show_figures(rows: list[dict[str, Any]], columns: dict[str, tuple[str, str]]) -> None:
    """Prints the `columns`, each with a title and a format."""
    show_table(
        [title for title, _ in columns.values()],
        [
            ["" if r[key] is None else format(r[key], spec) for key, (_, spec) in columns.items()]
            for r in rows
        ],
        text_columns=sum(isinstance(rows[0][key], str) for key in columns),
    )


def save_figures(rows: list[dict[str, Any]], libraries: list[str], json_path: Path | None) -> None:
    if json_path:
        versions = {library: metadata.version(library) for library in libraries}
        machine = {"platform": platform.platform(), "cpus": usable_cores(), "versions": versions}
        write_json(json_path, {"format_version": 1, "machine": machine, "results": rows})


def publish(
    rows: list[dict[str, Any]],
    columns: dict[str, tuple[str, str]],
    libraries: list[str],
    json_path: Path | None,
) -> None:
    show_figures(rows, columns)
    save_figures(rows, libraries, json_path)
