"""Mixup between domains (Zhang and others, 2018; Yan and others, 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from idag_jax.algorithms.baselines._pairing import partners
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, Inputs, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class MixupConfig(ErmConfig):
    alpha: float = 0.2
    """α. The mixing weight is drawn from Beta(α, α). At 0 nothing is mixed."""


class Mixup(Method):
    """Trains on ``λx + (1 − λ)x′``, with the loss ``λ·loss(y) + (1 − λ)·loss(y′)``."""

    def blend(self, state: State, mask: Array) -> tuple[tuple[Array, ...], Array]:
        """Returns each row's partner, which is in the next domain of a random cycle, and its λ."""
        pairing, sharing = jax.random.split(self.step_key(state))
        rows, domains = mask.shape
        if domains == 1:
            other = partners(pairing, mask)
        else:
            other = jnp.arange(rows)[:, None], partners(pairing, mask.any(0)[None])[1]
        alpha = state.hyper["alpha"]
        share = jax.random.beta(sharing, alpha, alpha, (domains,), alpha.dtype)
        return other, jnp.where(mask[other] & (alpha > 0), share, 1)

    def network_inputs(self, state: State, batch: Batch) -> Inputs:
        other, share = self.blend(state, batch["mask"])

        def mixed(x: Array) -> Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                raise ValueError(f"mixup blends its inputs, so they must be floats, not {x.dtype}.")
            weight = jnp.expand_dims(share, range(2, x.ndim))
            return weight * x + (1 - weight) * x[other]

        return jax.tree.map(mixed, batch["x"])

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, (other, share) = self.head(state), self.blend(state, batch["mask"])
        on_label, on_partner = (
            self.task.loss(head(features), y) for y in (batch["y"], batch["y"][other])
        )
        mixed = masked_mean(share * on_label + (1 - share) * on_partner, batch["mask"])
        return Outcome(head, 0.0, state.extra, {}, supervised=mixed)


SPEC = Mixup.spec("mixup", MixupConfig, search={"alpha": "log10(-1, 1)"})
