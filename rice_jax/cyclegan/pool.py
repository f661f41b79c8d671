"""A buffer of past generated images, so that a discriminator sees more than the latest ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


class Pool(NamedTuple):
    """Holds past fakes. Only the first `filled` of `images` are in use."""

    images: Float[Array, "size *image"]
    filled: Int[Array, ""]


def exchange(pool: Pool, fakes: Array, key: PRNGKeyArray) -> tuple[Pool, Array]:
    """Adds fakes to the pool, and returns it with the images to show to the discriminator.

    While there is room, each fake is stored and shown. Once the pool is full, half of the fakes
    swap places with an older one, which is shown instead.
    """
    size = len(pool.images)
    if not size:
        return pool, fakes

    def exchange_one(pool: Pool, inputs: tuple[Array, Array]) -> tuple[Pool, Array]:
        fake, random_slot = inputs
        slot = jnp.where(pool.filled < size, pool.filled, random_slot)
        shown = jnp.where((pool.filled == size) & (slot < size), pool.images[slot], fake)
        images = pool.images.at[slot].set(fake, mode="drop")
        return Pool(images, jnp.minimum(pool.filled + 1, size)), shown

    slots = jax.random.randint(key, (len(fakes),), 0, 2 * size)  # Half are past the end.
    return jax.lax.scan(exchange_one, pool, (fakes, slots))
