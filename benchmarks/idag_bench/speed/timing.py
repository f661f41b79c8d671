"""Timing, process isolation and reporting, shared by all the benchmarks."""

import importlib.util
import multiprocessing
import os
import pkgutil
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from idag_bench.output.console import say, show_table
from idag_bench.output.destinations import check_file, is_versioned_json
from idag_bench.output.files import write_json
from idag_bench.settings.allocator import reuse_memory
from idag_data import InputError
from idag_data.cores import usable_cores

Row = dict[str, Any]
Columns = dict[str, tuple[str, str]]
"""For each key of a row to print, its heading and its format."""

_MIN_REPEATS = 3
_NETWORK_SECONDS = 20.0  # Long enough that the first calls, where the heap grows, are a minority.


def milliseconds(call: Callable[[], Any]) -> float:
    """Returns the time that one call takes."""
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def repeated_milliseconds(
    call: Callable[[], Any], repeats: int, seconds: float = 3.0
) -> list[float]:
    """Times `call` repeatedly. It must block, and must already have run once.

    It stops early once it has three repeats and `seconds` have passed.
    """
    times: list[float] = []
    while len(times) < repeats:
        times.append(milliseconds(call))
        if len(times) >= _MIN_REPEATS and sum(times) > 1e3 * seconds:
            break
    return times


def time_network(call: Callable[[], Any], repeats: int) -> tuple[Any, float, float]:
    """Returns the first call's result, its milliseconds, and the median of the later calls."""
    start, result = time.perf_counter(), call()
    first = 1e3 * (time.perf_counter() - start)
    return result, first, statistics.median(repeated_milliseconds(call, repeats, _NETWORK_SECONDS))


def peak_megabytes(device_bytes: int | None = None) -> float | None:
    """Returns the accelerator's peak memory if given, or else this process's (Linux only)."""
    if device_bytes or not (status := Path("/proc/self/status")).exists():
        return device_bytes and device_bytes / 1e6
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _run_in_child(function: Any, *arguments: Any) -> Any:
    return (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*arguments)


def _prepare_child() -> None:
    reuse_memory()  # The peers get the same allocator settings as we do.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # A cache would hide the compile times.


def in_own_process(function: Callable[..., Any] | str, *arguments: Any) -> Any:
    """Runs a function in a fresh process, since JAX's and PyTorch's threads disturb each other.

    Give it as "module:name" if this process must not import its module.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_child) as pool:
        return pool.submit(_run_in_child, function, *arguments).result()


def has_torch() -> bool:
    """Returns whether PyTorch is installed, and tells the user if it is not."""
    if not (installed := importlib.util.find_spec("torch") is not None):
        say("PyTorch is not installed, so it is left out. Install the `peers` extra to compare.")
    return installed


def check_writable(json_path: Path | None) -> None:
    """Refuses a `--json` path that cannot or must not be written, before any time is spent."""
    if json_path:
        check_file(
            json_path, "bench", lambda path: is_versioned_json(path, "machine"), option="--json"
        )
        if not json_path.parent.is_dir():
            raise InputError(f"--json must name a file in a folder that exists, not {json_path}.")


def show_figures(rows: list[Row], columns: Columns) -> None:
    """Prints the rows as a table."""
    cells = [
        ["" if row[key] is None else format(row[key], spec) for key, (_, spec) in columns.items()]
        for row in rows
    ]
    text_columns = sum(isinstance(rows[0][key], str) for key in columns)
    show_table([heading for heading, _ in columns.values()], cells, text_columns=text_columns)


def save_figures(rows: list[Row], libraries: list[str], json_path: Path | None) -> None:
    """Writes the rows as JSON, with the machine and the libraries' versions, if there is a path."""
    if json_path:
        versions = {library: metadata.version(library) for library in libraries}
        machine = {"platform": platform.platform(), "cpus": usable_cores(), "versions": versions}
        write_json(json_path, {"format_version": 1, "machine": machine, "results": rows})


def show_and_save(
    rows: list[Row], columns: Columns, libraries: list[str], path: Path | None
) -> None:
    """Prints the rows, and saves them if there is a path."""
    show_figures(rows, columns)
    save_figures(rows, libraries, path)
