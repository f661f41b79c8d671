"""Random partners among a batch's rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray


def partners(
    key: PRNGKeyArray, mask: Bool[Array, "batch domain"], groups: Array | int = 0
) -> tuple[Array, ...]:
    """Links each group's rows in a random cycle, and returns an index to each one's successor.

    Padding is a group of its own, so it changes no other row's partner.
    """
    group = jnp.where(mask, groups, -1).ravel()
    order = jnp.lexsort((jax.random.bits(key, group.shape, jnp.uint32), group))
    ranked = group[order]
    following = jnp.where(
        jnp.append(ranked[1:] == ranked[:-1], False),
        jnp.roll(order, -1),
        order[jnp.searchsorted(ranked, ranked)],
    )
    flat = jnp.zeros_like(order).at[order].set(following)
    return jnp.unravel_index(flat.reshape(mask.shape), mask.shape)
