"""`idag bench commands`: times whole commands as a user types them, with a warm cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from idag_bench.output.console import say
from idag_bench.speed.timing import check_writable, show_and_save
from idag_data import InputError

_TRAINING_ROWS, _NUMERIC_COLUMNS, _TEXT_COLUMNS, _CHUNK_ROWS = 1000, 18, 4, 10_000
_COLUMNS = {
    "command": ("command", ""),
    "seconds": ("seconds", ".2f"),
    "cpu_seconds": ("CPU seconds", ".2f"),
    "peak_mb": ("peak MB", ",.0f"),
}


def _write_table(path: Path, rows: int) -> None:
    """Writes a random CSV in chunks, since a child's peak memory starts at its parent's."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, rows - start)
        table = pd.DataFrame(rng.normal(50, 10, (size, _NUMERIC_COLUMNS)).round(2)).add_prefix("x")
        for name in [*(f"kind{index}" for index in range(_TEXT_COLUMNS)), "site"]:
            table[name] = rng.choice(["north", "east", "south", "west"], size)
        table["y"] = table.x0 - table.x1 > rng.normal(0, 10, size)
        table.to_csv(path, mode="a", header=not start, index=False)


def _run(arguments: str, folder: Path) -> tuple[float, float, float]:
    """Runs `idag` with the arguments, and returns its seconds, CPU seconds and peak megabytes."""
    environment = os.environ | {"IDAG_CACHE": str(folder / "cache")}
    command, start = [sys.executable, "-m", "idag_bench", *arguments.split()], time.perf_counter()
    with (log := folder / "log").open("w") as errors:
        child = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise InputError(f"`idag {arguments}` failed:\n{log.read_text()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def run_benchmark(count: int, repeats: int, json_path: Path | None) -> None:
    """Times each command after one untimed run. `count` is the most rows to predict."""
    check_writable(json_path)
    sizes = count // 10, count
    options = "--label y --domain site --backbone linear --algorithm erm"
    train = f"train --data {_TRAINING_ROWS}.csv {options} --out run{{repeat}}"
    commands = {"--help": "--help", f"train, {_TRAINING_ROWS:,} rows": train}
    commands |= {f"predict, {size:,} rows": f"predict run0 {size}.csv" for size in sizes}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for size in {_TRAINING_ROWS, *sizes}:
            _write_table(folder / f"{size}.csv", size)
        for name, command in commands.items():
            say(f"Timing idag {name}")
            _, *warm = (_run(command.format(repeat=i), folder) for i in range(1 + repeats))
            medians = map(statistics.median, zip(*warm, strict=True))
            rows.append(dict(zip(_COLUMNS, (name, *medians), strict=True)))
    show_and_save(rows, _COLUMNS, ["jax"], json_path)
