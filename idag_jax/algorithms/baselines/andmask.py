"""The AND-mask (Parascandolo and others, 2021)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from idag_jax.algorithms.baselines._distances import variance
from idag_jax.core.config import ErmConfig, check_shares
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, pooled
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean


@dataclass(frozen=True, kw_only=True)
class AndMaskConfig(ErmConfig):
    threshold: float = 1.0
    """τ, the agreement needed: the absolute mean of the signs of the domains' gradients."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "threshold")


class AndMask(Method):
    """Zeroes the gradient where the domains disagree on its sign, and rescales what is left."""

    def kept(self, state: State, agreement: Array, spread: Array) -> Array:
        return (agreement >= state.hyper["threshold"] - 1e-6).astype(agreement.dtype)

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        def masked(by_domain: Array) -> Array:
            present = jnp.expand_dims(batch["mask"].any(0), range(1, by_domain.ndim))
            agreement = jnp.abs(masked_mean(jnp.sign(by_domain), present, axis=0))
            kept = self.kept(state, agreement, variance(by_domain, present, axis=0))
            return kept * pooled(by_domain, batch) / (kept.mean() + 1e-10)

        gradients, report = descent.by_domain(state, batch)
        return descent.apply(state, batch, jax.tree.map(masked, gradients), report), report.metrics


SPEC = AndMask.spec("andmask", AndMaskConfig, search={"threshold": "uniform(0.5, 1)"})
