"""CausIRL (Chevalley, Bunne, Krause and Bauer, 2022), with the MMD as its distance."""

import dataclasses

from jaxtyping import Array, Scalar

from idag_jax.algorithms.baselines import causirl_coral
from idag_jax.algorithms.baselines._distances import squared_mmds


class CausIrlMmd(causirl_coral.CausIrl):
    def distance(self, rows: Array, halves: Array) -> Scalar:
        return squared_mmds(rows, halves)[0, 1]


SPEC = dataclasses.replace(
    causirl_coral.SPEC, name="causirl-mmd", section="", factory=CausIrlMmd.build
)
