"""Cuts a learned graph down to an exact DAG, inside a compiled step."""

from typing import Any

import jax
import jax.numpy as jnp

from idag_jax.dag.matrices import Matrix

_WEAKEST_EDGE = 0.01  # Ten Adam steps at a rate of 1e-3. Weaker edges are noise.


def exact_dag(A: Matrix) -> Matrix:
    """Drops weak edges, orders the nodes, and drops the edges that point backward.

    Next in the order is always the node with the least weight coming from those still to be placed,
    so a DAG loses only its weak edges.
    """
    A = jnp.where(jnp.abs(A) > _WEAKEST_EDGE, A, 0)
    weights, size = jnp.abs(jax.lax.stop_gradient(A)), len(A)

    def place(position: Any, carried: Any) -> Any:
        incoming, positions = carried
        node = jnp.argmin(incoming)
        return (incoming - weights[:, node]).at[node].set(jnp.inf), positions.at[node].set(position)

    incoming = weights.sum(1)
    _, positions = jax.lax.fori_loop(0, size, place, (incoming, jnp.zeros_like(incoming, int)))
    return jnp.where(positions[:, None] > positions, A, 0)
