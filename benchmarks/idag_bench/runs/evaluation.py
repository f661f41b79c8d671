"""`idag evaluate`: a run's scores on labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.output.console import say
from idag_bench.runs.predict import Shares, outputs_with_warnings, reading_options
from idag_bench.runs.scoring import groups_of
from idag_bench.runs.trained_model import TrainedModel
from idag_bench.settings.parsing import Settings
from idag_data import Dataset, Examples, InputError
from idag_data.dataset import Part, in_parts
from idag_data.errors import choose, listed
from idag_data.sources.loading import read_source
from idag_data.tables.names import name_key
from idag_data.tables.source import ONLY_DOMAIN
from idag_jax.training import scores

_SPLITS = {
    "train": (Part.TRAIN,),
    "val": (Part.VALIDATION, Part.ID_VALIDATION),
    "test": (Part.TEST,),
}


def as_model_classes(model: TrainedModel, dataset: Dataset) -> Any:
    """Returns the model's number for each of the data's classes.

    A class may be spelled differently, as long as it matches only one of the model's.
    """

    def matches(name: str) -> list[int]:
        alike = known.get(name_key(name), [])
        return [index for index in alike if model.classes[index] == name] or alike

    known: dict[str, list[int]] = {}
    for index, name in enumerate(model.classes):
        known.setdefault(name_key(name), []).append(index)
    if unknown := [name for name in dataset.classes if len(matches(name)) != 1]:
        raise InputError(
            f"The data has classes that the model does not know: {listed(unknown)}. "
            f"It knows {listed(model.classes)}."
        )
    return np.array([matches(name)[0] for name in dataset.classes])


def _of_split(domains: dict[str, Examples], split: str | None) -> tuple[dict[str, Examples], str]:
    """Returns the examples of one split, and its name. By default that is any test examples."""
    if split is None:
        if not (tested := in_parts(domains, Part.TEST)):
            return domains, "all"
        say("Note: Only the split's test examples are scored. For others, pass --split.")
        return tested, "test"
    split = {"validation": "val"}.get(split.lower()) or choose(split, [*_SPLITS, "all"], "split")
    if not (kept := domains if split == "all" else in_parts(domains, *_SPLITS[split])):
        raise InputError(f"No example of {listed(domains)} is marked as {split} by a split.")
    return kept, split


def read_labelled(model: TrainedModel, data: Any, options: Settings) -> Dataset:
    """Reads data as the run read its own, apart from the `options`."""
    dataset = read_source(data, reading_options(model, options), model.known_columns)
    if "domain" in options and list(dataset.domains) == [ONLY_DOMAIN]:
        name = data if isinstance(data, str | Path) else "The data"
        raise InputError(f"{name} has no column {options['domain']!r}.")
    for notice in dataset.notices:
        say(f"Note: {notice}")
    return dataset


def evaluate(
    model: TrainedModel,
    data: str,
    domains: Sequence[str],
    options: Settings,
    shares: Shares,
    split: str | None = None,
) -> dict[str, Any]:
    """Returns the `scores` of each domain or of those named, their `groups`, and their `split`."""
    dataset = read_labelled(model, data, options)
    renumbered, task = as_model_classes(model, dataset), model.preparation.task
    names = [choose(name, dataset.domains, "domain") for name in domains] or dataset.domains
    chosen, split = _of_split({name: dataset.domains[name] for name in names}, split)
    by_domain, groups = {}, []
    for name, examples in chosen.items():
        say(f"Scoring {name}")
        y = renumbered[examples.y] if model.classes else examples.y
        ((_, outputs),) = outputs_with_warnings(model, [([], examples.x)], shares)
        by_domain[name] = scores.with_intervals(task, outputs, y)
        groups += groups_of(name, model.classes, outputs, y)
    worst = min((group["accuracy"] for group in groups), default=None)
    return {
        "split": split,
        "scores": by_domain,
        scores.WORST_GROUP: worst,
        "groups": groups or None,
    }
