"""Checks that a TensorFlow Datasets set's configs are domains, not sizes or versions of one."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from idag_data.errors import InputError, listed

PICTURES_COMPARED = 128

_SIZE_OR_VERSION = re.compile(
    r"\d+px|\d+x\d+|(?<![a-z])(v(ersion)?[-_]?\d[\d.]*|full([-_]size)?|(size|res)[-_]?\d+"
    r"|tiny|small|medium|large)(?![a-z])"
)
_SIDE = 12
_MUCH_NEARER = 0.3


def _refuse(name: str, configs: Sequence[str], why: str) -> NoReturn:
    raise InputError(
        f"The configs {listed(configs)} of tfds:{name} {why}, so they are not taken for domains. "
        f"Choose one, as in tfds:{name}/{configs[0]}; if they are domains, pass --domain config."
    )


def check_names(name: str, configs: Sequence[str]) -> None:
    """Refuses configs whose names differ only in a size or a version, before any download."""
    stems = [_SIZE_OR_VERSION.sub("", config.lower()).strip("-_") for config in configs]
    if alike := [c for c, stem in zip(configs, stems, strict=True) if stems.count(stem) > 1]:
        _refuse(name, alike, "are named as sizes or versions of one set")


def _thumbnail(image: NDArray[Any]) -> NDArray[np.floating]:
    grey = Image.fromarray(image.astype(np.float32).mean(-1))
    return np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX), float).ravel()


def check_pictures(name: str, samples: Mapping[str, Sequence[NDArray[Any]]]) -> None:
    """Refuses two configs if most of one's first images have a counterpart in the other's.

    A counterpart is much nearer, as a thumbnail, than any other image of that config.
    """
    small = {c: np.stack([*map(_thumbnail, x)]) for c, x in samples.items() if len(x) > 2}
    for one, other in itertools.permutations(small, 2):
        distances = np.linalg.norm(small[one][:, None] - small[other], axis=2)
        nearest, second = np.sort(distances, axis=1)[:, :2].T
        if np.mean(nearest < _MUCH_NEARER * second) > 0.5:
            _refuse(name, [one, other], "hold the same pictures")
