"""Measures how much each view of the same examples changes a model's predictions."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from idag_bench.applied.explaining.pixels import thumbnail
from idag_bench.applied.explaining.responses import (
    DrawnExamples,
    ExplainedModel,
    Indices,
    as_inputs,
)
from idag_bench.runs.views.choices import view_functions
from idag_bench.settings import plugins
from idag_bench.settings.registry import STYLES_VIEW
from idag_bench.settings.view_names import (
    READY_MADE,
    Functions,
    default_views,
    function_names,
    names_and_folders,
    plugin_views,
)
from idag_data import Dataset, InputError
from idag_data.views.stored import with_views
from rice_jax.inside import InsideView

_PICTURE_VIEWS = ("grey", "recolour", "flip")

Viewed = tuple[str, Indices, Any]
"""A view's name, the rows that have it, and their inputs in that view."""


def choose_views(
    model: ExplainedModel, dataset: Dataset, requested: Sequence[str]
) -> tuple[Dataset, Functions, list[str]]:
    """Prepares the `requested` views, or else the run's and, for pictures, a few standard ones.

    A plug-in that only the run's settings name is never imported.

    Returns:
        The data with its stored views, the functions that compute the other views, and a note for
        each default view that cannot be measured.
    """
    config = model.trained.config
    defaults = list(config.views)
    if model.takes_pictures:
        defaults += _PICTURE_VIEWS if model.encoding.shape[-1] > 1 else _PICTURE_VIEWS[1:]
    trained = [d for d in model.folder.description()["train_domains"] if d in dataset.domains]
    transforms: Functions = {}
    notes = []
    for view in requested or defaults:
        try:
            names, folders = names_and_folders([view])
            if not requested and plugin_views([view]):
                raise InputError("It is a plug-in, which runs only if you give it as --views.")
            functions = function_names([view], default_views(config.backbone, config.frozen))
            is_inside = any(isinstance(READY_MADE.get(name), InsideView) for name in functions)
            if is_inside or (not requested and STYLES_VIEW in names and not functions):
                raise InputError("It changes features, and not pictures.")
            loaded = {name: plugins.load(name, "view").value for name in plugin_views([view])}
            transforms |= view_functions(functions, loaded, model.encoding)
            for folder in folders:
                dataset = with_views(dataset, folder, trained, None)
        except (InputError, OSError) as error:
            if requested:
                raise
            notes.append(f"The view {view} was not measured. {error}")
    return dataset, transforms, notes


def _computed_views(transforms: Functions, drawn: DrawnExamples, count: int) -> Iterator[Viewed]:
    if not transforms:
        return
    # As [batch, 2 domains]: some views borrow from the other domain, here the other half.
    rows = drawn.evenly_spaced(count)
    rows = np.resize(rows, (2, -(-len(rows) // 2))).T
    x = jax.tree.map(lambda a: a.reshape(*rows.shape, *a.shape[1:]), drawn.inputs(rows.ravel()))

    def first_view(viewed: Any, original: Any) -> Any:
        viewed = viewed[:, :, 0] if viewed.ndim > original.ndim else viewed
        return np.asarray(viewed).reshape(rows.size, *original.shape[2:])

    for name, transform in transforms.items():
        viewed = jax.jit(transform)(jax.random.key(0), x)
        yield name, rows.ravel(), jax.tree.map(first_view, viewed, x)


def _stored_views(model: ExplainedModel, drawn: DrawnExamples, count: int) -> Iterator[Viewed]:
    domains = drawn.by_domain.values()
    for name in dict.fromkeys(name for examples in domains for name in examples.views):
        per_domain = -(-count // sum(name in examples.views for examples in domains))
        rows, parts, start = [], [], 0
        for examples in domains:
            has_view = examples.view_masks.get(name, np.full(len(examples), name in examples.views))
            if len(chosen := np.flatnonzero(has_view)[:per_domain]):
                rows.append(start + chosen)
                parts.append(as_inputs(model.encoding(examples.views[name][chosen])))
            start += len(examples)
        if rows:
            x = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
            yield f"as in {name}", np.concatenate(rows), x


def measure_views(
    model: ExplainedModel, drawn: DrawnExamples, transforms: Functions
) -> list[dict[str, Any]]:
    """Returns each view's mean `change` in the prediction, the largest first."""
    count, measured = 16 if model.is_costly else 256, []
    views = (*_computed_views(transforms, drawn, count), *_stored_views(model, drawn, count))
    for name, rows, x in views:
        before = drawn.responses[rows, : model.num_outputs]
        after = model([x])[:, : model.num_outputs]
        switched = np.mean(before.argmax(1) != after.argmax(1))
        pair = (drawn.inputs(rows[:1]), x)
        measured.append(
            {
                "view": name,
                "examples": len(rows),
                "change": float(model.change(before, after).mean()),
                "switched": float(switched) if model.classes else None,
                "pictures": [thumbnail(side[0]) for side in pair] if model.takes_pictures else None,
            }
        )
    return sorted(measured, key=lambda view: -view["change"])
