"""Converts a picture from its embedded colour profile to sRGB."""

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
    """Is None for sRGB, and for a profile that viewers pass over: damaged, or of other channels."""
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


def _transform_of(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    if not (profile and isinstance(profile, bytes)):
        return None
    return _transform(profile, _COLOURS_OF_MODE.get(image.mode, "RGB"))


def has_other_colours(image: Image.Image) -> bool:
    """Tests whether the image has a profile under which its values are not sRGB's."""
    return _transform_of(image) is not None


def in_srgb(image: Image.Image) -> Image.Image:
    """Applies the image's profile, if it needs one, and keeps its transparency."""
    if not (transform := _transform_of(image)):
        return image
    converted = transform.apply(image.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted
