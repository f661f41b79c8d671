"""Views that act inside the network, on the features that `backbones.early_features` marks."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray


@dataclass(frozen=True)
class InsideView:
    """A view that leaves the inputs as they are, and changes the backbone's early features."""

    change: Callable[[PRNGKeyArray, Array], Array]
    """Maps a key and [rows, positions..., channels] to features of that shape."""

    def __call__(self, key: PRNGKeyArray, x: Array) -> Array:
        return x


def _mix_statistics(key: PRNGKeyArray, features: Array) -> Array:
    # Each marked layer has its own width, and so its own partners.
    partner_key, share_key = jax.random.split(jax.random.fold_in(key, features.shape[-1]))
    fixed = jax.lax.stop_gradient(features).astype(jnp.promote_types(features.dtype, jnp.float32))
    positions = tuple(range(1, features.ndim - 1))
    mean = fixed.mean(positions, keepdims=True)
    std = jnp.sqrt(fixed.var(positions, keepdims=True) + 1e-6)
    partners = jax.random.permutation(partner_key, len(features))
    kept = jax.random.beta(share_key, 0.1, 0.1, (len(features), 1, *mean.shape[1:-1]), mean.dtype)
    kept = jnp.minimum(kept, 1 - kept)
    mixed_mean, mixed_std = (kept * z + (1 - kept) * z[partners] for z in (mean, std))
    return ((features - mean) / std * mixed_std + mixed_mean).astype(features.dtype)


mix_style = InsideView(_mix_statistics)
"""Gives each channel of the early features nearly the mean and spread of another example's.

This is MixStyle (Zhou and others, 2021), as a view. Its share is drawn from Beta(0.1, 0.1), and the
larger part goes to the other example, since RICE sees the unchanged one as well.
"""
