"""The augmentation of iDAG's appendix E.4, on the host. Its random draws are numbers in [0, 1).

With `as_bytes=True` only the crop is done here, and `idag_jax.training.pixels` does the rest on the
device. The two cannot share code, since neither package may import the other.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from idag_data.images.decoding import pixel_view

Box = tuple[float, float, float, float]
Crop = Literal["fitted", "torchvision"]

CROP_DRAWS = 4
COLOUR_DRAWS = 6

_JITTER = 0.3
_LUMA = np.array([0.299, 0.587, 0.114])
_CORNERS = np.array([0, 2, -2], np.int16)[:, None, None]  # Hues of red, green and blue, in sixths.


def torchvision_box(width: int, height: int, draws: NDArray[np.floating]) -> Box:
    """Returns a crop by the rule of torchvision's `RandomResizedCrop`, as DomainBed sets it.

    Ten crops are tried, of 70% to 100% of the area and an aspect ratio from 3:4 to 4:3. If none
    fits, it is the largest central crop of such a ratio.
    """
    rng = np.random.default_rng(np.asarray(draws, np.float32).view(np.uint32))
    for area, stretch in rng.uniform((0.7, -1), (1, 1), (10, 2)):
        sides = np.sqrt(area * width * height * (4 / 3) ** np.array([stretch, -stretch]))
        across, down = map(round, sides)
        if 0 < across <= width and 0 < down <= height:
            left, top = map(int, rng.integers([width - across + 1, height - down + 1]))
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def crop_box(width: int, height: int, draws: NDArray[np.floating]) -> Box:
    """Returns a crop of 70% to 100% of the area, whose aspect ratio changes by at most 4:3."""
    area, stretch, across, down = map(float, draws)
    area = 0.7 + 0.3 * area
    ratio = min(4 / 3, 1 / area) ** (2 * stretch - 1)
    crop_width = width * min((area * ratio) ** 0.5, 1)
    crop_height = height * min((area / ratio) ** 0.5, 1)
    left, top = across * (width - crop_width), down * (height - crop_height)
    return left, top, min(left + crop_width, width), min(top + crop_height, height)


def _jitter(image: Image.Image, draws: NDArray[np.floating]) -> Image.Image:
    """Changes the brightness, the contrast and the saturation, in that order."""
    brightness, contrast, saturation = 1 + _JITTER * (2 * draws.astype(float) - 1)
    # One lookup table applies brightness and contrast. The histogram gives the mean it needs.
    levels = np.minimum(brightness * np.arange(256), 255)
    mean = _LUMA @ np.reshape(image.histogram(), (3, 256)) @ levels / (image.width * image.height)
    table = np.clip(contrast * levels + (1 - contrast) * mean, 0, 255).round().astype(int)
    mixing = np.pad(saturation * np.eye(3) + (1 - saturation) * _LUMA, [(0, 0), (0, 1)])
    return image.point(table.tolist() * 3).convert("RGB", tuple(mixing.ravel()))


def rotate_hue(pixels: NDArray[np.uint8], turn: float) -> NDArray[np.uint8]:
    """Rotates the hue by at most a third of a turn, in 16-bit integers and with no division.

    The hue is measured as a distance from red, around a hexagon whose side is the chroma. A channel
    is at its highest within one side of its own corner, and falls to the lowest over the next side.
    """
    red, green, blue = pixels.transpose(2, 0, 1).astype(np.int16, order="C")
    floor = np.minimum(red, np.minimum(green, blue))
    side = np.maximum(red, np.maximum(green, blue)) - floor
    hue = (side + green + blue - red - floor) * (1 - 2 * (green < blue).astype(np.int16))
    hue += np.rint(side * np.float32(6 * turn)).astype(np.int16)
    from_opposite = np.abs(np.abs(hue - _CORNERS * side) - 3 * side)
    planes = np.minimum(np.maximum(from_opposite, side), 2 * side) + (floor - side)
    return np.stack(planes.astype(np.uint8), axis=-1)


def flip_and_jitter(image: Image.Image, draws: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Flips an image with probability 0.5, jitters its colours, and turns it grey with 0.1.

    Brightness, contrast, saturation and hue each change by up to 0.3.
    """
    pixels = np.asarray(_jitter(image, draws[1:4]))[:, :: -1 if draws[0] < 0.5 else 1]
    pixels = rotate_hue(pixels, _JITTER * (2 * draws[4] - 1))
    if draws[5] < 0.1:
        return np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))
    return pixels


def augmented(
    image: Image.Image, size: int, draws: NDArray[np.floating], crop: Crop = "fitted"
) -> NDArray[np.uint8]:
    """Crops and resizes an image. Given more than `CROP_DRAWS` draws, also flips and jitters it."""
    box = {"fitted": crop_box, "torchvision": torchvision_box}[crop](
        *image.size, draws[:CROP_DRAWS]
    )
    image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    colour_draws = draws[CROP_DRAWS:]
    return flip_and_jitter(image, colour_draws) if len(colour_draws) else pixel_view(image)
