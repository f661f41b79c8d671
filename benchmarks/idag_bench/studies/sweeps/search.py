"""The spaces that a sweep searches, and seeded draws from them."""

import re
import zlib
from typing import Any

import numpy as np

from idag_bench.settings.components import RunConfig
from idag_bench.settings.parsing import Settings
from idag_bench.settings.registry import BACKBONES
from idag_data import InputError

Space = dict[str, Any]
"""By key: a list to choose from, "uniform(LOW, HIGH)", or "log10(LOW, HIGH)" for 10 to that."""

_RANGE = re.compile(r"\s*(uniform|log10)\s*\(([^,]+),([^,]+)\)\s*", re.IGNORECASE)


def default_space(config: RunConfig, kind_of_data: str) -> Space:
    """Returns DomainBed's space for the optimiser and the backbone, with each component's own."""
    rate = "log10(-5, -3.5)" if kind_of_data == "fine-tuned" else "log10(-4, -2)"
    space: Space = {"learning_rate": rate, "weight_decay": "log10(-6, -2)"}
    is_linear = config.backbone == "linear" or (config.frozen and not config.model.widths)
    if config.backbone in BACKBONES and not is_linear:
        space["model.dropout"] = [0.0, 0.1, 0.5]
    for component in config.components.all:
        space |= component.keyed(component.search, kind_of_data)
    return {key: options for key, options in space.items() if key in config.components.kinds}


def _parse_range(key: str, text: Any) -> tuple[bool, float, float]:
    """Returns whether a range is logarithmic, and its two ends."""
    try:
        kind, low, high = _RANGE.fullmatch(text).groups()  # type: ignore[union-attr]
        if -300 < float(low) <= float(high) < (300 if kind.lower() == "log10" else np.inf):
            return kind.lower() == "log10", float(low), float(high)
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
    logarithmic, low, high = _parse_range(key, options)
    value = np.random.default_rng([stream, seed, number]).uniform(low, high)
    return float(f"{10**value if logarithmic else value:.4g}")


def draw(space: Space, seed: int, number: int) -> Settings:
    """Returns the settings of draw `number`. Draw 0 checks the space and keeps the defaults.

    Each key has its own random stream, so that all methods try the same learning rates.
    """
    drawn = {key: _draw_value(key, space[key], seed, max(number, 1)) for key in space}
    return drawn if number else {}
