"""iDAG's DAG layer as a Flax Linen module."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Scalar

from idag_jax import dag
from idag_jax.algorithms.idag.layer import mask_features
from idag_jax.dag.constraints import Constraint
from idag_jax.dag.matrices import Precision

__all__ = ["DagLayer"]


class DagLayer(nn.Module):
    """Learns a graph over the features and the label, and keeps only the label's ancestors.

    `layer(z)` gives `(z ∘ mask, h)`: the mask is the label's row of `exp(A∘A)`, and h is zero
    exactly when A has no cycle. Every feature starts as a parent of the label. The one parameter,
    "graph", is a `dag.Adjacency`. End the optimiser with `idag_jax.optim.project_graph()`.

    Attributes:
        detach_mask: If True, as in `idag_jax.idag`, no gradient reaches the graph through the mask.
            It then learns from `idag_jax.reconstruction_loss`.
        constraint: The measure h of cycles: "exponential", "log_det", "polynomial", "spectral", or
            your own function of A. The mask is the same with each.
        precision: That of the graph's matrix products. See `idag_jax.acyclicity`.
        param_dtype: The type of the graph's weights.

    Example:
        >>> layer = idag_jax.linen.DagLayer()
        >>> (masked, h), variables = layer.init_with_output(jax.random.key(0), batch["x"])
        >>> masked.shape, float(h), variables["params"]["graph"].matrix.shape
        ((8, 2, 5), 0.0, (6, 6))
    """

    detach_mask: bool = False
    param_dtype: DTypeLike = jnp.float32
    constraint: Constraint = "exponential"
    precision: Precision = "float32"

    @property
    def adjacency(self) -> dag.Adjacency:
        """The graph, once the layer has been called. Its `matrix` is A, with the label last."""
        return self.get_variable("params", "graph")

    @nn.compact
    def __call__(self, z: Float[Array, "*rows features"]) -> tuple[Array, Scalar]:
        graph = self.param("graph", lambda _: dag.init_adjacency(z.shape[-1], self.param_dtype))
        return mask_features(graph, z, self.detach_mask, self.constraint, self.precision)
