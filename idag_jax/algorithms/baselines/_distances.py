"""Variances of masked rows, and distances between groups of them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from idag_jax.core.numerics import masked_mean

GAMMAS = (1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3)


def variance(values: Array, mask: Array, axis: int | None = None) -> Array:
    """Computes the unbiased variance where the mask is True, over all axes or the first."""
    count = mask.sum(axis)
    squares = masked_mean(jnp.square(values - masked_mean(values, mask, axis)), mask, axis)
    return squares * count / jnp.maximum(count - 1, 1)


def squared_mmds(
    points: Float[Array, "rows k"],
    members: Bool[Array, "rows groups"],
    gammas: tuple[float, ...] = GAMMAS,
) -> Float[Array, "groups groups"]:
    """Computes the squared MMD of each pair of groups, with the kernel ``Σ exp(−γ‖a − b‖²)``."""
    if points.shape[1] == 1:
        distances = jnp.square(points - points.T)
    else:  # Centred, and exactly 0 on the diagonal, since γ magnifies rounding.
        points = points - masked_mean(points, members.any(1, keepdims=True), axis=0)
        gram = jnp.matmul(points, points.T, precision="highest")
        distances = jnp.maximum(jnp.diag(gram)[:, None] + jnp.diag(gram) - 2 * gram, 0)
    kernel = sum(jnp.exp(-gamma * distances) for gamma in gammas)
    weights = members.astype(points.dtype) / jnp.maximum(members.sum(0), 1)
    means = jnp.einsum("ai,ab,bj->ij", weights, kernel, weights, precision="highest")
    return jnp.diag(means)[:, None] + jnp.diag(means) - 2 * means
