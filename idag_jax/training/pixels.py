"""Converts uint8 images to floats on the device, and flips and colour-jitters them there.

The random numbers come with each example, so neither resuming nor sharding changes a pixel.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from idag_jax.core.contract import Batch

Planes = list[Array]
"""Red, green and blue, each [..., height, width]."""

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The share of red, green and blue in a pixel's brightness (ITU-R 601)."""
_JITTER = 0.3


@jax.jit
def as_floats(pixels: Array) -> Array:
    """Converts uint8 pixels to float32 in [0, 1]."""
    return pixels.astype(jnp.float32) * np.float32(1 / 255)


def _luma(planes: Planes) -> Array:
    red, green, blue = map(jnp.multiply, LUMA_WEIGHTS, planes)
    return red + green + blue


def _blend(planes: Planes, base: Array | float, factor: Array) -> Planes:
    """Multiplies each plane's distance from `base` by `factor`."""
    return [jnp.clip(base + factor * (plane - base), 0, 1) for plane in planes]


def _rotate_hue(planes: Planes, turn: Array) -> Planes:
    """Rotates the hue by a fraction `turn` of the circle, as in HSV but with no division.

    The hue is measured as a distance from red, around a hexagon whose side is the chroma.
    """
    red, green, blue = planes
    lowest = jnp.minimum(red, jnp.minimum(green, blue))
    chroma = jnp.maximum(red, jnp.maximum(green, blue)) - lowest
    hue = jnp.where(green < blue, -1, 1) * (chroma + green + blue - red - lowest)
    hue += 6 * turn * chroma
    from_opposite = (jnp.abs(jnp.abs(hue - corner * chroma) - 3 * chroma) for corner in (0, 2, -2))
    return [lowest + jnp.clip(distance - chroma, 0, chroma) for distance in from_opposite]


def flip_and_jitter(
    images: Float[Array, "*rows height width 3"], draws: Float[Array, "*rows 6"]
) -> Float[Array, "*rows height width 3"]:
    """Applies the flip and the colour changes of iDAG's appendix E.4, from draws in [0, 1).

    The six draws decide the flip, brightness, contrast, saturation, hue, and conversion to grey.
    """
    flip, *changes, grey = jnp.unstack(draws[..., None, None], axis=-3)
    brightness, contrast, saturation, turn = (_JITTER * (2 * draw - 1) for draw in changes)
    images = jnp.where(flip[..., None] < 0.5, images[..., ::-1, :], images)
    planes = _blend(list(jnp.unstack(images, axis=-1)), 0.0, 1 + brightness)
    planes = _blend(planes, _luma(planes).mean((-2, -1), keepdims=True), 1 + contrast)
    planes = _rotate_hue(_blend(planes, _luma(planes), 1 + saturation), turn)
    return jnp.stack([jnp.where(grey < 0.1, _luma(planes), plane) for plane in planes], axis=-1)


@jax.jit
def _unpack(batch: dict[str, Array]) -> Batch:
    images = as_floats(batch.pop("pixels"))
    if "jitter" in batch:
        images = flip_and_jitter(images, batch.pop("jitter")[:, :, None])
    views = {"views": images[:, :, 1:]} if images.shape[2] > 1 else {}
    return batch | {"x": images[:, :, 0]} | views


def unpack_pixels(batch: Batch) -> Batch:
    """Turns uint8 `pixels`, [batch, domain, 1 + views, ...], into `x` and `views`.

    Any other batch is returned as it is.
    """
    return _unpack(dict(batch)) if "pixels" in batch and "x" not in batch else batch
