"""Fills in what a user left unsaid, with settings that suit the data and the backbone."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.settings.components import Components
from idag_bench.settings.config import DataSettings
from idag_bench.settings.parsing import Settings, flatten, read_toml
from idag_bench.settings.registry import DEFAULT_VIEWS, PRETRAINED, WITH_TEXT
from idag_bench.settings.view_names import has_default_set
from idag_data import Dataset, InputError
from idag_data.images.files import ImageFiles
from idag_data.pipeline.nested import NestedRows
from idag_data.sources.image_sets import IMAGE_SETS
from idag_data.tables.formats import TableRows
from idag_jax.core.spec import FROZEN_BOTTLENECK, ModelSpec, for_kind
from idag_jax.training.sharding import usable_devices

_MOST_DOMAINS_IN_FULL = 200  # With more, each gives a step fewer examples, and validation is rarer.
_LORA_RATE = 5e-4


def _least_batch(parts: Components) -> int:
    devices = len(usable_devices())
    return -(-max(parts.algorithm.least_batch_size, 2) // devices) * devices


@functools.cache
def _tables() -> Settings:
    return read_toml(Path(__file__).with_suffix(".toml"), dict)


def kind_of_data(backbone: str | None, frozen: bool, dataset: Dataset) -> str:
    """Returns one of `KINDS_OF_DATA`.

    "images" is any array or picture that is learned from scratch. Nested inputs and token ids get
    the defaults of a table.
    """
    x = next(iter(dataset.domains.values())).x
    if isinstance(x, NestedRows):
        return "table"
    if isinstance(x, TableRows):
        if frozen or backbone in ("convnet", *PRETRAINED):
            raise InputError(
                "A table takes --backbone linear or mlp, or your own; and no --frozen, nor an "
                "algorithm for frozen features. If it lists images, pass --set image_column=COLUMN."
            )
        return "table"
    if frozen or backbone in PRETRAINED or (backbone is None and isinstance(x, ImageFiles)):
        return "frozen" if frozen else "fine-tuned"
    return "images"


def _are_pictures_without_views(dataset: Dataset) -> bool:
    def are_pictures(x: Any) -> bool:
        is_stack = isinstance(x, np.ndarray) and x.ndim == 4 and x.shape[-1] in (1, 3)
        return isinstance(x, ImageFiles) or (is_stack and np.min(x) >= 0)

    return all(are_pictures(part.x) and not part.views for part in dataset.domains.values())


def _trainable_features(spec: ModelSpec) -> Settings:
    """Gives a plug-in a bottleneck on frozen features, so that a penalty on them has an effect."""
    has_none = "bottleneck" in spec.fields and spec.config().bottleneck == 0
    return {f"{spec.section}.bottleneck": FROZEN_BOTTLENECK} if has_none else {}


def defaults(
    given: Settings, parts: Components, name: str | None, dataset: Dataset, stored: Settings
) -> Settings:
    """Returns the default settings for this method and data. `name` is that of a named set.

    For a `stored` run of an earlier release they are its own settings, so it goes on as it began.
    """
    kind = kind_of_data(given.get("backbone"), given.get("frozen", False), dataset)
    protocol = _tables().get(name or "", {})
    shared = _tables()["benchmark"] if name in IMAGE_SETS else {}
    values = flatten(_tables()[kind]) | flatten(shared.get(kind, {}))
    values |= flatten(protocol.get(kind, {}))
    if parts.solver:
        values |= _tables()["solved"] | (_tables()["solved-table"] if kind == "table" else {})
        values |= {"backbone": WITH_TEXT[0]} if parts.solver.needs_class_names else {}
    if kind == "table" and given.get("backbone") == "linear":
        values["learning_rate"] = 1e-2
    if given.get("model.lora_rank"):  # Adapters start at zero, and need longer steps.
        values["learning_rate"] = _LORA_RATE
    is_stored = stored.get("algorithm") == given["algorithm"]
    values |= {} if is_stored else for_kind(parts.algorithm.run_defaults, kind)
    if "backbone" in parts.plugins:
        values = {key: value for key, value in values.items() if not key.startswith("model.")}
    regression = {"task": "regression", "select_by": "loss"}
    values |= {"task": "classification"} if dataset.classes else regression

    if len(dataset.domains) > _MOST_DOMAINS_IN_FULL:
        values["validate_every"] = max(values["validate_every"], 250)
        shrunk = values["batch_size"] * _MOST_DOMAINS_IN_FULL // len(dataset.domains)
        values["batch_size"] = max(
            2 ** (shrunk.bit_length() - 1) if shrunk else 0, _least_batch(parts)
        )

    share = (values | given).get("validation_share", DataSettings.validation_share)
    rows = max(map(len, dataset.domains.values())) * (1 - share)
    epoch = int(rows / (values | given)["batch_size"])
    trains_plugin = "algorithm" in parts.plugins and not parts.solver
    if kind == "frozen" and trains_plugin and not given.get("model.widths"):
        values |= _trainable_features(parts.algorithm)
    for part in parts.all:
        declared = part.keyed(part.defaults, kind)
        values |= {
            key: value(epoch) if callable(value) else value for key, value in declared.items()
        }
    if (
        parts.algorithm.view_loss
        and not given.get("views")
        and _are_pictures_without_views(dataset)
    ):
        values["views"] = (DEFAULT_VIEWS,)
    if kind != "frozen" and has_default_set((values | given).get("views", ())):
        values |= flatten(_tables()["default-views"])
    if not is_stored:
        return values
    had_defaults = {*values, "selection", *(key for key in stored if "." in key)}
    return values | {key: stored[key] for key in had_defaults & stored.keys() & parts.kinds.keys()}
