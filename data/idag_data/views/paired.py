"""A user's own views: a folder laid out like the images, or several such side by side."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Rows
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import ImageFiles, check_images, images_under

Views = dict[str, dict[str, tuple[Rows, NDArray[np.bool_]]]]
"""By domain and then by look: the views, and which examples have one."""

Place = tuple[str, int]
"""A domain and a row of it."""


def readable(paths: Sequence[Path], size: int) -> ImageFiles:
    files, problems = check_images(paths, size)
    if problems:
        raise InputError(f"{len(problems):,} views cannot be read: {listed(problems.values())}.")
    return files


def _places(images: dict[str, ImageFiles]) -> dict[tuple[str, ...], list[Place]]:
    """Indexes the images by their path below the data's folder, with and without the suffix."""
    root = os.path.commonpath([Path(path).parent for x in images.values() for path in x.paths])
    places = defaultdict(list)
    for domain, x in images.items():
        for row, path in enumerate(x.paths):
            own = Path(path).relative_to(root)
            for spelling in (own, own.with_suffix("")):
                places[tuple(map(fold, spelling.parts))].append((domain, row))
    return places


def _pairs(folder: Path, images: dict[str, ImageFiles]) -> dict[tuple[str, Place], Path]:
    """Indexes the files of `folder` by their look and the image that each shows."""
    places, strays = _places(images), []
    pairs: dict[tuple[str, Place], Path] = {}
    for path in images_under(folder):
        own = path.relative_to(folder)
        readings = (
            ("/".join(own.parts[:depth]), places.get(tuple(map(fold, spelling.parts[depth:]))))
            for depth in range(len(own.parts))
            for spelling in (own, own.with_suffix(""))
        )
        look, matches = next((each for each in readings if each[1]), ("", None))
        if not matches:
            strays.append(path)
        elif len(matches) > 1:
            both = (images[domain].paths[row] for domain, row in matches)
            raise InputError(
                f"{path} could be a view of {listed(both)}: add its suffix to the name."
            )
        elif (other := pairs.setdefault((look, matches[0]), path)) != path:
            raise InputError(f"{other} and {path} are the same view of one image: keep one.")
    if strays:
        raise InputError(
            f"{len(strays):,} views match no image of the data: {listed(strays[:3])}. A view "
            "repeats its image's path: VIEWS/domain/class/name or VIEWS/look/domain/class/name."
        )
    return pairs


def paired_views(
    folder: Path, dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
) -> tuple[Views, tuple[str, ...]]:
    """Returns the training domains' views, and a notice of the images that have none."""
    images = {name: e.x for name, e in dataset.domains.items() if isinstance(e.x, ImageFiles)}
    if not images:
        raise InputError(
            f"{folder} was not written by `idag views`, and only image files pair with a folder."
        )
    grouped: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for (look, (domain, row)), path in _pairs(folder, images).items():
        if domain in train_domains:
            grouped[domain, look][row] = path
    views: Views = defaultdict(dict)
    bare = {name: np.ones(len(images[name]), bool) for name in train_domains}
    for (domain, look), paths in sorted(grouped.items()):
        if test_domain and fold(look) == fold(test_domain):
            raise InputError(f"The views in {folder / look} have the test domain's look.")
        x = images[domain]
        present = np.isin(np.arange(len(x)), list(paths))
        bare[domain] &= ~present
        own = [paths.get(row, Path(path)) for row, path in enumerate(x.paths)]
        views[domain][look] = readable(own, x.size), present
    lacking = [path for name, rows in bare.items() for path in images[name].paths[rows]]
    notice = f"{len(lacking):,} images have no view in {folder}: {listed(lacking[:3])}."
    return views, (notice,) if lacking else ()
