"""iDAG's DAG layer as a Flax NNX module."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Scalar

from idag_jax import dag
from idag_jax.algorithms.idag.layer import mask_features
from idag_jax.dag.constraints import Constraint
from idag_jax.dag.matrices import Precision

__all__ = ["DagLayer"]


class DagLayer(nnx.Module):
    """Learns a graph over the features and the label, and keeps only the label's ancestors.

    `layer(z)` gives `(z ∘ mask, h)`: the mask is the label's row of `exp(A∘A)`, and h is zero
    exactly when A has no cycle. Every feature starts as a parent of the label. End the optimiser
    with `idag_jax.optim.project_graph()`.

    Args:
        features: The length of z's last axis.
        detach_mask: If True, as in `idag_jax.idag`, no gradient reaches the graph through the mask.
            It then learns from `idag_jax.reconstruction_loss`.
        constraint: The measure h of cycles: "exponential", "log_det", "polynomial", "spectral", or
            your own function of A. The mask is the same with each.
        precision: That of the graph's matrix products. See `idag_jax.acyclicity`.
        param_dtype: The type of the graph's weights.
        rngs: Taken as every NNX layer takes it. The start is not random.

    Example:
        >>> layer = idag_jax.nnx.DagLayer(5, rngs=nnx.Rngs(0))
        >>> masked, h = layer(batch["x"])
        >>> masked.shape, float(h), layer.adjacency.matrix.shape
        ((8, 2, 5), 0.0, (6, 6))
    """

    def __init__(
        self,
        features: int,
        *,
        detach_mask: bool = False,
        constraint: Constraint = "exponential",
        precision: Precision = "float32",
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.detach_mask, self.constraint, self.precision = detach_mask, constraint, precision
        parts = dag.init_adjacency(features, param_dtype)._asdict()
        self.graph = nnx.Dict({name: nnx.Param(part) for name, part in parts.items()})

    @property
    def adjacency(self) -> dag.Adjacency:
        """The graph. Its `matrix` is A, with the label last, and its `l1_norm` is ‖A‖₁."""
        return dag.Adjacency(self.graph["positive"][...], self.graph["negative"][...])

    def __call__(self, z: Float[Array, "*rows features"]) -> tuple[Array, Scalar]:
        return mask_features(self.adjacency, z, self.detach_mask, self.constraint, self.precision)
