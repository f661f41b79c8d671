"""Lets the command that made a stored run resume it, though readers and defaults have changed."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.settings.parsing import Settings, flatten
from idag_bench.settings.resolve import read_data
from idag_data import Dataset, InputError
from idag_data.options import EDITION, EarlierOptions, Options
from idag_data.sources.checks import fingerprint
from idag_data.versioned import read_versioned

FORMAT_VERSION = 4
"""The run folder's."""


def read_description(path: Path) -> dict[str, Any]:
    """Reads a `config.json`, and spells out what an earlier version left unsaid."""
    described = read_versioned(path, FORMAT_VERSION, "config", "a run")
    described.setdefault("first_version", described["format_version"])
    if described["format_version"] < 4 and "idag" in described["config"]:
        described["config"]["idag"]["orient"] = False
    return described


def _description(out: Path, method: str = "*") -> dict[str, Any]:
    """`out` may be a run, a sweep or nothing yet."""
    path = next(out.glob(f"runs/{method}/*/*-draw-0/config.json"), out / "config.json")
    return read_description(path) if path.is_file() else {}


def stored_settings(out: Path, method: str = "*") -> Settings:
    """Gives the settings of a run that began under an earlier release's defaults."""
    described = _description(out, method)
    is_earlier = described.get("first_version", FORMAT_VERSION) < FORMAT_VERSION
    return flatten(described["config"]) if is_earlier else {}


def _readings(options: Options, stored: dict[str, Any]) -> Iterator[Options]:
    """Yields the ways in which a stored run may have read its data, the likeliest first.

    A run that joined the sweep of an earlier release read the data as that sweep did.
    """
    columns = tuple(c["name"] for c in stored["encoding"]["columns"] if c["kind"] == "category")
    first = min(max(stored["first_version"], 2), EDITION)
    for edition in dict.fromkeys((first, 3, 2) if columns else (first, 3)):
        way = options
        if edition < EDITION:
            way = EarlierOptions(**vars(options), earlier_edition=edition)
        yield way
        if columns:  # Dates, among others, were once categories.
            yield dataclasses.replace(way, categorical=columns)


def read_as_stored(out: Path, data: str, options: Options) -> Dataset:
    """Reads the data by the rules that the run in `out` began with, if it is that run's data."""
    say("Reading the data")
    read = functools.cache(functools.partial(read_data, data))
    for way in _readings(options, stored) if (stored := _description(out)) else ():
        with contextlib.suppress(InputError):
            if fingerprint(read(way)) == stored["data_fingerprint"]:
                return read(way)
    return read(options)
