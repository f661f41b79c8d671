"""Spectral decoupling (Pezeshki and others, 2021)."""

from dataclasses import dataclass

import jax.numpy as jnp

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class SdConfig(ErmConfig):
    penalty_weight: float = 0.1
    """λ, the weight of the outputs' mean square."""


class Sd(Method):
    """Penalises the outputs' mean square, so that no one feature starves the others of gradient."""

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head = self.head(state)
        size = masked_mean(jnp.square(head(features)).mean(-1), batch["mask"])
        return Outcome(head, state.hyper["penalty_weight"] * size, state.extra, {"size": size})


SPEC = Sd.spec("sd", SdConfig, search={"penalty_weight": "log10(-5, -1)"})
