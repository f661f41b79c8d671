"""The spaces that a sweep searches, and seeded draws from them."""

import re
import zlib
from typing import Any

import numpy as np

from idag_bench.settings.model import sections
from idag_bench.settings.parsing import RunConfig, Settings, checked
from idag_data import InputError
from idag_jax.backbones.pretrained import PUBLISHED

Space = dict[str, Any]
"""By key: a list to choose from, "uniform(LOW, HIGH)", or "log10(LOW, HIGH)" for 10 to that."""

_RANGE = re.compile(r"\s*(uniform|log10)\s*\(([^,]+),([^,]+)\)\s*", re.IGNORECASE)

# Table E.2 of iDAG's appendix, and for the baselines DomainBed's spaces.
_ALWAYS: Space = {
    "learning_rate": "log10(-4, -2)",
    "weight_decay": "log10(-6, -2)",
    "model.dropout": [0.0, 0.1, 0.5],
    "idag.max_penalty": "log10(5, 9)",
    "rice.consistency_weight": "log10(-1, 0)",
    "irm.penalty_weight": "log10(-1, 5)",
    "irm.anneal_steps": "log10(0, 4)",
    "vrex.penalty_weight": "log10(-1, 5)",
    "vrex.anneal_steps": "log10(0, 4)",
    "groupdro.step_size": "log10(-3, -1)",
    "coral.penalty_weight": "log10(-1, 1)",
    "dann.penalty_weight": "log10(-2, 2)",
    "dann.gradient_penalty": "log10(-2, 1)",
    "mtl.embedding_rate": [0.5, 0.9, 0.99, 1.0],
}
_PRETRAINED: Space = {
    "idag.max_penalty": "log10(5, 8)",
    "idag.sparsity_weight": "uniform(0, 0.1)",
    "idag.reconstruction_weight": "uniform(0.01, 2)",
    "idag.prototype_momentum": "uniform(0.99, 0.999)",
    "idag.in_domain_weight": "uniform(0.1, 2)",
    "idag.cross_domain_weight": "uniform(0.1, 2)",
}


def usual_space(config: RunConfig) -> Space:
    space = _ALWAYS | (_PRETRAINED if config.backbone in PUBLISHED else {})
    if config.backbone in PUBLISHED and not config.frozen:
        space["learning_rate"] = "log10(-5, -3.5)"
    if config.backbone == "linear" or (config.frozen and not config.model.widths):
        del space["model.dropout"]  # There is no hidden layer for it to act on.
    return space


def _bounds(key: str, text: Any) -> tuple[bool, float, float]:
    try:
        kind, low, high = _RANGE.fullmatch(text).groups()  # type: ignore[union-attr]
        if -300 < float(low) <= float(high) < (300 if kind.lower() == "log10" else np.inf):
            return kind.lower() == "log10", float(low), float(high)
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(
        f'To search {key}, give a list, "uniform(LOW, HIGH)" or "log10(LOW, HIGH)", not {text!r}.'
    )


def _value(key: str, options: Any, seed: int, number: int) -> Any:
    name = zlib.crc32(key.encode())
    if isinstance(options, list) and options:
        # Every option comes once in each round, so the groups that share a program are even.
        round_, place = divmod(number - 1, len(options))
        return options[np.random.default_rng([name, seed, round_]).permutation(len(options))[place]]
    logarithmic, low, high = _bounds(key, options)
    value = np.random.default_rng([name, seed, number]).uniform(low, high)
    return float(f"{10**value if logarithmic else value:.4g}")


def draw(space: Space, algorithm: str, seed: int, number: int) -> Settings:
    """Draw 0 is the defaults. Each key has its own stream, so all methods try the same rates."""
    drawn = checked({key: _value(key, space[key], seed, max(number, 1)) for key in space})
    read = ("", "model", "valley", *sections(algorithm))
    return {key: v for key, v in drawn.items() if number and key.rpartition(".")[0] in read}
