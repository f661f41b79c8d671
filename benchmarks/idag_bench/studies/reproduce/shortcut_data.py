"""The data of `idag reproduce shortcuts`: real pictures and a simulation, with shortcuts."""

import colorsys
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import idag_data
from idag_bench.synthetic import planted_graph
from idag_data import Dataset, Examples
from idag_data.images.files import ImageFiles
from idag_data.sources.mnist import load_mnist

UNSEEN = "unseen"

_MOST_IN_A_CELL = 200  # Of one class in one style.
_PAIR_OF = {"dog": 0, "giraffe": 0, "elephant": 1, "horse": 1}
_PAIRS = (("art_painting", "photo"), ("cartoon", "sketch"))
_FRAMES = np.array([(2, 0, 0), (0, 2, 0), (0, 0, 2), (2, 2, 0), (2, 0, 2), (0, 2, 2), (2, 1, 0)])
_FRAME_WIDTH, _TINT = 22, 0.25


class Made(NamedTuple):
    """Holds a data set, and what only its maker knows."""

    dataset: Dataset
    shortcut: Any = None
    """The shortcut's value, from 0, for each example in the order of the domains."""
    ceiling: float | None = None
    """The unseen domain's accuracy from the true causes."""


def _by_site(examples: Examples, site: Any, classes: Sequence[str]) -> Dataset:
    """The last site is the unseen one."""
    names = [*(f"site {1 + each}" for each in range(site.max())), UNSEEN]
    rows = {name: np.flatnonzero(site == number) for number, name in enumerate(names)}
    domains = {name: examples.take(own) for name, own in rows.items()}
    return Dataset(domains, tuple(classes), keeps_copies=True)


def _usually(y: Any, share: Any, classes: int, rng: np.random.Generator) -> Any:
    """Gives the label in this share of the rows, and otherwise a random class."""
    return np.where(rng.random(len(y)) < share, y, rng.integers(classes, size=len(y)))


def ten_colours(root: Path, seed: int, grey: bool = False) -> Made:
    """MNIST at 14 pixels. The colour is the digit's in 99.8% and 98% of rows, and then random."""
    parts, rng = load_mnist(root / "mnist"), np.random.default_rng(seed)
    order = rng.permutation(sum(len(part.labels) for part in parts))
    images = np.concatenate([part.images[:, ::2, ::2] for part in parts])[order]
    y = np.concatenate([part.labels for part in parts])[order].astype(np.int32)
    site = np.arange(len(y)) % 3
    colours = np.array([colorsys.hsv_to_rgb(hue / 10, not grey, 1) for hue in range(10)], "f")
    colour = colours[_usually(y, np.array([0.998, 0.98, 0])[site], 10, rng)]
    x = (images[..., None] * colour[:, None, None]).round().astype(np.uint8)
    return Made(_by_site(Examples(x, y), site, "0123456789"))


def planted(root: Path, seed: int, mixed: bool) -> Made:
    drawn = planted_graph(2000, np.random.default_rng(seed))
    x = drawn.latents @ drawn.mixing if mixed else drawn.latents
    domain = np.broadcast_to(["site 1", "site 2", "site 3", UNSEEN], drawn.y.shape)
    arrays = {"x": x.reshape(-1, x.shape[-1]), "y": drawn.y.ravel(), "domain": domain.ravel()}
    return Made(idag_data.load(arrays), ceiling=float(np.mean(drawn.best[:, -1] == drawn.y[:, -1])))


def pacs(root: Path, seed: int) -> Made:
    """PACS, with at most 200 pictures of a class in a style."""
    whole = idag_data.load("pacs", data_dir=root)

    def thinned(own: Examples) -> Examples:
        cells = (np.flatnonzero(own.y == each) for each in range(len(whole.classes)))
        return own.take(np.concatenate([rows[:_MOST_IN_A_CELL] for rows in cells]))

    domains = {name: thinned(own) for name, own in whole.domains.items()}
    return Made(Dataset(domains, whole.classes, keeps_copies=True))


def _pooled(dataset: Dataset) -> tuple[ImageFiles, Any, Any]:
    """Gives all the pictures, their labels, and their domains' names."""
    parts: list[Any] = list(dataset.domains.values())
    paths, digests, surveys = (
        np.concatenate([getattr(each.x, name) for each in parts])
        for name in ("paths", "digests", "surveys")
    )
    styles = np.repeat(list(dataset.domains), list(map(len, parts)))
    y = np.concatenate([each.y for each in parts])
    return ImageFiles(paths, digests, parts[0].x.size, surveys), y, styles


def animals(root: Path, seed: int) -> Made:
    """Four animals, each in its own pair of styles in 100%, 90% and then no pictures."""
    dataset, rng = pacs(root, seed).dataset, np.random.default_rng(seed)
    files, y, styles = _pooled(dataset)
    pair, chosen = np.isin(styles, _PAIRS[1]).astype(int), []
    for label, (name, own) in enumerate(_PAIR_OF.items()):
        rows = rng.permutation(np.flatnonzero(y == dataset.classes.index(name)))
        usual, other = rows[pair[rows] == own], rows[pair[rows] != own]
        size = min(len(usual) // 2, len(other) * 10 // 11, 190)
        odd = round(size / 10)
        sites = usual[:size], [*usual[size : 2 * size - odd], *other[:odd]], other[odd : odd + size]
        chosen += [(site, row, label) for site, each in enumerate(sites) for row in each]
    site, rows, labels = np.transpose(sorted(chosen))
    examples = Examples(files[rows], labels.astype(np.int32))
    return Made(_by_site(examples, site, list(_PAIR_OF)), pair[rows])


def framed(root: Path, seed: int) -> Made:
    """PACS in frames and tints, the class's in 99%, 92% and 85% of pictures and then at random.

    The pictures are the same for every seed, so their features are computed once.
    """
    dataset, rng = pacs(root, seed).dataset, np.random.default_rng(0)
    files, y, _ = _pooled(dataset)
    size = min(np.bincount(y).min() // 4, 140)
    drawn = (rng.permutation(np.flatnonzero(y == each)) for each in range(len(dataset.classes)))
    rows = np.hstack([own[: 4 * size].reshape(4, size) for own in drawn]).ravel()
    site = np.arange(len(rows)) * 4 // len(rows)
    colour = _usually(y[rows], np.array([0.99, 0.92, 0.85, 0])[site], len(_FRAMES), rng)
    x, inside = files[rows].pixels(), (slice(_FRAME_WIDTH, -_FRAME_WIDTH),) * 2
    for picture, paint in zip(x, np.minimum(128 * _FRAMES[colour], 255), strict=True):
        tinted = ((1 - _TINT) * picture[inside] + _TINT * paint).round()
        picture[:], picture[inside] = paint, tinted
    return Made(_by_site(Examples(x, y[rows]), site, dataset.classes), colour)


MAKERS: dict[str, Callable[[Path, int], Made]] = {
    "ten colours": ten_colours,
    "ten grey digits": functools.partial(ten_colours, grey=True),
    "planted, direct": functools.partial(planted, mixed=False),
    "planted, mixed": functools.partial(planted, mixed=True),
    "thinned PACS": pacs,
    "animals": animals,
    "framed PACS": framed,
}
