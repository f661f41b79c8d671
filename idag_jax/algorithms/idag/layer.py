"""The forward pass of the DAG layer (Algorithm 1, lines 4-6 and 15), for any kind of module."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Scalar

from idag_jax import dag


class Masked(NamedTuple):
    """Holds the masked features, and how far the graph is from a DAG."""

    features: Float[Array, "*rows features"]
    h: Scalar


def mask_features(graph: dag.Adjacency, z: Float[Array, "*rows features"], detach: bool) -> Masked:
    """Multiplies each feature by its total effect on the label, which is the graph's last node."""
    if z.shape[-1] != len(graph.positive) - 1:
        raise ValueError(f"The layer has {len(graph.positive) - 1} features, not {z.shape[-1]}.")
    h, mask = dag.acyclicity_and_mask(graph.matrix)
    return Masked(z * (jax.lax.stop_gradient(mask) if detach else mask), h)
