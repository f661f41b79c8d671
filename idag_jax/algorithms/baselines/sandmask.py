"""The smoothed AND-mask (Shahtalebi and others, 2021)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from idag_jax.algorithms.baselines import andmask
from idag_jax.core.contract import State


@dataclass(frozen=True, kw_only=True)
class SandMaskConfig(andmask.AndMaskConfig):
    threshold: float = 0.5
    sharpness: float = 10.0
    """k, how fast the mask rises from 0 to 1 above the threshold."""


class SandMask(andmask.AndMask):
    """Its mask is ``max(0, tanh(k·(agreement − τ) / σ²))``, with σ² the domains' variance."""

    def kept(self, state: State, agreement: Array, spread: Array) -> Array:
        excess = jnp.maximum(agreement - state.hyper["threshold"], 0)
        return jnp.tanh(state.hyper["sharpness"] * excess / (spread + 1e-20))


SPEC = SandMask.spec(
    "sandmask", SandMaskConfig, search={"threshold": "uniform(0, 1)", "sharpness": "log10(-3, 5)"}
)
