"""The augmentation of iDAG's appendix E.4. Randomness comes in as numbers drawn from [0, 1)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.images import open_image, resized

CROP_DRAWS = 4
COLOUR_DRAWS = 6

_JITTER = 0.3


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


def read_cropped(path: str, size: int, draws: NDArray[np.floating]) -> NDArray[np.uint8]:
    image = open_image(path, size)
    return resized(image, size, size, crop_box(*image.size, draws))


def flip_and_jitter(tf: Any, image: Any, draws: Any) -> Any:
    """Flips half of the images, jitters the colours by up to 0.3, and greys one image in ten."""
    flip, brightness, contrast, saturation, hue, grey = tf.unstack(draws)

    def blend(image: Any, other: Any, draw: Any) -> Any:
        factor = 1 + _JITTER * (2 * draw - 1)
        return tf.clip_by_value(factor * image + (1 - factor) * other, 0, 1)

    def luma(image: Any) -> Any:
        weights = tf.constant([[0.299] * 3, [0.587] * 3, [0.114] * 3])
        return tf.reshape(tf.reshape(image, [-1, 3]) @ weights, image.shape)

    image = tf.cond(flip < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
    image = blend(image, 0.0, brightness)
    image = blend(image, tf.reduce_mean(luma(image)), contrast)
    image = blend(image, luma(image), saturation)
    coloured = tf.image.adjust_hue(image, _JITTER * (2 * hue - 1))
    return tf.clip_by_value(tf.cond(grey < 0.1, lambda: luma(coloured), lambda: coloured), 0, 1)
