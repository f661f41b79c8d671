"""How much each view of the same examples changes a model's predictions."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.applied.explaining.pixels import thumbnail
from idag_bench.applied.explaining.sample import Probe, Sample, as_inputs
from idag_bench.runs.views.choices import functions
from idag_bench.settings import plugins
from idag_bench.settings.registry import STYLES_VIEW
from idag_bench.settings.view_names import (
    Functions,
    function_names,
    names_and_folders,
    plugin_views,
)
from idag_data import Dataset, InputError
from idag_data.views.stored import with_views

_USUAL = ("grey", "recolour", "flip")

Viewed = tuple[str, NDArray[np.integer], Any]
"""A view's name, the sample's rows that have it, and those rows in it."""


@dataclasses.dataclass
class Views:
    """Holds the data with its stored views, and the functions that make the others."""

    dataset: Dataset
    functions: Functions
    notes: list[str]

    def add(self, view: str, probe: Probe, trained: Sequence[str]) -> None:
        loaded = {name: plugins.load(name, "view").value for name in plugin_views([view])}
        self.functions |= functions([view], loaded, probe.model.preparation.encoding)
        for folder in names_and_folders([view])[1]:
            self._add_folder(folder, trained)

    def _add_folder(self, folder: Path, trained: Sequence[str]) -> None:
        present = [name for name in trained if name in self.dataset.domains]
        self.dataset = with_views(self.dataset, folder, present, None)


def choose_views(probe: Probe, dataset: Dataset, given: Sequence[str]) -> Views:
    """Takes the `given` views, or else the run's own and, for pictures, a few usual ones.

    A function that only the run's settings name is never imported.
    """
    views, trained = Views(dataset, {}, []), probe.folder.description()["train_domains"]
    for view in given:
        views.add(view, probe, trained)
    if given:
        return views
    for view in probe.model.config.views:
        try:
            if plugin_views([view]):
                raise InputError("It is a plug-in, which runs only if you give it as --views.")
            if STYLES_VIEW in names_and_folders([view])[0] and not function_names([view]):
                raise InputError("It changes features, and not pictures.")
            views.add(view, probe, trained)
        except (InputError, OSError) as error:
            views.notes.append(f"The run's view {view} was not measured. {error}")
    if probe.takes_pictures:
        for view in _USUAL if probe.model.preparation.encoding.shape[-1] > 1 else _USUAL[1:]:
            views.add(view, probe, trained)
    return views


def _made(views: Views, sample: Sample, count: int) -> Iterator[Viewed]:
    if not views.functions:
        return
    # As [batch, 2 domains]: some views borrow from the other domain, here the other half.
    rows = sample.spread(count)
    rows = np.resize(rows, (2, -(-len(rows) // 2))).T
    x = jax.tree.map(lambda a: a.reshape(*rows.shape, *a.shape[1:]), sample.inputs(rows.ravel()))

    def first(made: Any, given: Any) -> Any:
        made = made[:, :, 0] if made.ndim > given.ndim else made
        return np.asarray(made).reshape(rows.size, *given.shape[2:])

    for name, function in views.functions.items():
        yield name, rows.ravel(), jax.tree.map(first, jax.jit(function)(jax.random.key(0), x), x)


def _stored(probe: Probe, sample: Sample, count: int) -> Iterator[Viewed]:
    encoding = probe.model.preparation.encoding
    for look in dict.fromkeys(look for each in sample.examples.values() for look in each.views):
        having = [each for each in sample.examples.values() if look in each.views]
        rows, parts, start = [], [], 0
        for each in sample.examples.values():
            present = each.view_masks.get(look, np.full(len(each), look in each.views))
            if len(own := np.flatnonzero(present)[: -(-count // len(having))]):
                rows.append(start + own)
                parts.append(as_inputs(encoding(each.views[look][own])))
            start += len(each)
        if rows:
            x = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
            yield f"as in {look}", np.concatenate(rows), x


def measure_views(probe: Probe, sample: Sample, views: Views) -> list[dict[str, Any]]:
    """Gives each view's mean `change` in the prediction, the largest first."""
    count, measured = 16 if probe.is_costly else 256, []
    for name, rows, x in (*_made(views, sample, count), *_stored(probe, sample, count)):
        before, after = sample.responses[rows, : probe.outputs], probe([x])[:, : probe.outputs]
        switched = np.mean(before.argmax(1) != after.argmax(1))
        pair = (sample.inputs(rows[:1]), x)
        measured.append(
            {
                "view": name,
                "examples": len(rows),
                "change": float(probe.change(before, after).mean()),
                "switched": float(switched) if probe.model.classes else None,
                "pictures": [thumbnail(each[0]) for each in pair] if probe.takes_pictures else None,
            }
        )
    return sorted(measured, key=lambda each: -each["change"])
