"""Resumes a run of an earlier release with the defaults and reading rules that it began with."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.settings.early import read_data
from idag_bench.settings.parsing import Settings, flatten
from idag_data import Dataset, InputError
from idag_data.options import EDITION, EarlierOptions, Options
from idag_data.sources.checks import fingerprint
from idag_data.versioned import read_versioned

FORMAT_VERSION = 4
"""The version of the run folder's format."""

_BEFORE_VERSION_4: dict[str, Settings] = {
    "idag": {"orient": False},
    "dann": {"discriminator_steps": 0},
    "cdann": {"discriminator_steps": 0},
    "mldg": {"second_order": True},
    "sagnet": {"in_turn": False},
    "rice": {"compare": "logits"},
    "valley": {"look_back": 0},
}
"""The values that earlier runs trained with, of settings that they did not store."""


def read_description(path: Path) -> dict[str, Any]:
    """Reads a `config.json` of any version, and fills in what earlier versions did not store."""
    described = read_versioned(path, FORMAT_VERSION, "config", "a run")
    described.setdefault("first_version", described["format_version"])
    if described["format_version"] < 4:
        for section in _BEFORE_VERSION_4.keys() & described["config"].keys():
            described["config"][section] |= _BEFORE_VERSION_4[section]
    return described


def _description(out: Path, method: str = "*") -> dict[str, Any]:
    """Returns the description of the run in `out`, or of the sweep's oldest there, or `{}`."""
    paths = [*out.glob(f"runs/{method}/*/*-draw-0/config.json"), out / "config.json"]
    described = (read_description(path) for path in paths if path.is_file())
    return min(described, key=lambda description: description["first_version"], default={})


def stored_settings(out: Path, method: str = "*") -> Settings:
    """Returns the settings of a run that began under an earlier release, or else `{}`."""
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
        reading = options
        if edition < EDITION:
            reading = EarlierOptions(**vars(options), earlier_edition=edition)
        yield reading
        if columns:  # Dates, among others, were once categories.
            yield dataclasses.replace(reading, categorical=columns)


def read_as_stored(out: Path, data: str, options: Options) -> Dataset:
    """Reads the data by the rules that the run in `out` began with, if it is that run's data."""
    say("Reading the data")
    read = functools.cache(functools.partial(read_data, data))
    for reading in _readings(options, stored) if (stored := _description(out)) else ():
        with contextlib.suppress(InputError):
            if fingerprint(read(reading)) == stored["data_fingerprint"]:
                return read(reading)
    return read(options)
