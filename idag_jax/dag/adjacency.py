"""The graph's parameters: ``A = A⁺ − A⁻`` with both parts non-negative (iDAG Eq. 74)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Scalar

from idag_jax.dag.expm import Matrix


class Adjacency(NamedTuple):
    """The two parts, in which the ℓ1 norm is linear and an edge can rest at exactly zero."""

    positive: Matrix
    negative: Matrix

    @property
    def matrix(self) -> Matrix:
        return self.positive - self.negative

    @property
    def l1_norm(self) -> Scalar:
        return jnp.sum(self.positive + self.negative)


def init_adjacency(num_features: int, dtype: DTypeLike = jnp.float32) -> Adjacency:
    """Every feature is a parent of the label, the last node, and there is no other edge.

    The empty graph would be a dead start: there the mask and its gradient are both zero.
    """
    shape = (num_features + 1, num_features + 1)
    return Adjacency(jnp.zeros(shape, dtype).at[-1, :-1].set(1), jnp.zeros(shape, dtype))


def project(adjacency: Adjacency) -> Adjacency:
    """Clamps both parts at zero and removes self-loops, as after every optimiser step (E.5)."""
    diagonal = jnp.eye(len(adjacency.positive), dtype=bool)
    return Adjacency(*(jnp.where(diagonal, 0, jnp.maximum(part, 0)) for part in adjacency))
