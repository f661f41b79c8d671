"""The augmentation of iDAG's appendix E.4. Randomness comes in as numbers drawn from [0, 1)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from idag_data.images import open_image

CROP_DRAWS = 4
COLOUR_DRAWS = 6

_JITTER = 0.3
_LUMA = np.array([0.299, 0.587, 0.114])


def crop_box(
    width: int, height: int, draws: NDArray[np.floating]
) -> tuple[float, float, float, float]:
    """70% to 100% of the picture, with its proportions changed by at most 4:3."""
    area, stretch, across, down = map(float, draws)
    area = 0.7 + 0.3 * area
    ratio = min(4 / 3, 1 / area) ** (2 * stretch - 1)
    wide, high = width * min((area * ratio) ** 0.5, 1), height * min((area / ratio) ** 0.5, 1)
    left, top = across * (width - wide), down * (height - high)
    return left, top, min(left + wide, width), min(top + high, height)


def flip_and_jitter(image: Image.Image, draws: NDArray[np.floating]) -> Image.Image:
    """Flips half of the images, and jitters brightness, contrast and saturation by up to 0.3."""
    brightness, contrast, saturation = 1 + _JITTER * (2 * draws[1:4].astype(float) - 1)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draws[0] < 0.5 else image
    # The first two act on each value alone, so one table does both, and counts give the mean.
    levels = np.minimum(brightness * np.arange(256), 255)
    mean = _LUMA @ np.reshape(image.histogram(), (3, 256)) @ levels / (image.width * image.height)
    table = np.clip(contrast * levels + (1 - contrast) * mean, 0, 255).round().astype(int)
    mixing = np.pad(saturation * np.eye(3) + (1 - saturation) * _LUMA, [(0, 0), (0, 1)])
    return image.point(table.tolist() * 3).convert("RGB", tuple(mixing.ravel()))


def read_augmented(path: str, size: int, draws: NDArray[np.floating]) -> NDArray[np.uint8]:
    """All but `turn_hue`, which is faster in TensorFlow."""
    image = open_image(path, size)
    box = crop_box(*image.size, draws[:CROP_DRAWS])
    image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.asarray(flip_and_jitter(image, draws[CROP_DRAWS:]))


def turn_hue(tf: Any, images: Any, draws: Any) -> Any:
    """By up to 0.3 of a turn; and then greys one image in ten."""
    turned = tf.image.adjust_hue(images, _JITTER * (2 * draws[4] - 1))

    def grey() -> Any:
        weights = np.tile(_LUMA.astype(np.float32)[:, None], 3)
        return tf.reshape(tf.minimum(tf.reshape(turned, [-1, 3]) @ weights, 1), images.shape)

    return tf.cond(draws[5] < 0.1, grey, lambda: turned)
