"""Makes a step under `pmap` or `shard_map` compute what one device would on the whole batch.

Each device runs the network on its own rows and then sees everyone's features. Losses, prototypes
and penalties are therefore written once, for the global batch.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def _in_place(local: Array, axis_name: str) -> Array:
    """Places this device's rows at their global position, among zeros."""
    empty = jnp.zeros_like(local, shape=(lax.axis_size(axis_name) * len(local), *local.shape[1:]))
    return lax.dynamic_update_slice_in_dim(empty, local, lax.axis_index(axis_name) * len(local), 0)


def gather(tree: Any, axis_name: str | None) -> Any:
    """Gathers all devices' rows.

    It uses a sum and not `all_gather`, because `shard_map` knows that a sum is replicated.
    """
    if axis_name is None:
        return tree
    return jax.tree.map(
        lambda local: lax.psum(_in_place(local, axis_name), axis_name).astype(local.dtype), tree
    )


def own_rows(tree: Any, axis_name: str) -> Any:
    """Returns this device's share of each leaf's rows."""

    def share(rows: Array) -> Array:
        size = len(rows) // lax.axis_size(axis_name)
        return lax.dynamic_slice_in_dim(rows, lax.axis_index(axis_name) * size, size)

    return jax.tree.map(share, tree)


def on_global_rows(layer: Callable[[Array], Array], local: Array, axis_name: str) -> Array:
    """Applies a row-wise layer with the rows at their global position, as dropout's mask needs."""
    return own_rows(layer(_in_place(local, axis_name)), axis_name)


class AxisAware:
    """Marks a Linen module that, like `nn.BatchNorm`, spans the devices if given `axis_name`."""

    axis_name: str | None


def global_layers(axis_name: str) -> Any:
    """Returns a context in which any module's batch statistics and dropout span the devices."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if isinstance(layer, nn.BatchNorm | AxisAware) and layer.axis_name is None:
            object.__setattr__(layer, "axis_name", axis_name)  # A bound copy, not the user's own.
        if isinstance(layer, nn.Dropout) and layer.rate and args and 0 not in layer.broadcast_dims:
            return on_global_rows(lambda rows: call(rows, *args[1:], **kwargs), args[0], axis_name)
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
