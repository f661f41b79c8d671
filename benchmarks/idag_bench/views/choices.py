"""What each `--views` means: a ready-made name, a table's columns, a function or a folder."""

import dataclasses
import functools
import importlib
import re
import runpy
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from idag_data import Dataset, InputError
from idag_data.dataset import without_views
from idag_data.encoding import Encoding
from idag_data.errors import choose, fold
from idag_data.views.learned import LearnedViews
from idag_data.views.stored import with_views
from rice_jax import transforms
from rice_jax.algorithm import Transformation

Functions = dict[str, Transformation]

READY_MADE: Functions = {
    name.replace("_", "-"): getattr(transforms, name)
    for name in transforms.__all__
    if name != "resample_columns"
}
_PAIRED = "paired"
_RESAMPLE = "resample:"


def _name(view: str) -> str:
    return fold(view).replace(" ", "-").replace("gray", "grey").replace("color", "colour")


def _sorted(views: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The names and the folders. A folder that is called like a name is written `./name`."""
    names, folders = [], []
    for view in views:
        if Path(view).expanduser().is_dir() and _name(view) not in (*READY_MADE, _PAIRED):
            folders.append(Path(view).expanduser())
        elif view.casefold().startswith(_RESAMPLE) or re.fullmatch(r".+:[^\W\d]\w*", view):
            names.append(view)
        elif Path(view).name != view or view.endswith(".py"):
            raise InputError(f"There is no folder of views {view}. A function is FILE.py:NAME.")
        else:
            options = (*READY_MADE, _PAIRED)
            names += [choose(_name(each), options, "view or folder") for each in view.split(",")]
    return names, folders


def function_names(views: Sequence[str]) -> list[str]:
    return [name for name in _sorted(views)[0] if name != _PAIRED]


def domains_seen(views: Sequence[str]) -> list[str] | None:
    """By the CycleGANs behind these views, if there were any."""
    learned = [each for each in map(LearnedViews, _sorted(views)[1]) if each.manifest.exists()]
    return sorted({name for each in learned for name in each.description()["domains"]}) or None


def with_chosen_views(
    views: Sequence[str], dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
) -> Dataset:
    """A digit set's own views stay if none is chosen, or if `paired` is."""
    names, folders = _sorted(views)
    if _PAIRED in names and not any(examples.views for examples in dataset.domains.values()):
        raise InputError(
            "Only the named digit sets come with paired views. Give a folder of yours."
        )
    if views and _PAIRED not in names:
        dataset = dataclasses.replace(dataset, domains=without_views(dataset.domains))
    for folder in folders:
        dataset = with_views(dataset, folder, train_domains, test_domain)
    return dataset


@functools.cache  # The same function each time, so that runs share their compiled step.
def _resampling(columns: tuple[int, ...]) -> Transformation:
    return functools.partial(transforms.resample_columns, columns=columns)


def _resampled(text: str, encoding: Encoding) -> Transformation:
    if not encoding.columns:
        raise InputError(f"--views {_RESAMPLE}COLUMN is for tables.")
    given = [text] if fold(text) in map(fold, encoding.kinds) else text.split(",")
    chosen = {choose(name, encoding.kinds, "input column") for name in given}
    owners = [column.name for column in encoding.columns for _ in column.features]
    return _resampling(tuple(index for index, name in enumerate(owners) if name in chosen))


def _imported(view: str) -> Transformation:
    source, _, name = view.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(str(Path(source).expanduser()))[name]
        return vars(importlib.import_module(source))[name]
    except Exception as error:  # It is the user's code.
        raise InputError(f"The view {view} could not be loaded: {error!r}") from error


def functions(views: Sequence[str], encoding: Encoding) -> Functions:
    """By name, each tried on a batch of this data's shape."""
    found: Functions = {}
    x = jax.ShapeDtypeStruct((2, 2, *encoding.shape), np.float32)
    for name in function_names(views):
        if name.casefold().startswith(_RESAMPLE):
            found[name] = _resampled(name[len(_RESAMPLE) :], encoding)
        elif name in READY_MADE and encoding.columns:
            raise InputError(f"{name} is for images. A table takes --views {_RESAMPLE}COLUMN,…")
        else:
            found[name] = READY_MADE.get(name) or _imported(name)
        try:
            shape = jax.eval_shape(found[name], jax.random.key(0), x).shape
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"The view {name} fails as (key, x) under jit: {cause}") from error
        if x.shape not in (shape, shape[:2] + shape[3:]):
            raise InputError(f"The view {name} turns the shape {x.shape} into {shape}.")
    return found
