"""What every algorithm's config shares, and which of its fields become `State.hyper`."""

import dataclasses
import functools
import math
import typing
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

_kinds: Any = functools.cache(typing.get_type_hints)


def check_fields(config: Any, counts: Collection[str] = ()) -> None:
    """Refuses a negative or non-finite number, a count of 0, and a word outside its `Literal`."""
    for name, kind in _kinds(type(config)).items():
        value = getattr(config, name)
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise ValueError(f"{name} is one of {', '.join(typing.get_args(kind))}, not {value!r}.")
        if name in counts and value < 1:
            raise ValueError(f"{name} must be at least 1.")
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {value}.")


def check_shares(config: Any, *names: str, below_one: bool = False) -> None:
    for name in names:
        if getattr(config, name) > 1 or (below_one and getattr(config, name) == 1):
            raise ValueError(f"{name} must be {'below' if below_one else 'at most'} 1.")


def hyper_fields(config: Any) -> dict[str, float]:
    """Returns the fields declared `float`, which are traced. The others shape the program."""
    kinds = _kinds(type(config))
    return {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if kinds[field.name] is float
    }


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base of the algorithms' configs."""

    supervised_weight: float = 1.0
    """The weight of the task's loss on `batch["x"]`."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class ErmConfig(Config):
    """Holds the settings of `erm`. The other baselines' configs inherit them.

    Attributes:
        supervised_weight: The weight of the task's loss on `batch["x"]`.
        bottleneck: The width of iDAG's bottleneck after the backbone, so that the two can be
            compared on one network. 0 is none.

    Example:
        >>> task, config = idag_jax.Classification(2), idag_jax.ErmConfig(bottleneck=16)
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP((8,)), task=task, config=config)
        >>> algorithm.features(algorithm.init(jax.random.key(0), batch), batch["x"][:, 0]).shape
        (8, 16)
    """

    bottleneck: int = 0
