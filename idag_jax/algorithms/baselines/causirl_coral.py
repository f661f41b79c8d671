"""CausIRL (Chevalley, Bunne, Krause and Bauer, 2022), with CORAL's distance."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Scalar

from idag_jax.algorithms.baselines import coral
from idag_jax.algorithms.baselines.coral import moment_mismatch
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.step import Features, Outcome


class CausIrl(Method):
    """Splits each domain's batch at a random row, and aligns the two mixtures of domains."""

    def halves(self, state: State, mask: Array) -> Bool[Array, "rows 2"]:
        cuts = jax.random.randint(self.step_key(state), mask.shape[1:], 0, mask.sum(0))
        first = jnp.cumsum(mask, 0) <= cuts
        return jnp.stack([mask & first, mask & ~first], -1).reshape(-1, 2)

    def distance(self, rows: Array, halves: Array) -> Scalar:
        return moment_mismatch(jnp.stack([rows, rows], 1), halves)

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        halves = self.halves(state, batch["mask"])
        distance = self.distance(jax.lax.collapse(features, 0, 2), halves)
        mismatch = jnp.where(halves.sum(0).min() > 1, distance, 0)
        penalty = state.hyper["penalty_weight"] * mismatch
        return Outcome(self.head(state), penalty, state.extra, {"mismatch": mismatch})


SPEC = dataclasses.replace(coral.SPEC, name="causirl-coral", section="", factory=CausIrl.build)
