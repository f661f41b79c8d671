"""Detects that a plug-in's predictions have changed, where no file's digest can show it.

That is so for an object from a notebook, and for a file that imports its network from another.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.settings.components import RunConfig
from idag_bench.settings.plugins import ChangedPluginError
from idag_jax.core.contract import Predictor, State

_ROWS = 4
_MOST_OUTPUTS = 8
_TOLERANCE = 0.05  # Of the largest output. Another device may round as half precision does.


def names_of(config: RunConfig) -> list[str]:
    """Names the plug-ins that take part in predicting."""
    plugins = config.components.plugins
    return [plugins[role].name for role in ("algorithm", "backbone") if role in plugins]


def fixed_inputs(shape: Sequence[int]) -> NDArray[np.float32]:
    """Returns a few fixed inputs of this shape, from 0 to 1."""
    x = np.sin(np.arange(_ROWS * np.prod(shape)) ** 2.0).reshape(_ROWS, *shape) / 2 + 0.5
    return x.astype(np.float32)


def have_changed(before: Any, now: Any) -> bool:
    """Tests whether outputs differ by more than another device's rounding."""
    before, now = np.array(before, float), np.array(now, float)
    limit = _TOLERANCE * np.abs(before).max() + 1e-4
    return before.shape != now.shape or bool(np.abs(now - before).max() > limit)


def probe(algorithm: Predictor, state: State, shape: Sequence[int]) -> list[list[float]]:
    """Returns the model's first outputs on `fixed_inputs`."""
    state = jax.device_get(state.replace(opt_state=None, hyper={}))
    outputs = jax.jit(algorithm.predict)(state, fixed_inputs(shape))
    return np.asarray(outputs, float)[:, :_MOST_OUTPUTS].tolist()


def check_unchanged(
    config: RunConfig, algorithm: Predictor, state: State, stored: dict[str, Any] | None
) -> None:
    """Compares the model with the `plugin_check` of its result, if that is of this checkpoint."""
    if not stored or stored["step"] != int(state.step):
        return
    if have_changed(stored["outputs"], probe(algorithm, state, stored["shape"])):
        raise ChangedPluginError(
            f"The code of {' or '.join(names_of(config))} has changed since training: the same "
            "weights now give other outputs. Give the code as it was, or train again."
        )
