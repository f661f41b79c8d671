"""Lets the command that made a stored run resume it, though readers and defaults have changed."""

import dataclasses
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.settings.parsing import Settings, flatten
from idag_bench.settings.resolve import read_data
from idag_data import Dataset
from idag_data.checks import fingerprint
from idag_data.options import Options
from idag_data.versioned import read_versioned

FORMAT_VERSION = 3
"""The run folder's."""


def _description(out: Path, method: str = "*") -> dict[str, Any]:
    """`out` may be a run, a sweep or nothing yet."""
    path = next(out.glob(f"runs/{method}/*/*-draw-0/config.json"), out / "config.json")
    return read_versioned(path, FORMAT_VERSION, "config", "a run") if path.is_file() else {}


def stored_settings(out: Path, method: str = "*") -> Settings:
    return flatten(_description(out, method).get("config", {}))


def read_as_stored(out: Path, data: str, options: Options) -> Dataset:
    """Reads as categories the columns of dates that the stored run took for categories."""
    say("Reading the data")
    dataset = read_data(data, options)
    if not (stored := _description(out)):
        return dataset
    columns = [c["name"] for c in stored["encoding"]["columns"] if c["kind"] == "category"]
    if not columns or fingerprint(dataset) == stored["data_fingerprint"]:
        return dataset
    again = read_data(data, dataclasses.replace(options, categorical=tuple(columns)))
    return again if fingerprint(again) == stored["data_fingerprint"] else dataset
