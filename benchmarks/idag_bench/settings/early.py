"""The checks that need neither JAX nor the data, so that a mistyped name is refused at once."""

from pathlib import Path
from typing import Any

from idag_bench.settings.config import checked_early, data_options
from idag_bench.settings.parsing import PythonObject, Settings
from idag_bench.settings.plugins import canonical_name
from idag_bench.settings.registry import (
    ALGORITHMS,
    BACKBONES,
    DEFAULT,
    PRETRAINED,
)
from idag_data import Dataset
from idag_data.errors import InputError
from idag_data.options import Options
from idag_data.sources.loading import read_source, set_name
from idag_data.tables.reader import SUFFIXES

_SMALL_IMAGE_SIZE = 64


def named_set(data: str, options: Options) -> str | None:
    return None if isinstance(data, PythonObject) else set_name(data, options)


def read_data(data: Any, options: Options) -> Dataset:
    return read_source(data.value if isinstance(data, PythonObject) else data, options)


def _may_be_a_table(settings: Settings) -> bool:
    data = settings.get("data", "")
    return isinstance(data, PythonObject) or Path(data).suffix.lower() in (*SUFFIXES, ".npz")


def _from_hub(settings: Settings) -> Settings:
    """Turns a backbone that is a repository or a folder into a built-in one with those weights."""
    source = settings["backbone"]
    if isinstance(source, PythonObject) or ":" in source or source.endswith(".py"):
        return {}
    if source in BACKBONES or not ("/" in source or Path(source, "config.json").is_file()):
        return {}
    if settings.get("model.weights", source) != source or source.endswith(".safetensors"):
        raise InputError(
            f"The backbone {source} must be a repository or a folder, which brings its weights. "
            "With --weights, name a built-in backbone of the same family."
        )
    from idag_jax.backbones.pretrained import backbone_of  # Only this check needs JAX.

    return {"backbone": backbone_of(source), "model.weights": source}


def checked_names(settings: Settings) -> Settings:
    """Makes all the checks of the settings that need neither JAX nor the data."""
    settings = checked_early(settings)
    if settings.get("frozen") or ("backbone" not in settings and _may_be_a_table(settings)):
        settings.setdefault("algorithm", DEFAULT)
    for key in ("data", "algorithm"):
        if key not in settings:
            raise InputError(f"Give --{key}, or set {key} in the --config file.")
    if settings.get("optimizer") and not isinstance(settings["optimizer"], PythonObject):
        raise InputError(
            "optimizer is given from Python, as in idag_bench.train(optimizer=optax.sgd(0.1))."
        )
    settings["algorithm"] = canonical_name(settings["algorithm"], ALGORITHMS, "algorithm")
    if "backbone" in settings:
        settings |= _from_hub(settings)
        settings["backbone"] = canonical_name(settings["backbone"], BACKBONES, "backbone")
        if settings["backbone"] not in PRETRAINED and not settings.get("frozen"):
            settings.setdefault("image_size", _SMALL_IMAGE_SIZE)
    for_images = settings.get("frozen") or settings.get("backbone") in ("convnet", *PRETRAINED)
    if for_images and settings.get("label") and _may_be_a_table(settings):
        settings.setdefault("image_column", "auto")
    named_set(settings["data"], data_options(settings))
    return settings
