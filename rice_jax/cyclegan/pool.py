"""The pool of past fakes, which keeps a discriminator from chasing its generator's last step."""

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

    def one(pool: Pool, inputs: tuple[Array, Array]) -> tuple[Pool, Array]:
        fake, draw = inputs
        place = jnp.where(pool.filled < size, pool.filled, draw)  # Past the end half of the time.
        shown = jnp.where((pool.filled == size) & (place < size), pool.images[place], fake)
        images = pool.images.at[place].set(fake, mode="drop")
        return Pool(images, jnp.minimum(pool.filled + 1, size)), shown

    return jax.lax.scan(one, pool, (fakes, jax.random.randint(key, (len(fakes),), 0, 2 * size)))
