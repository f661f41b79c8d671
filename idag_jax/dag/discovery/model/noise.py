"""How much better than a Gaussian a free density fits some residuals.

Without this credit, skewed or heavy-tailed noise favours the wrong direction of an edge, in which
the regression is curved and the residuals are nearer to normal.
"""

import numpy as np

from idag_jax.dag.discovery.model.problem import Floats

_STEP, _REACH = 0.05, 160  # The grid, on the scale of arcsinh, and its steps to either side.
_KERNEL = np.exp(-0.5 * (np.arange(-10, 11) / 2.5) ** 2)
_KERNEL /= _KERNEL.sum()
_LOG_SLOPES = np.log(np.cosh(_STEP * np.arange(-_REACH, _REACH + 1)))

CHARGE = 12.0
"""For the free density. Gaussian residuals all but never gain as much."""


def gains(errors: Floats) -> Floats:
    """Returns each row's log-likelihood under a kernel density, less that under N(0, 1)."""
    unit = np.abs(errors).mean() + 1e-12
    places = np.clip(np.arcsinh(errors / unit) / _STEP + _REACH, 0, 2 * _REACH - 1)
    below = places.astype(int)
    above, size = places - below, len(_LOG_SLOPES)
    counts = np.bincount(below, 1 - above, size) + np.bincount(below + 1, above, size)
    density = np.convolve(counts, _KERNEL, "same") / (len(errors) * _STEP * unit)
    logs = np.log(density + 1e-300) - _LOG_SLOPES + np.log(2 * np.pi) / 2
    return logs[below] * (1 - above) + logs[below + 1] * above + errors * errors / 2
