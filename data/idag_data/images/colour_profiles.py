"""Converts an image from its embedded colour profile to sRGB."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_LEVELS = range(0, 256, 17)
_ROUNDING = 2  # The many profiles of sRGB differ from one another by this many levels.
_COLOURS_OF_MODE = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}


@functools.lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion to sRGB, or None if the profile is sRGB already.

    It is also None for a profile that viewers ignore: a damaged one, or one for other channels.
    """
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    colours = np.array([list(itertools.product(_LEVELS, repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns the image's conversion to sRGB, or None if it needs none."""
    profile = image.info.get("icc_profile")
    if not (profile and isinstance(profile, bytes)):
        return None
    return _transform(profile, _COLOURS_OF_MODE.get(image.mode, "RGB"))


def in_srgb(image: Image.Image) -> Image.Image:
    """Applies the image's profile, if it needs one, and keeps its transparency."""
    if not (transform := srgb_transform(image)):
        return image
    converted = transform.apply(image.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted
