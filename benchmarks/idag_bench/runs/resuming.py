"""Reads a table as the stored run did, where today's reader would find dates in its categories."""

import dataclasses
from pathlib import Path

from idag_bench.settings.resolve import read_data
from idag_data import Dataset
from idag_data.checks import fingerprint
from idag_data.options import Options
from idag_data.versioned import read_versioned

FORMAT_VERSION = 3
"""The run folder's."""


def read_as_stored(out: Path, data: str, options: Options) -> Dataset:
    """`out` may be a run, a sweep or nothing yet."""
    dataset = read_data(data, options)
    if not (path := next(out.glob("runs/*/*/*/config.json"), out / "config.json")).is_file():
        return dataset
    stored = read_versioned(path, FORMAT_VERSION, "config", "a run")
    columns = [c["name"] for c in stored["encoding"]["columns"] if c["kind"] == "category"]
    if not columns or fingerprint(dataset) == stored["data_fingerprint"]:
        return dataset
    again = read_data(data, dataclasses.replace(options, categorical=tuple(columns)))
    return again if fingerprint(again) == stored["data_fingerprint"] else dataset
