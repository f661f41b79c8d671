"""The benchmark sets that are made from digits. Each comes with paired views for RICE."""

import itertools

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Examples
from idag_data.sources.mnist import Digits

Pixels = NDArray[np.uint8]

_TEN_DIGITS = tuple("0123456789")
_COLOUR_AGREEMENT = {"plus90": 0.9, "plus80": 0.8, "minus90": 0.1}
_ANGLES = range(0, 90, 15)


def _deal(parts: tuple[Digits, Digits], hands: int, rng: np.random.Generator) -> list[Digits]:
    images = np.concatenate([part.images for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    order = rng.permutation(len(labels))
    return [Digits(images[order[i::hands]], labels[order[i::hands]]) for i in range(hands)]


def _shifted_copies(digits: Digits) -> Digits:
    """Gives each digit nine times, moved by up to a pixel each way."""
    moves = itertools.product((-1, 0, 1), repeat=2)
    images = np.concatenate([np.roll(digits.images, move, (1, 2)) for move in moves])
    return Digits(images, np.tile(digits.labels, 9))


def colored(parts: tuple[Digits, Digits], rng: np.random.Generator, few: bool = False) -> Dataset:
    """Builds iDAG's CMNIST. The label is "5 or more", flipped 25% of the time; colour follows.

    The view is the same digit in the other colour. If the digits are `few`, each is used several
    times, within one domain.
    """
    domains = {}
    hands = _deal(parts, len(_COLOUR_AGREEMENT), rng)
    hands = list(map(_shifted_copies, hands)) if few else hands
    for (name, agreement), digits in zip(_COLOUR_AGREEMENT.items(), hands, strict=True):
        y = (digits.labels >= 5) ^ (rng.random(len(digits.labels)) < 0.25)
        colour = y ^ (rng.random(len(y)) >= agreement)
        lit = np.stack([~colour, colour], axis=-1)
        x = digits.images[:, ::2, ::2, None] * lit[:, None, None]
        domains[name] = Examples(x, y.astype(np.int32), {name: x[..., ::-1]})
    return Dataset(domains, ("0-4", "5-9"))


def _draw_colours(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    colours = rng.random((*shape, 3), np.float32)
    return 255 * colours / colours.max(axis=-1, keepdims=True)


def _paint(images: Pixels, colours: NDArray[np.float32], rng: np.random.Generator) -> Pixels:
    """Colours grey digits. `colours` is [foreground or background, rows, RGB]."""
    foreground, background = colours[:, :, None, None]
    painted = np.where(images[..., None] >= 150, foreground, background)
    painted += 10 * rng.standard_normal(painted.shape, np.float32)
    return painted.clip(0, 255, out=painted).round(out=painted).astype(np.uint8)


def palette(parts: tuple[Digits, Digits], rng: np.random.Generator) -> Dataset:
    """Builds RICE's C-MNIST, after Arpit et al.

    In `colored` each class has two foreground and two background colours of its own. `test` draws
    from ten fresh ones of each, whatever the class. `original` holds the digits of `colored`
    unpainted, and each of the two is the other's view.
    """
    train, test = parts
    layer = np.arange(2)[:, None]
    by_class, fresh = _draw_colours(rng, 2, 10, 2), _draw_colours(rng, 2, 10)
    own = by_class[layer, train.labels, rng.integers(2, size=(2, len(train.labels)))]
    any_ = fresh[layer, rng.integers(10, size=(2, len(test.labels)))]
    painted = _paint(train.images, own, rng)
    plain, plain_test = (np.repeat(part.images[..., None], 3, axis=-1) for part in parts)
    domains = {
        "colored": Examples(painted, train.labels, {"original": plain}, twins="train"),
        "original": Examples(plain, train.labels, {"colored": painted}, twins="train"),
        "test": Examples(_paint(test.images, any_, rng), test.labels, {"original": plain_test}),
    }
    return Dataset(domains, _TEN_DIGITS)


def _rotate(images: Pixels, angle: int) -> Pixels:
    """Rotates images by one matrix, which it gets from rotating each unit image once."""
    from scipy.ndimage import rotate

    _, height, width = images.shape
    units = np.eye(height * width, dtype=np.float32).reshape(-1, height, width)
    matrix = rotate(units, angle, axes=(1, 2), reshape=False, order=1, mode="grid-constant")
    flat = images.reshape(len(images), -1) @ matrix.reshape(len(units), -1)
    return flat.clip(0, 255).round().astype(np.uint8).reshape(-1, height, width, 1)


def rotated(parts: tuple[Digits, Digits], rng: np.random.Generator) -> Dataset:
    """Builds six disjoint sets of digits, turned anticlockwise.

    The views are the neighbouring angles.
    """
    domains = {}
    for angle, digits in zip(_ANGLES, _deal(parts, len(_ANGLES), rng), strict=True):
        near = [other for other in _ANGLES if abs(other - angle) == _ANGLES.step]
        views = {str(other): _rotate(digits.images, other) for other in near}
        domains[str(angle)] = Examples(_rotate(digits.images, angle), digits.labels, views)
    return Dataset(domains, _TEN_DIGITS)
