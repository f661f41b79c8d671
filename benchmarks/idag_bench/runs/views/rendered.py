"""For `--frozen`: draws a function's view of each training image once, so that it can be cached."""

import functools
import hashlib
import itertools
import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.runs.frozen import Pictures, pictures
from idag_bench.settings.view_names import READY_MADE, Functions
from idag_data import Split
from idag_data.pipeline.passes import as_floats
from rice_jax.algorithm import Transformation

_PROBES = 8

Place = tuple[Pictures, int]


class Rendered(NamedTuple):
    """One view of a training domain, for the examples that `present` marks."""

    domain: str
    name: str
    pictures: Pictures
    present: NDArray[np.bool_]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _key(place: Place) -> str:
    return place[0].keys[place[1]]


def _on_each(function: Transformation) -> Any:
    """Maps seeds and [rows, batch, domain, ...] images to each first image's [rows, views, ...]."""

    def one(seed: Any, images: Any) -> Any:
        return function(jax.random.key(seed), images)[0, 0].reshape(-1, *images.shape[2:])

    return jax.jit(jax.vmap(one))


def _recipe(function: Transformation, draw: Any, shape: Sequence[int]) -> tuple[str, int]:
    """Returns a digest of the function's code and outputs, and its number of views."""
    probe = np.random.default_rng(0).random((1, 1, 2, *shape), np.float32)
    views = np.asarray(draw(np.zeros(1, np.uint32), probe))
    code = None if function in READY_MADE.values() else getattr(function, "__code__", None)
    return hashlib.sha256(views.tobytes() + marshal.dumps(code, 0)).hexdigest(), views.shape[1]


def _donor_grid(draw: Any, shape: Sequence[int]) -> tuple[int, int]:
    """Returns the [batch, domain] shape that a view needs: 2 where it mixes in another image."""
    probe = np.random.default_rng(0).random((_PROBES, 2, 2, *shape), np.float32)
    seeds, others = np.arange(_PROBES, dtype=np.uint32), (np.s_[:, 1], np.s_[:, :, 1])

    def borrows(other: Any) -> bool:
        changed = probe.copy()
        changed[other] **= 3
        return not np.allclose(draw(seeds, changed), draw(seeds, probe), atol=1e-5)

    return 1 + borrows(others[0]), 1 + borrows(others[1])


def _read(
    draw: Any, index: int, grid: tuple[int, int], groups: list[list[Place]], rows: NDArray[Any]
) -> Any:
    def view(group: list[Place]) -> Any:
        images = np.concatenate([as_floats(part.read(np.array([row]))) for part, row in group])
        images = images.reshape(*grid, *images.shape[1:])
        return draw(np.array([int(_key(group[0])[:8], 16)], np.uint32), images[None])[0, index]

    return np.stack([view(groups[row]) for row in rows])


def list_drawn_views(
    functions: Functions, split: Split, shape: Sequence[int], share: float
) -> list[Rendered]:
    """Lists each function's views of the training images, to be drawn when they are read.

    An image's content decides its random key, the images that it is mixed with, and whether it is
    in the `share`. So runs with other seeds find the same views in the cache.
    """
    if not functions:
        return []
    parts = {
        name: [pictures(part[name].x) for part in (split.train, split.validation) if name in part]
        for name in split.train
    }
    places = {
        name: sorted(
            ((part, row) for part in domain_pictures for row in range(len(part.keys))), key=_key
        )
        for name, domain_pictures in parts.items()
    }
    views = []
    for name, function in functions.items():
        draw = _on_each(function)
        (recipe, count), grid = _recipe(function, draw, shape), _donor_grid(draw, shape)
        for domain, (domain_pictures, *_) in parts.items():
            donors = [p for d in places if d != domain or len(places) == 1 for p in places[d]]
            present = np.array(
                [int(_digest(name, key), 16) < share * 2**256 for key in domain_pictures.keys]
            )
            groups = [[(domain_pictures, int(row))] for row in np.flatnonzero(present)]
            for group, (row, column) in itertools.product(groups, list(np.ndindex(grid))[1:]):
                pool = donors if column else places[domain]
                group.append(pool[(int(_key(group[0]), 16) + row) % len(pool)])
            for index in range(count):
                keys = [_digest(recipe, index, *map(_key, group)) for group in groups]
                lazy = Pictures(keys, functools.partial(_read, draw, index, grid, groups))
                views.append(Rendered(domain, f"{name} {index}", lazy, present))
    return views
