"""Small formulas whose plain form is NaN, or has a NaN gradient, at zero."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def norm(vectors: Float[Array, "*rows k"]) -> Float[Array, "*rows"]:
    """Computes each row's ℓ2 norm, with gradient 0 at the origin."""
    squared = jnp.sum(jnp.square(vectors), axis=-1)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def normalize(vectors: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """Scales each row to unit length; a zero row stays zero."""
    length = norm(vectors)[..., None]
    return vectors / jnp.where(length < 1e-12, 1, length)


def masked_mean(
    values: Float[Array, "*rows"], mask: Bool[Array, "*rows"] | None, axis: int | None = None
) -> Array:
    """Averages the values where a mask is True.

    Computes `sum(values · mask) / max(sum(mask), 1)`. A masked NaN does not reach the result.

    Args:
        values: An array of any shape.
        mask: Booleans of the shape of `values`, or None to count every value.
        axis: The axis to average over, or None for all.

    Returns:
        The mean, or 0 where the mask has no True entry.

    Example:
        >>> float(idag_jax.masked_mean(jnp.array([1.0, 3.0, 9.0]), jnp.array([True, True, False])))
        2.0
    """
    if mask is None:
        return jnp.mean(values, axis)
    return jnp.sum(jnp.where(mask, values, 0), axis) / jnp.maximum(jnp.sum(mask, axis), 1)
