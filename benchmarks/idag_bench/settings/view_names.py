"""Tells what each `--views` is: a ready-made name, a table's columns, a plug-in or a folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from idag_bench.settings.parsing import PythonObject
from idag_bench.settings.plugins import installed
from idag_bench.settings.registry import DEFAULT_VIEWS, PRETRAINED, STYLES_VIEW
from idag_data.errors import InputError, choose, fold
from rice_jax import transforms
from rice_jax.algorithm import Transformation

Functions = dict[str, Transformation]

READY_MADE: Functions = {
    name.replace("_", "-"): getattr(transforms, name)
    for name in transforms.__all__
    if name != "resample_columns"
}
PAIRED = "paired"
RESAMPLE = "resample:"
LEARNED = "cyclegan"
"""In a sweep, views that are learned anew for each held-out domain."""

_BUILT_IN = (*READY_MADE, DEFAULT_VIEWS, PAIRED, STYLES_VIEW)


def _name(view: str) -> str:
    return fold(view).replace(" ", "-").replace("gray", "grey").replace("color", "colour")


def names_and_folders(views: Sequence[str]) -> tuple[list[str], list[Path]]:
    """Sorts views into names and folders. A folder called like a name is written `./name`."""
    names: list[str] = []
    folders = []
    for view in views:
        if isinstance(view, PythonObject):
            names.append(view)
        elif Path(view).expanduser().is_dir() and _name(view) not in _BUILT_IN:
            folders.append(Path(view).expanduser())
        elif view.casefold().startswith(RESAMPLE) or re.fullmatch(r".+:[^\W\d]\w*", view):
            names.append(view)
        elif Path(view).name != view or view.endswith(".py"):
            raise InputError(f"There is no folder of views {view}. A function is FILE.py:NAME.")
        else:
            for name in view.split(","):
                known = _name(name) in _BUILT_IN
                options = [*_BUILT_IN, *({} if known else installed("view"))]
                names.append(choose(_name(name) if known else name, options, "view or folder"))
    return names, folders


def default_views(backbone: str, frozen: bool) -> tuple[str, ...]:
    """Returns what the view `default` stands for with this backbone."""
    fine_tunes = backbone in PRETRAINED and not frozen
    return ("mix-style",) if fine_tunes else ("edges", "random-convolution")


def function_names(views: Sequence[str], default: Sequence[str]) -> list[str]:
    names = [name for name in names_and_folders(views)[0] if name not in (PAIRED, STYLES_VIEW)]
    return [part for name in names for part in (default if name == DEFAULT_VIEWS else [name])]


def has_default_set(views: Sequence[str]) -> bool:
    return DEFAULT_VIEWS in names_and_folders([view for view in views if view != LEARNED])[0]


def plugin_views(views: Sequence[str]) -> list[str]:
    names = function_names([view for view in views if view != LEARNED], default=())
    return [n for n in names if n not in READY_MADE and not n.casefold().startswith(RESAMPLE)]
