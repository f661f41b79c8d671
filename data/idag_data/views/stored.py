"""Adds a folder of views to a data set: learned ones, or a user's own laid out like the images."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from idag_data.dataset import Dataset
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import ImageFiles, images_under
from idag_data.views.learned import LearnedViews, Views, checked_views

Position = tuple[str, int]
"""A domain and a row of it."""


def with_views(
    dataset: Dataset, folder: Path, train_domains: Sequence[str], test_domain: str | None
) -> Dataset:
    """Adds the views in `folder` to the training domains, beside any that they have."""
    learned = LearnedViews(folder)
    notices: tuple[str, ...] = ()
    if learned.manifest.exists():
        new_views = learned.read(dataset, train_domains, test_domain)
    else:
        new_views, notices = paired_views(folder, dataset, train_domains, test_domain)
    if lacking := [name for name in train_domains if not new_views.get(name)]:
        raise InputError(f"{folder} has no views of the training domain {listed(lacking)}.")
    domains = dict(dataset.domains)
    for name in train_domains:
        views, masks = dict(domains[name].views), dict(domains[name].view_masks)
        for style, (rows, present) in new_views[name].items():
            views[f"{folder}/{style}"], masks[f"{folder}/{style}"] = rows, present
        domains[name] = dataclasses.replace(domains[name], views=views, view_masks=masks)
    return dataclasses.replace(dataset, domains=domains, notices=(*dataset.notices, *notices))


def _keys(path: Path) -> list[tuple[str, ...]]:
    """Returns a path's normalised components, with and without its suffix."""
    return [tuple(map(fold, form.parts)) for form in (path, path.with_suffix(""))]


def _positions_by_path(images: dict[str, ImageFiles]) -> dict[tuple[str, ...], list[Position]]:
    """Indexes the images by their path below the data's folder, with and without the suffix."""
    root = os.path.commonpath([Path(path).parent for x in images.values() for path in x.paths])
    positions = defaultdict(list)
    for domain, x in images.items():
        for row, path in enumerate(x.paths):
            for key in _keys(Path(path).relative_to(root)):
                positions[key].append((domain, row))
    return positions


def _pairs(folder: Path, images: dict[str, ImageFiles]) -> dict[tuple[str, Position], Path]:
    """Indexes the files of `folder` by their style and the image that each is a view of."""
    positions, unmatched = _positions_by_path(images), []
    pairs: dict[tuple[str, Position], Path] = {}
    for path in images_under(folder):
        relative = path.relative_to(folder)
        candidates = (
            ("/".join(relative.parts[:depth]), positions.get(key[depth:]))
            for depth in range(len(relative.parts))
            for key in _keys(relative)
        )
        style, matches = next((candidate for candidate in candidates if candidate[1]), ("", None))
        if not matches:
            unmatched.append(path)
        elif len(matches) > 1:
            both = (images[domain].paths[row] for domain, row in matches)
            raise InputError(
                f"{path} could be a view of {listed(both)}: add its suffix to the name."
            )
        elif (other := pairs.setdefault((style, matches[0]), path)) != path:
            raise InputError(f"{other} and {path} are the same view of one image: keep one.")
    if unmatched:
        raise InputError(
            f"{len(unmatched):,} views match no image of the data: {listed(unmatched[:3])}. A view "
            "repeats its image's path: VIEWS/domain/class/name or VIEWS/style/domain/class/name."
        )
    return pairs


def paired_views(
    folder: Path, dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
) -> tuple[Views, tuple[str, ...]]:
    """Returns the training domains' views from a user's folder, and a notice of any gaps.

    The folder is laid out like the images, or holds one such folder for each style.
    """
    images = {name: e.x for name, e in dataset.domains.items() if isinstance(e.x, ImageFiles)}
    if not images:
        raise InputError(
            f"{folder} was not written by `idag views`, and only image files pair with a folder."
        )
    grouped: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for (style, (domain, row)), path in _pairs(folder, images).items():
        if domain in train_domains:
            grouped[domain, style][row] = path
    views: Views = defaultdict(dict)
    has_no_view = {name: np.ones(len(images[name]), bool) for name in train_domains}
    for (domain, style), paths in sorted(grouped.items()):
        if test_domain and fold(style) == fold(test_domain):
            raise InputError(f"The views in {folder / style} have the test domain's style.")
        x = images[domain]
        present = np.isin(np.arange(len(x)), list(paths))
        has_no_view[domain] &= ~present
        view_paths = [paths.get(row, Path(path)) for row, path in enumerate(x.paths)]
        views[domain][style] = checked_views(view_paths, x.size), present
    lacking = [path for name, rows in has_no_view.items() for path in images[name].paths[rows]]
    notice = f"{len(lacking):,} images have no view in {folder}: {listed(lacking[:3])}."
    return views, (notice,) if lacking else ()
