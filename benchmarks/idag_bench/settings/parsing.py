"""A run's settings, and how they are read from TOML and from `--set`."""

import dataclasses
import functools
import re
import tomllib
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from idag_data.errors import InputError, choose
from idag_data.options import Options
from idag_jax import (
    CoralConfig,
    DannConfig,
    DriftConfig,
    ErmConfig,
    GroupDroConfig,
    IdagConfig,
    IrmConfig,
    MtlConfig,
    SwadConfig,
    VrexConfig,
)
from idag_jax.core.config import check_fields
from rice_jax import RiceConfig

Settings = dict[str, Any]
"""Values by dotted key, such as `idag.temperature`."""

MOST_IN_A_BATCH = 500_000


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The backbone's options."""

    weights: str = "default"
    widths: tuple[int, ...] | None = None
    dropout: float = 0.0
    instance_norm: bool = True
    freeze_statistics: bool = True
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dropout >= 1:
            raise ValueError("dropout must be below 1.")
        if min(self.widths or [1]) < 1:
            raise ValueError("widths must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    """Everything that decides a run. docs/training.md describes each key."""

    data: str
    algorithm: str
    backbone: str
    frozen: bool = False
    augment: bool = True
    views: tuple[str, ...] = ()
    view_share: float = 1.0
    class_weights: tuple[str, ...] = ()
    test_domain: str | None = None
    train_domains: tuple[str, ...] = ()
    validation_share: float = 0.2

    steps: int = 5001
    batch_size: int = 64
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    decay_steps: int = 0
    drop_steps: tuple[int, ...] = ()

    selection: Literal["validation", "last"] = "validation"
    select_by: Literal[
        "accuracy", "balanced_accuracy", "auc", "calibration_error", "loss", "rmse", "mae", "r2"
    ] = "accuracy"
    validate_every: int = 250
    checkpoint_every: int = 500
    log_every: int = 10
    swad: bool = False
    track_test: bool = False
    tensorboard: bool = False

    model: ModelConfig = field(default_factory=ModelConfig)
    idag: IdagConfig = field(default_factory=IdagConfig)
    drift: DriftConfig = field(default_factory=DriftConfig)
    rice: RiceConfig = field(default_factory=RiceConfig)
    erm: ErmConfig = field(default_factory=ErmConfig)
    irm: IrmConfig = field(default_factory=IrmConfig)
    groupdro: GroupDroConfig = field(default_factory=GroupDroConfig)
    dann: DannConfig = field(default_factory=DannConfig)
    mtl: MtlConfig = field(default_factory=MtlConfig)
    coral: CoralConfig = field(default_factory=CoralConfig)
    vrex: VrexConfig = field(default_factory=VrexConfig)
    valley: SwadConfig = field(default_factory=SwadConfig)

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("steps", "batch_size", "validate_every", "checkpoint_every", "log_every"):
            if not 1 <= getattr(self, name) < 2**31:
                raise ValueError(f"{name} must be at least 1, and below 2³¹.")
        if self.batch_size > MOST_IN_A_BATCH:
            raise ValueError(f"batch_size is at most {MOST_IN_A_BATCH:,} examples from a domain.")
        if self.seed >= 2**31:
            raise ValueError("seed must be below 2³¹.")
        if not 8 <= self.image_size <= 1024:
            raise ValueError("image_size must be from 8 to 1,024.")
        if not 0 < self.view_share <= 1:
            raise ValueError("view_share must be above 0 and at most 1.")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in nested.items():
        is_table = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def _nested_kinds(config: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(config)
    return {
        k: _nested_kinds(kind) if dataclasses.is_dataclass(kind) else kind
        for k, kind in hints.items()
    }


@functools.cache
def _kinds(config: Any) -> dict[str, Any]:
    return flatten(_nested_kinds(config))


_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _convert(key: str, value: Any, kind: Any) -> Any:
    """`value`, as TOML or JSON gave it or as it was typed, in the type that `key` has."""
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
    try:
        if kind is bool:
            return {"true": True, "false": False}[str(value).lower()]
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            if kind is not int:
                return kind(value)
            if float(value).is_integer():
                return int(float(value))
    except (KeyError, ValueError):
        pass
    raise InputError(f"{key} must be {_WORDS[kind]}, not {value!r}.")


def checked(settings: Settings, config: Any = RunConfig) -> Settings:
    """The same settings with every key one of `config`'s and every value of its key's type."""
    kinds = _kinds(config)
    named = {choose(key.replace("-", "_"), kinds, "key"): value for key, value in settings.items()}
    return {key: _convert(key, value, kinds[key]) for key, value in named.items()}


def read_toml(path: Path, parse: Callable[[Settings], Any] | None = None) -> Any:
    """A run's settings, or what `parse` makes of the file's tables."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return parse(tables) if parse else checked(flatten(tables))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"In {path}: {error}") from error


def read_assignments(assignments: Sequence[str], config: Any = RunConfig) -> Settings:
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        settings[key] = value[1:-1] if quoted else value
    return checked(settings, config)


def _build(config: Any, settings: Settings, prefix: str) -> Any:
    values = {}
    for each in dataclasses.fields(config):
        if dataclasses.is_dataclass(each.default_factory):
            values[each.name] = _build(each.default_factory, settings, f"{prefix}{each.name}.")
        elif prefix + each.name in settings:
            values[each.name] = settings[prefix + each.name]
    try:
        return config(**values)
    except ValueError as error:
        raise InputError(f"{prefix}{error}") from error


def build_config(settings: Settings, config: Any = RunConfig) -> Any:
    return _build(config, checked(settings, config), "")


def settings_of(config: Any) -> Settings:
    return flatten(dataclasses.asdict(config))


def differences(saved: Settings, wanted: Settings, free: Collection[str]) -> str:
    """What has changed, apart from the `free` keys, in words; or nothing."""
    return "; ".join(
        f"{key} was {saved.get(key)!r} and is now {wanted.get(key)!r}"
        for key in wanted | saved
        if key not in free and saved.get(key) != wanted.get(key)
    )


def data_options(settings: Settings) -> Options:
    return _build(Options, settings, "")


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
