"""Ready-made views: pure functions ``(key, x) → view`` on a whole [batch, domain, ...] array.

Images are [batch, domain, height, width, channels], with values from 0 to 1. A transformation is
causally invariant only if the label does not depend on what it changes: that is for you to judge.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

__all__ = [
    "colour_statistics",
    "edges",
    "flip",
    "flip_vertical",
    "fourier",
    "grey",
    "quarter_turn",
    "recolour",
    "resample_columns",
    "rotate",
]

Images = Float[Array, "batch domain height width channels"]

_PIXELS = (2, 3)
_NEIGHBOURS = ((0, -2), (2, None))


def _images(x: Images) -> Images:
    if x.ndim != 5:
        raise ValueError(
            f"This view takes images, [batch, domain, height, width, channels], not {x.shape}."
        )
    return jnp.asarray(x)


def _luma(x: Images) -> Images:
    weights = (0.299, 0.587, 0.114) if x.shape[-1] == 3 else [1 / x.shape[-1]] * x.shape[-1]
    return jnp.sum(x * jnp.array(weights, x.dtype), axis=-1, keepdims=True)


def _donors(key: PRNGKeyArray, x: Images) -> Images:
    """For each image, one from another domain; with a single domain, another image of it."""
    axis = 1 if x.shape[1] > 1 else 0
    return jnp.roll(x, jax.random.randint(key, (), 1, max(x.shape[axis], 2)), axis)


def grey(key: PRNGKeyArray, x: Images) -> Images:
    """The brightness, in every channel."""
    return jnp.broadcast_to(_luma(_images(x)), x.shape)


def recolour(key: PRNGKeyArray, x: Images) -> Images:
    """Turns or mirrors each image's colours about mid-grey at random, which keeps contrasts."""
    turn = jax.random.orthogonal(key, _images(x).shape[-1], x.shape[:2]).astype(x.dtype)
    return jnp.clip(0.5 + jnp.einsum("bdhwc,bdck->bdhwk", x - 0.5, turn), 0, 1)


def colour_statistics(key: PRNGKeyArray, x: Images) -> Images:
    """Gives each channel the mean and the spread that it has in an image of another domain."""
    donor = _donors(key, _images(x))
    spread = jnp.maximum(x.std(_PIXELS, keepdims=True), 1e-3)
    standard = (x - x.mean(_PIXELS, keepdims=True)) / spread
    moved = standard * donor.std(_PIXELS, keepdims=True) + donor.mean(_PIXELS, keepdims=True)
    return jnp.clip(moved, 0, 1)


def fourier(key: PRNGKeyArray, x: Images, band: float = 0.05) -> Images:
    """Keeps the phases, and takes the low frequencies' amplitudes from another domain's image.

    `band` is the highest frequency taken, in cycles a pixel; 0.5 is all of them.
    """
    height, width = _images(x).shape[2:4]
    own, donor = (jnp.fft.rfft2(each, axes=_PIXELS) for each in (x, _donors(key, x)))
    low = np.outer(np.abs(np.fft.fftfreq(height)) <= band, np.fft.rfftfreq(width) <= band)
    mixed = jnp.where(low[..., None], jnp.abs(donor) * jnp.exp(1j * jnp.angle(own)), own)
    return jnp.clip(jnp.fft.irfft2(mixed, (height, width), _PIXELS), 0, 1).astype(x.dtype)


def edges(key: PRNGKeyArray, x: Images) -> Images:
    """Outlines in black on white: shape without colour, shading or fine texture."""
    smooth = _luma(_images(x))
    for axis in _PIXELS * (min(x.shape[2:4]) // 64):
        padded = jnp.pad(smooth, [(int(each == axis),) * 2 for each in range(5)], "edge")
        before, after = (jax.lax.slice_in_dim(padded, i, j, axis=axis) for i, j in _NEIGHBOURS)
        smooth = (before + 2 * smooth + after) / 4
    slope = jnp.hypot(*jnp.gradient(smooth, axis=_PIXELS))
    typical = jnp.sqrt(jnp.mean(slope**2, _PIXELS, keepdims=True))
    return jnp.broadcast_to(jnp.clip(2 - slope / jnp.maximum(typical, 1e-3) / 1.1, 0, 1), x.shape)


def flip(key: PRNGKeyArray, x: Images) -> Images:
    """Left to right."""
    return _images(x)[:, :, :, ::-1]


def flip_vertical(key: PRNGKeyArray, x: Images) -> Images:
    """Top to bottom."""
    return _images(x)[:, :, ::-1]


def quarter_turn(key: PRNGKeyArray, x: Images) -> Images:
    """Turns each image by one, two or three right angles."""
    if _images(x).shape[2] != x.shape[3]:
        raise ValueError(f"A quarter turn needs square images, not {x.shape[2]}×{x.shape[3]}.")
    turns = jax.random.randint(key, (*x.shape[:2], 1, 1, 1), 0, 3)
    return jnp.select([turns == k for k in range(3)], [jnp.rot90(x, k, _PIXELS) for k in (1, 2, 3)])


def rotate(key: PRNGKeyArray, x: Images, degrees: float = 30.0) -> Images:
    """Turns each image about its centre by up to `degrees` either way. Its border fills in."""
    centre = (np.array(_images(x).shape[2:4])[:, None, None] - 1) / 2
    down, across = (np.indices(x.shape[2:4]) - centre).astype(x.dtype)
    angles = np.deg2rad(degrees) * jax.random.uniform(key, x.shape[:2], x.dtype, -1, 1)

    def turn(channel: Array, angle: Array) -> Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        source = [cos * down + sin * across + centre[0], cos * across - sin * down + centre[1]]
        return map_coordinates(channel, source, order=1, mode="nearest")

    return jax.vmap(jax.vmap(jax.vmap(turn, (2, None), 2)))(x, angles)


def resample_columns(
    key: PRNGKeyArray, x: Float[Array, "batch domain features"], columns: Sequence[int]
) -> Float[Array, "batch domain features"]:
    """Gives each row the `columns` of a random row of any domain. Bind them with `partial`.

    They move together, so a category's indicators stay one category.
    """
    if x.ndim != 3 or not all(-x.shape[-1] <= column < x.shape[-1] for column in columns):
        raise ValueError(f"x must be [batch, domain, features] with {columns=}, not {x.shape}.")
    chosen = np.zeros(x.shape[-1], bool)
    chosen[list(columns)] = True
    shuffled = jax.random.permutation(key, jnp.reshape(x, (-1, x.shape[-1])))
    return jnp.where(chosen, shuffled.reshape(x.shape), x)
