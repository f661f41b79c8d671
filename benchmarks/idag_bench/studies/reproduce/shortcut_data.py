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

_MAX_PER_CLASS_AND_STYLE = 200
_PAIR_OF = {"dog": 0, "giraffe": 0, "elephant": 1, "horse": 1}
_PAIRS = (("art_painting", "photo"), ("cartoon", "sketch"))
_FRAMES = np.array([(2, 0, 0), (0, 2, 0), (0, 0, 2), (2, 2, 0), (2, 0, 2), (0, 2, 2), (2, 1, 0)])
_FRAME_WIDTH, _TINT = 22, 0.25


class ShortcutData(NamedTuple):
    """A data set, with the ground truth about its shortcut."""

    dataset: Dataset
    shortcut: Any = None
    """The shortcut's value, from 0, for each example in the order of the domains."""
    ceiling: float | None = None
    """The unseen domain's accuracy from the true causes."""


def _by_site(examples: Examples, site: Any, classes: Sequence[str]) -> Dataset:
    """Splits examples into a domain for each site. The last site is the unseen one."""
    names = [*(f"site {1 + number}" for number in range(site.max())), UNSEEN]
    rows = {name: np.flatnonzero(site == number) for number, name in enumerate(names)}
    domains = {name: examples.take(indices) for name, indices in rows.items()}
    return Dataset(domains, tuple(classes), keeps_copies=True)


def _mostly_label(y: Any, share: Any, classes: int, rng: np.random.Generator) -> Any:
    """Returns the label in this share of the rows, and otherwise a random class."""
    return np.where(rng.random(len(y)) < share, y, rng.integers(classes, size=len(y)))


def ten_colours(root: Path, seed: int, grey: bool = False) -> ShortcutData:
    """Returns MNIST at 14 pixels, coloured by digit in 99.8%, 98% and then none of a site's rows.

    The other rows get a random colour.
    """
    parts, rng = load_mnist(root / "mnist"), np.random.default_rng(seed)
    order = rng.permutation(sum(len(part.labels) for part in parts))
    images = np.concatenate([part.images[:, ::2, ::2] for part in parts])[order]
    y = np.concatenate([part.labels for part in parts])[order].astype(np.int32)
    site = np.arange(len(y)) % 3
    colours = np.array([colorsys.hsv_to_rgb(hue / 10, not grey, 1) for hue in range(10)], "f")
    colour = colours[_mostly_label(y, np.array([0.998, 0.98, 0])[site], 10, rng)]
    x = (images[..., None] * colour[:, None, None]).round().astype(np.uint8)
    return ShortcutData(_by_site(Examples(x, y), site, "0123456789"))


def planted(root: Path, seed: int, mixed: bool) -> ShortcutData:
    """Returns a sample of the planted graph: its latents, or linear mixtures of them."""
    drawn = planted_graph(2000, np.random.default_rng(seed))
    x = drawn.latents @ drawn.mixing if mixed else drawn.latents
    domain = np.broadcast_to(["site 1", "site 2", "site 3", UNSEEN], drawn.y.shape)
    arrays = {"x": x.reshape(-1, x.shape[-1]), "y": drawn.y.ravel(), "domain": domain.ravel()}
    ceiling = float(np.mean(drawn.best[:, -1] == drawn.y[:, -1]))
    return ShortcutData(idag_data.load(arrays), ceiling=ceiling)


def pacs(root: Path, seed: int) -> ShortcutData:
    """Returns PACS, with at most 200 pictures of a class in a style."""
    whole = idag_data.load("pacs", data_dir=root)

    def thinned(examples: Examples) -> Examples:
        by_class = (np.flatnonzero(examples.y == c) for c in range(len(whole.classes)))
        return examples.take(np.concatenate([rows[:_MAX_PER_CLASS_AND_STYLE] for rows in by_class]))

    domains = {name: thinned(examples) for name, examples in whole.domains.items()}
    return ShortcutData(Dataset(domains, whole.classes, keeps_copies=True))


def _pooled(dataset: Dataset) -> tuple[ImageFiles, Any, Any]:
    """Returns all the pictures, their labels, and their domains' names."""
    parts: list[Any] = list(dataset.domains.values())
    paths, digests, surveys = (
        np.concatenate([getattr(part.x, name) for part in parts])
        for name in ("paths", "digests", "surveys")
    )
    styles = np.repeat(list(dataset.domains), list(map(len, parts)))
    y = np.concatenate([part.y for part in parts])
    return ImageFiles(paths, digests, parts[0].x.size, surveys), y, styles


def animals(root: Path, seed: int) -> ShortcutData:
    """Returns four animals of PACS, each in its own two styles in 100%, 90% and 0% of a site."""
    dataset, rng = pacs(root, seed).dataset, np.random.default_rng(seed)
    files, y, styles = _pooled(dataset)
    pair, chosen = np.isin(styles, _PAIRS[1]).astype(int), []
    for label, (name, own_pair) in enumerate(_PAIR_OF.items()):
        rows = rng.permutation(np.flatnonzero(y == dataset.classes.index(name)))
        usual, other = rows[pair[rows] == own_pair], rows[pair[rows] != own_pair]
        size = min(len(usual) // 2, len(other) * 10 // 11, 190)
        odd = round(size / 10)
        sites = usual[:size], [*usual[size : 2 * size - odd], *other[:odd]], other[odd : odd + size]
        chosen += [(site, row, label) for site, part in enumerate(sites) for row in part]
    site, rows, labels = np.transpose(sorted(chosen))
    examples = Examples(files[rows], labels.astype(np.int32))
    return ShortcutData(_by_site(examples, site, list(_PAIR_OF)), pair[rows])


def framed(root: Path, seed: int) -> ShortcutData:
    """Returns PACS, framed and tinted by class in 99%, 92%, 85% and then none of a site's rows.

    The other rows get a random colour.
    The pictures are the same for every seed, so their features are computed once.
    """
    dataset, rng = pacs(root, seed).dataset, np.random.default_rng(0)
    files, y, _ = _pooled(dataset)
    size = min(np.bincount(y).min() // 4, 140)
    drawn = (rng.permutation(np.flatnonzero(y == c)) for c in range(len(dataset.classes)))
    rows = np.hstack([order[: 4 * size].reshape(4, size) for order in drawn]).ravel()
    site = np.arange(len(rows)) * 4 // len(rows)
    colour = _mostly_label(y[rows], np.array([0.99, 0.92, 0.85, 0])[site], len(_FRAMES), rng)
    x, inside = files[rows].pixels(), (slice(_FRAME_WIDTH, -_FRAME_WIDTH),) * 2
    for picture, paint in zip(x, np.minimum(128 * _FRAMES[colour], 255), strict=True):
        tinted = ((1 - _TINT) * picture[inside] + _TINT * paint).round()
        picture[:], picture[inside] = paint, tinted
    return ShortcutData(_by_site(Examples(x, y[rows]), site, dataset.classes), colour)


BUILDERS: dict[str, Callable[[Path, int], ShortcutData]] = {
    "ten colours": ten_colours,
    "ten grey digits": functools.partial(ten_colours, grey=True),
    "planted, direct": functools.partial(planted, mixed=False),
    "planted, mixed": functools.partial(planted, mixed=True),
    "thinned PACS": pacs,
    "animals": animals,
    "framed PACS": framed,
}
