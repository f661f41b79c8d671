"""The benchmark sets that are made from digits. Each comes with paired views for RICE."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Examples
from idag_data.errors import InputError
from idag_data.options import Options
from idag_data.sources.mnist import Digits, load_bundled_digits, load_mnist

Pixels = NDArray[np.uint8]

_TEN_DIGITS = tuple("0123456789")
_COLOUR_AGREEMENT = {"plus90": 0.9, "plus80": 0.8, "minus90": 0.1}
_ANGLES = range(0, 90, 15)


def _partition(parts: tuple[Digits, Digits], count: int, rng: np.random.Generator) -> list[Digits]:
    """Pools the training and test digits, and divides them at random into `count` sets."""
    images = np.concatenate([part.images for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    order = rng.permutation(len(labels))
    return [Digits(images[order[i::count]], labels[order[i::count]]) for i in range(count)]


def _shifted_copies(digits: Digits) -> Digits:
    """Returns nine copies of each digit, shifted by up to a pixel each way."""
    moves = itertools.product((-1, 0, 1), repeat=2)
    images = np.concatenate([np.roll(digits.images, move, (1, 2)) for move in moves])
    return Digits(images, np.tile(digits.labels, 9))


def colored(parts: tuple[Digits, Digits], rng: np.random.Generator, few: bool = False) -> Dataset:
    """Builds iDAG's CMNIST. The label is "5 or more", flipped 25% of the time; colour follows.

    The view is the same digit in the other colour. If the digits are `few`, each is used several
    times, within one domain.
    """
    domains = {}
    by_domain = _partition(parts, len(_COLOUR_AGREEMENT), rng)
    by_domain = list(map(_shifted_copies, by_domain)) if few else by_domain
    for (name, agreement), digits in zip(_COLOUR_AGREEMENT.items(), by_domain, strict=True):
        y = (digits.labels >= 5) ^ (rng.random(len(digits.labels)) < 0.25)
        colour = y ^ (rng.random(len(y)) >= agreement)
        channels = np.stack([~colour, colour], axis=-1)
        x = digits.images[:, ::2, ::2, None] * channels[:, None, None]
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
    class_colours = by_class[layer, train.labels, rng.integers(2, size=(2, len(train.labels)))]
    unrelated = fresh[layer, rng.integers(10, size=(2, len(test.labels)))]
    painted = _paint(train.images, class_colours, rng)
    plain, plain_test = (np.repeat(part.images[..., None], 3, axis=-1) for part in parts)
    domains = {
        "colored": Examples(painted, train.labels, {"original": plain}, twins="train"),
        "original": Examples(plain, train.labels, {"colored": painted}, twins="train"),
        "test": Examples(
            _paint(test.images, unrelated, rng), test.labels, {"original": plain_test}
        ),
    }
    return Dataset(domains, _TEN_DIGITS)


def _rotate(images: Pixels, angle: int) -> Pixels:
    """Rotates images by one matrix, which it gets from rotating each unit image once."""
    from scipy.ndimage import rotate  # Slow to import.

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
    for angle, digits in zip(_ANGLES, _partition(parts, len(_ANGLES), rng), strict=True):
        near = [other for other in _ANGLES if abs(other - angle) == _ANGLES.step]
        views = {str(other): _rotate(digits.images, other) for other in near}
        domains[str(angle)] = Examples(_rotate(digits.images, angle), digits.labels, views)
    return Dataset(domains, _TEN_DIGITS)


_RECIPES: dict[str, Callable[..., Dataset]] = {
    "colored-mnist": colored,
    "palette-mnist": palette,
    "rotated-mnist": rotated,
    "colored-digits": functools.partial(colored, few=True),
    "palette-digits": palette,
}
DIGIT_SETS = tuple(_RECIPES)


def load_digit_set(name: str, options: Options) -> Dataset:
    """Builds one of `DIGIT_SETS`, from MNIST or from the digits bundled with scikit-learn."""
    if options.positive or options.task == "regression":
        raise InputError(f"{name} has its own classes, so --positive and --task do not apply.")
    digits = load_mnist(options.data_path) if name.endswith("mnist") else load_bundled_digits()
    return _RECIPES[name](digits, np.random.default_rng(options.seed))
