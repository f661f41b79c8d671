"""Settings as they are typed, in TOML or after `--set`, read into the types of a dataclass."""

import dataclasses
import functools
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from idag_data.errors import InputError, choose

Settings = dict[str, Any]
"""Values by dotted key, such as `model.dropout`."""


class PythonObject(str):
    """A Python object that stands where a setting expects a name. Files store only the name."""

    value: Any

    def __new__(cls, name: str, value: Any = None) -> "PythonObject":
        given = super().__new__(cls, name)
        given.value = value
        return given


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    """Turns nested tables into one with dotted keys."""
    flat: Settings = {}
    for key, value in nested.items():
        is_table = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


@functools.cache
def _hints(config: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(config)
    return {field.name: hints[field.name] for field in dataclasses.fields(config)}


def setting_types(config: Any) -> dict[str, Any]:
    """Returns the type of each of a dataclass's settings. A nested dataclass gives dotted keys."""
    kinds = _hints(config).items()
    return flatten({k: setting_types(v) if dataclasses.is_dataclass(v) else v for k, v in kinds})


_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


# Not a validation library: none reads `8,4` as a tuple, or answers a typo with the nearest choice.
def _convert(key: str, value: Any, kind: Any) -> Any:
    """Converts a value from TOML, JSON or the command line to the type that `key` has."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        unset = value is None or (arguments[0] is not str and str(value).lower() == "none")
        return None if unset else _convert(key, value, arguments[0])
    if origin is Literal:
        return choose(str(value), arguments, key)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            value = [item.strip(" '\"") for item in str(value).strip("[]()").split(",")]
        return tuple(_convert(key, item, arguments[0]) for item in value if item != "")
    if kind not in _WORDS or (kind is str and isinstance(value, str)):
        return value
    try:
        if kind is bool:
            return {"true": True, "false": False}[str(value).lower()]
        if kind is str and isinstance(value, numbers.Real | os.PathLike):
            return str(value)
        is_number = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
        if is_number and (kind is float or float(value).is_integer()):
            return kind(float(value))
    except (KeyError, ValueError):
        pass
    raise InputError(f"{key} must be {_WORDS[kind]}, not {value!r}.")


def checked(settings: Settings, kinds: Mapping[str, Any]) -> Settings:
    """Returns the settings with each key spelled as in `kinds`, and each value of its type."""
    named = {choose(key.replace("-", "_"), kinds, "key"): value for key, value in settings.items()}
    return {key: _convert(key, value, kinds[key]) for key, value in named.items()}


def read_toml(path: Path, parse: Callable[[Settings], Any]) -> Any:
    """Returns `parse` of a TOML file's tables, and names the file in any error."""
    try:
        return parse(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"In {path}: {error}") from error


def read_assignments(assignments: Sequence[str]) -> Settings:
    """Splits each KEY=VALUE. The values stay text."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        settings[key] = value[1:-1] if quoted else value
    return settings


def build_config(settings: Settings, config: Any, prefix: str = "") -> Any:
    """Builds a config dataclass. With a `prefix`, it takes the checked settings that have it."""
    settings, values = settings if prefix else checked(settings, setting_types(config)), {}
    for field in dataclasses.fields(config):
        key = prefix + field.name
        if dataclasses.is_dataclass(field.default_factory):
            values[field.name] = build_config(settings, field.default_factory, f"{key}.")
        elif key in settings:
            values[field.name] = settings[key]
    try:
        return config(**values)
    except ValueError as error:
        raise InputError(f"{prefix}{error}") from error


def settings_of(config: Any) -> Settings:
    return flatten(dataclasses.asdict(config))


def differences(saved: Settings, wanted: Settings, free: Collection[str]) -> str:
    """Describes the settings that have changed, apart from the `free` keys. It is empty if none."""
    return "; ".join(
        f"{key} was {saved.get(key)!r} and is now {wanted.get(key)!r}"
        for key in wanted | saved
        if key not in free and saved.get(key) != wanted.get(key)
    )


def class_numbers(
    assignments: Sequence[str], classes: Sequence[str], option: str
) -> dict[str, float]:
    """Reads CLASS=NUMBER entries, given one at a time or with commas between them."""
    numbers = {}
    for assignment in assignments:
        for entry in assignment.split(",") if assignment.count("=") > 1 else [assignment]:
            name, _, text = entry.rpartition("=")
            if not name or not re.fullmatch(r"\s*\d*\.?\d+(e-?\d)?\s*", text):
                raise InputError(f"{option} takes CLASS=NUMBER, not {entry!r}.")
            numbers[choose(name, classes, "class")] = float(text)
    return numbers
