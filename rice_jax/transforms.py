"""Ready-made views: pure functions ``(key, x) → view`` on a whole [batch, domain, ...] array.

Images are [batch, domain, height, width, channels], with values from 0 to 1. A transformation is
causally invariant only if the label does not depend on what it changes: that is for you to judge.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from idag_jax.training.pixels import LUMA_WEIGHTS
from rice_jax.inside import mix_style

__all__ = [
    "colour_statistics",
    "edges",
    "flip",
    "flip_vertical",
    "fourier",
    "grey",
    "mix_style",
    "quarter_turn",
    "random_convolution",
    "recolour",
    "resample_columns",
    "rotate",
]

Images = Float[Array, "batch domain height width channels"]

_PIXEL_AXES = (2, 3)


def _checked(x: Images) -> Images:
    if x.ndim != 5:
        raise ValueError(
            f"This view takes images, [batch, domain, height, width, channels], not {x.shape}."
        )
    return jnp.asarray(x)


def _luma(x: Images) -> Images:
    weights = LUMA_WEIGHTS if x.shape[-1] == 3 else [1 / x.shape[-1]] * x.shape[-1]
    return jnp.sum(x * jnp.array(weights, x.dtype), axis=-1, keepdims=True)


def _partners(key: PRNGKeyArray, x: Images) -> Images:
    """Pairs each image with one from another domain, or from the same if there is only one."""
    axis = 1 if x.shape[1] > 1 else 0
    return jnp.roll(x, jax.random.randint(key, (), 1, max(x.shape[axis], 2)), axis)


def grey(key: PRNGKeyArray, x: Images) -> Images:
    """Turns images grey, by writing the brightness to every channel.

    Args:
        key: Unused. Every view takes a key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> red = jnp.array([1.0, 0.0, 0.0]).reshape(1, 1, 1, 1, 3)
        >>> print(rice_jax.transforms.grey(jax.random.key(0), red).ravel())
        [0.299 0.299 0.299]
    """
    return jnp.broadcast_to(_luma(_checked(x)), x.shape)


def recolour(key: PRNGKeyArray, x: Images) -> Images:
    """Changes each image's colours at random, and keeps its contrasts.

    Computes `clip(0.5 + (x − 0.5) Q)`, with a random orthogonal matrix Q for each image.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.full((1, 2, 8, 8, 3), 0.5)
        >>> rice_jax.transforms.recolour(jax.random.key(0), x).shape
        (1, 2, 8, 8, 3)
    """
    Q = jax.random.orthogonal(key, _checked(x).shape[-1], x.shape[:2]).astype(x.dtype)
    return jnp.clip(0.5 + jnp.einsum("bdhwc,bdck->bdhwk", x - 0.5, Q), 0, 1)


def random_convolution(key: PRNGKeyArray, x: Images) -> Images:
    """Changes each image's colours and fine textures, and keeps its shapes (Xu and others, 2021).

    Each image passes through a convolution with Gaussian weights of its own. The kernel's side is
    drawn from 1, 3, … up to a 32nd of the image's, which at 224 pixels is the paper's 7. The result
    is brought back to a mean of 0.5 and a standard deviation of 0.25.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.full((1, 2, 8, 8, 3), 0.5)
        >>> rice_jax.transforms.random_convolution(jax.random.key(0), x).shape
        (1, 2, 8, 8, 3)
    """
    *rows, height, width, channels = _checked(x).shape
    most = max((min(height, width) // 32 - 1) // 2, 1)
    size_key, weights_key = jax.random.split(key)
    reach = jax.random.randint(size_key, (*rows, 1, 1, 1), 0, most + 1)
    offsets = np.argwhere(np.ones((2 * most + 1,) * 2))
    weights = jax.random.normal(weights_key, (*rows, len(offsets), channels, channels), x.dtype)
    weights *= np.abs(offsets - most).max(1)[:, None, None] <= reach
    planes = jnp.pad(jnp.moveaxis(x, 4, 2), [(0, 0)] * 3 + [(most, most)] * 2, "edge")
    terms = (  # Whole planes are multiplied, so that no patches are copied out.
        planes[:, :, c, None, i : i + height, j : j + width] * weights[:, :, tap, c, :, None, None]
        for tap, (i, j) in enumerate(offsets)
        for c in range(channels)
    )
    y = jnp.moveaxis(functools.reduce(jnp.add, terms), 2, 4)
    y -= y.mean(_PIXEL_AXES, keepdims=True)
    std = jnp.sqrt(jnp.mean(y**2, (2, 3, 4), keepdims=True))
    return jnp.clip(0.5 + 0.25 * y / jnp.maximum(std, 1e-3), 0, 1)


def colour_statistics(key: PRNGKeyArray, x: Images) -> Images:
    """Gives each channel the mean and standard deviation that it has in an image of another domain.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> dark_and_light = jnp.array([0.25, 0.75]).reshape(1, 2, 1, 1, 1)
        >>> print(rice_jax.transforms.colour_statistics(jax.random.key(0), dark_and_light).ravel())
        [0.75 0.25]
    """
    partner = _partners(key, _checked(x))
    mean = functools.partial(jnp.mean, axis=_PIXEL_AXES, keepdims=True)
    std = functools.partial(jnp.std, axis=_PIXEL_AXES, keepdims=True)
    standardised = (x - mean(x)) / jnp.maximum(std(x), 1e-3)
    return jnp.clip(standardised * std(partner) + mean(partner), 0, 1)


def fourier(key: PRNGKeyArray, x: Images, band: float = 0.05) -> Images:
    """Takes the amplitudes of the low frequencies from another domain's image.

    The phases, which carry the shapes, stay as they are.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.
        band: The highest frequency taken, in cycles per pixel. 0.5 takes all of them.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.full((1, 2, 8, 8, 3), 0.5)
        >>> rice_jax.transforms.fourier(jax.random.key(0), x, band=0.2).shape
        (1, 2, 8, 8, 3)
    """
    height, width = _checked(x).shape[2:4]
    spectrum, partner = (jnp.fft.rfft2(z, axes=_PIXEL_AXES) for z in (x, _partners(key, x)))
    low = np.outer(np.abs(np.fft.fftfreq(height)) <= band, np.fft.rfftfreq(width) <= band)
    mixed = jnp.where(
        low[..., None], jnp.abs(partner) * jnp.exp(1j * jnp.angle(spectrum)), spectrum
    )
    return jnp.clip(jnp.fft.irfft2(mixed, (height, width), _PIXEL_AXES), 0, 1).astype(x.dtype)


def edges(key: PRNGKeyArray, x: Images) -> Images:
    """Draws each image's outlines in black on white, without colour, shading or fine texture.

    Args:
        key: Unused. Every view takes a key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.zeros((1, 1, 8, 8, 1)).at[:, :, :, 4:].set(1)  # The right half is white.
        >>> outlines = rice_jax.transforms.edges(jax.random.key(0), x)
        >>> np.flatnonzero(outlines[0, 0, 0] < 0.5).tolist()
        [3, 4]
    """
    smooth = _luma(_checked(x))
    for axis in _PIXEL_AXES * (min(x.shape[2:4]) // 64):
        padded = jnp.pad(smooth, [(int(i == axis),) * 2 for i in range(5)], "edge")
        before = jax.lax.slice_in_dim(padded, 0, -2, axis=axis)
        after = jax.lax.slice_in_dim(padded, 2, None, axis=axis)
        smooth = (before + 2 * smooth + after) / 4
    slope = jnp.hypot(*jnp.gradient(smooth, axis=_PIXEL_AXES))
    rms_slope = jnp.sqrt(jnp.mean(slope**2, _PIXEL_AXES, keepdims=True))
    return jnp.broadcast_to(jnp.clip(2 - slope / jnp.maximum(rms_slope, 1e-3) / 1.1, 0, 1), x.shape)


def flip(key: PRNGKeyArray, x: Images) -> Images:
    """Mirrors each image left to right.

    Args:
        key: Unused. Every view takes a key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.array([[0.0, 1.0], [0.5, 0.5]]).reshape(1, 1, 2, 2, 1)
        >>> rice_jax.transforms.flip(jax.random.key(0), x).squeeze().tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    return _checked(x)[:, :, :, ::-1]


def flip_vertical(key: PRNGKeyArray, x: Images) -> Images:
    """Mirrors each image top to bottom.

    Args:
        key: Unused. Every view takes a key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.array([[0.0, 1.0], [0.5, 0.5]]).reshape(1, 1, 2, 2, 1)
        >>> rice_jax.transforms.flip_vertical(jax.random.key(0), x).squeeze().tolist()
        [[0.5, 0.5], [0.0, 1.0]]
    """
    return _checked(x)[:, :, ::-1]


def quarter_turn(key: PRNGKeyArray, x: Images) -> Images:
    """Turns each image by one, two or three right angles. The images must be square.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.full((1, 2, 8, 8, 3), 0.5)
        >>> rice_jax.transforms.quarter_turn(jax.random.key(0), x).shape
        (1, 2, 8, 8, 3)
    """
    if _checked(x).shape[2] != x.shape[3]:
        raise ValueError(f"A quarter turn needs square images, not {x.shape[2]}×{x.shape[3]}.")
    turns = jax.random.randint(key, (*x.shape[:2], 1, 1, 1), 0, 3)
    rotated = [jnp.rot90(x, k, _PIXEL_AXES) for k in (1, 2, 3)]
    return jnp.select([turns == k for k in range(3)], rotated)


def rotate(key: PRNGKeyArray, x: Images, degrees: float = 30.0) -> Images:
    """Turns each image about its centre by a random angle. Border pixels fill the corners.

    Args:
        key: A random key.
        x: Images, [batch, domain, height, width, channels], from 0 to 1.
        degrees: The largest angle, in either direction.

    Returns:
        Images of the shape of `x`.

    Example:
        >>> x = jnp.full((1, 2, 8, 8, 3), 0.5)
        >>> rice_jax.transforms.rotate(jax.random.key(0), x, degrees=10.0).shape
        (1, 2, 8, 8, 3)
    """
    centre = (np.array(_checked(x).shape[2:4])[:, None, None] - 1) / 2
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
    """Replaces some columns of each row by those of a random row from any domain.

    The columns move together, so a category's indicators stay one category.

    Args:
        key: A random key.
        x: Rows of a table, [batch, domain, features].
        columns: The positions of the columns to replace. Bind them with `functools.partial`.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> view = rice_jax.transforms.resample_columns(jax.random.key(0), batch["x"], columns=[4])
        >>> np.array_equal(view[..., :4], batch["x"][..., :4])
        True
    """
    if x.ndim != 3 or not all(-x.shape[-1] <= column < x.shape[-1] for column in columns):
        raise ValueError(f"x must be [batch, domain, features] with {columns=}, not {x.shape}.")
    chosen = np.zeros(x.shape[-1], bool)
    chosen[list(columns)] = True
    shuffled = jax.random.permutation(key, jnp.reshape(x, (-1, x.shape[-1])))
    return jnp.where(chosen, shuffled.reshape(x.shape), x)
