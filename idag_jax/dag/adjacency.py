"""The graph's parameters: ``A = A⁺ − A⁻`` with both parts non-negative (iDAG Eq. 74)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Scalar

from idag_jax.dag.matrices import Matrix


class Adjacency(NamedTuple):
    """Holds a trainable graph as two non-negative matrices, `A = A⁺ − A⁻`.

    In this form the ℓ1 norm is linear, and an edge can rest at exactly zero. The property `matrix`
    gives A, and `l1_norm` gives `sum(A⁺ + A⁻)`.

    Attributes:
        positive: A⁺, [n, n].
        negative: A⁻, [n, n].

    Example:
        >>> graph = idag_jax.dag.Adjacency(jnp.zeros((2, 2)), jnp.array([[0.0, 0.0], [2.0, 0.0]]))
        >>> graph.matrix.tolist(), float(graph.l1_norm)
        ([[0.0, 0.0], [-2.0, 0.0]], 2.0)
    """

    positive: Matrix
    negative: Matrix

    @property
    def matrix(self) -> Matrix:
        return self.positive - self.negative

    @property
    def l1_norm(self) -> Scalar:
        return jnp.sum(self.positive + self.negative)


def init_adjacency(num_features: int, dtype: DTypeLike = jnp.float32) -> Adjacency:
    """Builds the starting graph, whose only edges lead from each feature to the label.

    An empty graph would never train, because its mask and the mask's gradient are both zero.

    Args:
        num_features: The number of features. The label is one more node, the last.
        dtype: The type of the weights.

    Returns:
        An `Adjacency` of shape [num_features + 1, num_features + 1].

    Example:
        >>> idag_jax.dag.init_adjacency(2).matrix[-1].tolist()
        [1.0, 1.0, 0.0]
    """
    shape = (num_features + 1, num_features + 1)
    return Adjacency(jnp.zeros(shape, dtype).at[-1, :-1].set(1), jnp.zeros(shape, dtype))


def project(adjacency: Adjacency) -> Adjacency:
    """Clamps both parts of a graph at zero and removes its self-loops.

    Call it after every optimiser step (iDAG appendix E.5).

    Args:
        adjacency: The graph after the step.

    Returns:
        An `Adjacency` with no negative entry and a zero diagonal.

    Example:
        >>> graph = idag_jax.dag.Adjacency(jnp.array([[1.0, -1.0], [2.0, 0.0]]), jnp.zeros((2, 2)))
        >>> idag_jax.dag.project(graph).matrix.tolist()
        [[0.0, 0.0], [2.0, 0.0]]
    """
    diagonal = jnp.eye(len(adjacency.positive), dtype=bool)
    return Adjacency(*(jnp.where(diagonal, 0, jnp.maximum(part, 0)) for part in adjacency))
