"""From the keywords of a Python call, or the flags of a command, to settings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_origin

import pandas as pd

from idag_bench.settings.config import RunSettings, checked_early
from idag_bench.settings.optimizers import optimizer_reference
from idag_bench.settings.parsing import Given, Settings, flatten, kinds_of, read_assignments
from idag_bench.settings.plugins import name_of
from idag_data.errors import choose

_SETTING_OF = {"train_domain": "train_domains", "weights": "model.weights"}


def as_list(value: Any) -> list[Any]:
    """One value or several. A mapping becomes NAME=VALUE entries."""
    if isinstance(value, Mapping):
        return [f"{key}={each}" for key, own in value.items() for each in as_list(own)]
    several = isinstance(value, Iterable) and not (isinstance(value, str) or callable(value))
    return list(value) if several else [] if value is None else [value]


def references(values: Any) -> list[str]:
    """Names and paths as text, and each object under a name of its own."""
    found: list[str] = []
    for each in as_list(values):
        name = f"python:{name_of(each)}"
        name += f"_{len(found) + 1}" if name in found else ""
        found.append(os.fspath(each) if isinstance(each, str | os.PathLike) else Given(name, each))
    return found


def _data(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return data
    if isinstance(data, tuple):
        data = dict(zip(("x", "y", "domain"), data, strict=False))
    return Given("a data frame" if isinstance(data, pd.DataFrame) else "arrays", data)


def settings_from(
    options: Settings,
    assignments: Mapping[str, Any] | Sequence[str],
    from_file: Settings,
    others: Sequence[str] = (),
) -> Settings:
    """`assignments` override the options, and those the file. `others` are only suggested."""
    kinds, given = kinds_of(RunSettings), {}
    for key, value in options.items():
        if "." not in key:
            key = choose(key, [*kinds, *_SETTING_OF, "out", "config", "set", *others], "keyword")
        key = _SETTING_OF.get(key, key)
        if value is None:
            continue
        if key in ("algorithm", "backbone", "views"):
            value = references(value) if key == "views" else references([value])[0]
        elif key == "optimizer":
            value = optimizer_reference(value)
        elif key == "data":
            value = _data(value)
        given[key] = as_list(value) if get_origin(kinds.get(key)) is tuple else value
    is_table = isinstance(assignments, Mapping)
    last = flatten(assignments) if is_table else read_assignments(as_list(assignments))  # type: ignore[arg-type]
    return checked_early(from_file | given | last)
