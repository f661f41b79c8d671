"""From the keywords of a Python call, or the flags of a command, to settings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_origin

import pandas as pd

from idag_bench.settings.config import RunSettings, checked_early
from idag_bench.settings.optimizers import optimizer_reference
from idag_bench.settings.parsing import (
    PythonObject,
    Settings,
    flatten,
    read_assignments,
    setting_types,
)
from idag_bench.settings.plugins import name_of
from idag_data.errors import choose

_SETTING_OF = {
    "train_domain": "train_domains",
    **{key: f"model.{key}" for key in ("weights", "train_blocks", "lora_rank")},
}


def as_list(value: Any) -> list[Any]:
    """Returns one value or several as a list. A mapping becomes NAME=VALUE entries."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, values in value.items() for item in as_list(values)]
    several = isinstance(value, Iterable) and not (isinstance(value, str) or callable(value))
    return list(value) if several else [] if value is None else [value]


def references(values: Any) -> list[str]:
    """Returns names and paths as text, and wraps each Python object under a unique name."""
    names: list[str] = []
    for value in as_list(values):
        name = f"python:{name_of(value)}"
        name += f"_{len(names) + 1}" if name in names else ""
        names.append(
            os.fspath(value) if isinstance(value, str | os.PathLike) else PythonObject(name, value)
        )
    return names


def _data(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return data
    if isinstance(data, tuple):
        data = dict(zip(("x", "y", "domain"), data, strict=False))
    return PythonObject("a data frame" if isinstance(data, pd.DataFrame) else "arrays", data)


def settings_from(
    options: Settings,
    assignments: Mapping[str, Any] | Sequence[str],
    from_file: Settings,
    others: Sequence[str] = (),
) -> Settings:
    """Merges the settings: `assignments` override `options`, and those override the file's.

    `others` are further keywords of the caller, which an error message may suggest.
    """
    kinds, from_options = setting_types(RunSettings), {}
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
        from_options[key] = as_list(value) if get_origin(kinds.get(key)) is tuple else value
    is_table = isinstance(assignments, Mapping)
    assigned = flatten(assignments) if is_table else read_assignments(as_list(assignments))  # type: ignore[arg-type]
    return checked_early(from_file | from_options | assigned)
