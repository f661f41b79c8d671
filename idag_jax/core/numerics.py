"""Small formulas whose plain form is NaN, or has a NaN gradient, at zero."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def norm(vectors: Float[Array, "*rows k"]) -> Float[Array, "*rows"]:
    """The ℓ2 norm, with gradient 0 at the origin."""
    squared = jnp.sum(jnp.square(vectors), axis=-1)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def normalize(vectors: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """Scales each row to unit length; a zero row stays zero."""
    length = norm(vectors)[..., None]
    return vectors / jnp.where(length < 1e-12, 1, length)


def masked_mean(
    values: Float[Array, "*rows"], mask: Bool[Array, "*rows"] | None, axis: int | None = None
) -> Array:
    """The mean where `mask` holds, or 0 if it holds nowhere."""
    if mask is None:
        return jnp.mean(values, axis)
    return jnp.sum(jnp.where(mask, values, 0), axis) / jnp.maximum(jnp.sum(mask, axis), 1)
