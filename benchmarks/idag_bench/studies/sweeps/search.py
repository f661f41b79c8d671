"""The spaces that a sweep searches, and seeded draws from them."""

import re
import zlib
from typing import Any

import numpy as np

from idag_bench.settings.components import RunConfig
from idag_bench.settings.parsing import Settings
from idag_bench.settings.registry import BACKBONES
from idag_data import InputError
from idag_jax.training.sharding import usable_devices

Space = dict[str, Any]
"""By key: a list to choose from, "uniform(LOW, HIGH)", or "log10(…)" or "log2(…)" for a power."""

_RANGE = re.compile(r"\s*(uniform|log10|log2)\s*\(([^,]+),([^,]+)\)\s*", re.IGNORECASE)


def default_space(config: RunConfig, kind_of_data: str) -> Space:
    """Returns DomainBed's space for the optimiser and the backbone, with each component's own."""
    rate = "log10(-5, -3.5)" if kind_of_data == "fine-tuned" else "log10(-4, -2)"
    space: Space = {"learning_rate": rate, "weight_decay": "log10(-6, -2)"}
    has_layers = config.backbone in BACKBONES and config.backbone != "linear"
    if has_layers and (config.model.widths or not config.frozen):
        space["model.dropout"] = [0.0, 0.1, 0.5]
    for component in config.components.all:
        space |= component.keyed(component.search, kind_of_data)
    return {key: options for key, options in space.items() if key in config.components.kinds}


def _parse_range(key: str, text: Any) -> tuple[int, float, float]:
    """Returns a range's base, which is 0 unless it is logarithmic, and its two ends."""
    try:
        kind, low, high = _RANGE.fullmatch(text).groups()  # type: ignore[union-attr]
        base = {"uniform": 0, "log10": 10, "log2": 2}[kind.lower()]
        if -300 < float(low) <= float(high) < (300 if base else np.inf):
            return base, float(low), float(high)
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(
        f'To search {key}, give a list, "uniform(LOW, HIGH)" or "log10(LOW, HIGH)", not {text!r}.'
    )


def _draw_value(key: str, options: Any, seed: int, number: int) -> Any:
    stream = zlib.crc32(key.encode())
    if isinstance(options, list | tuple) and options:
        # Options are drawn without replacement, so each gets an equal share of the trials.
        turn, place = divmod(number - 1, len(options))
        return options[np.random.default_rng([stream, seed, turn]).permutation(len(options))[place]]
    base, low, high = _parse_range(key, options)
    value = np.random.default_rng([stream, seed, number]).uniform(low, high)
    return float(f"{base**value if base else value:.4g}")


def whole_where_needed(drawn: Settings, space: Space, config: RunConfig) -> Settings:
    """Rounds down what a range gave for a whole number, and a batch up to fit the devices."""
    kinds, devices = config.components.kinds, len(usable_devices())
    whole = {k: int(v) for k, v in drawn.items() if kinds[k] is int and isinstance(space[k], str)}
    if "batch_size" in whole:
        whole["batch_size"] += -whole["batch_size"] % devices
    return drawn | whole


def draw(space: Space, seed: int, number: int) -> Settings:
    """Returns the settings of draw `number`. Draw 0 checks the space and keeps the defaults.

    Each key has its own random stream, so that all methods try the same learning rates.
    """
    drawn = {key: _draw_value(key, space[key], seed, max(number, 1)) for key in space}
    return drawn if number else {}
