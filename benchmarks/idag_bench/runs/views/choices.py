"""Prepares the chosen views: stored ones join the data, and functions are tried on its shapes."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from idag_bench.settings.plugins import user_errors
from idag_bench.settings.view_names import (
    PAIRED,
    READY_MADE,
    RESAMPLE,
    Functions,
    names_and_folders,
)
from idag_data import Dataset, InputError
from idag_data.dataset import without_views
from idag_data.errors import choose, fold
from idag_data.pipeline.encoding import Encoding
from idag_data.views.learned import LearnedViews
from idag_data.views.stored import with_views
from rice_jax import transforms
from rice_jax.algorithm import Transformation


def domains_seen(views: Sequence[str]) -> list[str] | None:
    """Returns the domains that these views' CycleGANs trained on, or None if none is learned."""
    learned = [
        folder
        for folder in map(LearnedViews, names_and_folders(views)[1])
        if folder.manifest.exists()
    ]
    return sorted({name for folder in learned for name in folder.description()["domains"]}) or None


def with_chosen_views(
    views: Sequence[str], dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
) -> Dataset:
    """Adds the views from folders. A digit set keeps its own if none or `paired` is chosen."""
    names, folders = names_and_folders(views)
    if PAIRED in names and not any(examples.views for examples in dataset.domains.values()):
        raise InputError(
            "Only the named digit sets come with paired views. Give a folder of yours."
        )
    if views and PAIRED not in names:
        dataset = dataclasses.replace(dataset, domains=without_views(dataset.domains))
    for folder in folders:
        dataset = with_views(dataset, folder, train_domains, test_domain)
    return dataset


@functools.cache  # The same function each time, so that runs share their compiled step.
def _resampling(columns: tuple[int, ...]) -> Transformation:
    return functools.partial(transforms.resample_columns, columns=columns)


def _resampled(text: str, encoding: Encoding) -> Transformation:
    """Returns the view that resamples the table's columns named in `text`."""
    if not encoding.columns:
        raise InputError(f"--views {RESAMPLE}COLUMN is for tables.")
    names = [text] if fold(text) in map(fold, encoding.kinds) else text.split(",")
    chosen = {choose(name, encoding.kinds, "input column") for name in names}
    owners = [column.name for column in encoding.columns for _ in column.features]
    return _resampling(tuple(index for index, name in enumerate(owners) if name in chosen))


def view_functions(names: Sequence[str], plugins: Functions, encoding: Encoding) -> Functions:
    """Returns the view functions of these names, after tracing each on this data's shape."""
    by_name: Functions = {}
    x = encoding.zeros(2, 2)
    shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
    for name in names:
        if name.casefold().startswith(RESAMPLE):
            by_name[name] = _resampled(name[len(RESAMPLE) :], encoding)
        elif name in READY_MADE and encoding.columns:
            raise InputError(f"{name} is for images. A table takes --views {RESAMPLE}COLUMN,…")
        elif name in READY_MADE and encoding.structure:
            raise InputError(f"{name} is for images. These inputs take a function (key, x).")
        else:
            by_name[name] = READY_MADE.get(name) or plugins[name]
        with user_errors(f"The view {name} fails as (key, x) under jit"):
            view = jax.eval_shape(by_name[name], jax.random.key(0), x)
            view_shapes = [leaf.shape for leaf in jax.tree.leaves(view)]
        fits = shapes in (view_shapes, [shape[:2] + shape[3:] for shape in view_shapes])
        if not fits or len({jax.tree.structure(view), jax.tree.structure(x)}) > 1:
            before, after = (jax.tree.map(lambda leaf: leaf.shape, tree) for tree in (x, view))
            raise InputError(f"The view {name} turns the shape {before} into {after}.")
    return by_name
