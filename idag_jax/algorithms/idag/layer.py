"""The forward pass of the DAG layer (Algorithm 1, lines 4-6 and 15), for any kind of module."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Scalar

from idag_jax import dag
from idag_jax.dag.acyclicity import label_mask
from idag_jax.dag.constraints import Constraint, constraint_function
from idag_jax.dag.matrices import Precision


class Masked(NamedTuple):
    """Holds the masked features, and how far the graph is from a DAG."""

    features: Float[Array, "*rows features"]
    h: Scalar


def mask_features(
    graph: dag.Adjacency,
    z: Float[Array, "*rows features"],
    detach: bool,
    constraint: Constraint = "exponential",
    precision: Precision = "float32",
) -> Masked:
    """Multiplies each feature by its total effect on the label, which is the graph's last node."""
    if z.shape[-1] != len(graph.positive) - 1:
        raise ValueError(f"The layer has {len(graph.positive) - 1} features, not {z.shape[-1]}.")
    if constraint == "exponential":
        h, mask = dag.acyclicity_and_mask(graph.matrix, precision=precision)
    else:
        h = constraint_function(constraint, precision)(graph.matrix)
        mask = label_mask(graph.matrix)
    return Masked(z * (jax.lax.stop_gradient(mask) if detach else mask), h)
