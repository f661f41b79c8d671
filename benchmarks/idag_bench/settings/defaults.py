"""Fills in what a user left unsaid, with settings that suit the data and the backbone."""

import dataclasses
from collections.abc import Callable

from idag_bench.settings.model import ALGORITHMS, BACKBONES
from idag_bench.settings.parsing import RunConfig, Settings, build_config, checked, data_options
from idag_data import Dataset
from idag_data.errors import InputError, choose, listed
from idag_data.folders import BENCHMARKS
from idag_data.images import ImageFiles
from idag_data.options import Options
from idag_data.sources import read_source, set_name
from idag_data.tables.source import TableRows
from idag_jax.backbones.pretrained import PUBLISHED


def _decaying(steps: int, validate_every: int) -> Settings:
    return {"steps": steps, "decay_steps": steps, "validate_every": validate_every}


_CONVNET: Settings = {"backbone": "convnet", "batch_size": 32, "learning_rate": 3e-3}
_PALETTE = _CONVNET | {"rice.consistency_weight": 0.25}
_DIGITS: dict[str | None, Settings] = {
    "colored-mnist": {"backbone": "mlp", "model.dropout": 0.3, "idag.max_penalty": 1e8}
    | _decaying(3000, 250),
    "palette-mnist": _PALETTE | _decaying(4000, 500),
    "palette-digits": _PALETTE
    | _decaying(400, 100)
    | {"idag.warmup_steps": 100, "idag.outer_every": 25},
    "rotated-mnist": _CONVNET | _decaying(3000, 500) | {"batch_size": 16},
}
_SMALL_IMAGES = _CONVNET | _decaying(2000, 100)
_TABLE: Settings = {
    "backbone": "mlp",
    "model.widths": (64,),
    "steps": 1500,
    "batch_size": 32,
    "validate_every": 50,
    "select_by": "loss",
    "idag.warmup_steps": 0,
}
_FINE_TUNED: Settings = {"batch_size": 32, "learning_rate": 5e-5, "idag.bottleneck": 512}
# CORAL and DANN act on features, so behind a frozen backbone they need a layer that trains.
_FROZEN = _decaying(1000, 100) | {"batch_size": 32}
_FROZEN |= {f"{section}.bottleneck": 512 for section in ("idag", "coral", "dann")}
_SMALL_IMAGE_SIZE = 64


def _for_pretrained(name: str | None, frozen: bool) -> Settings:
    if frozen:
        return _FROZEN | {"backbone": "resnet50" if name in BENCHMARKS else "dinov2-small"}
    if name in BENCHMARKS:
        return _FINE_TUNED | {"backbone": "resnet50", "validate_every": 300}
    return _FINE_TUNED | {"backbone": "resnet18", "steps": 1000, "validate_every": 100}


def _defaults(settings: Settings, name: str | None, dataset: Dataset) -> Settings:
    x = next(iter(dataset.domains.values())).x
    backbone, frozen = settings.get("backbone"), settings.get("frozen", False)
    if isinstance(x, TableRows):
        if frozen or backbone not in (None, "linear", "mlp"):
            raise InputError("A table takes --backbone linear or mlp, and no --frozen.")
        return _TABLE | ({"learning_rate": 1e-2} if backbone == "linear" else {})
    if frozen or backbone in PUBLISHED or (backbone is None and isinstance(x, ImageFiles)):
        return _for_pretrained(name, frozen)
    return _DIGITS.get(name, _SMALL_IMAGES)


def _for_algorithm(settings: Settings, name: str | None, dataset: Dataset) -> Settings:
    if settings["algorithm"] == "idag-drift" and name == "colored-mnist":
        # Trained longer, the network memorises the label noise, which hides the drift.
        return _decaying(1000, 250) | {"selection": "last"}
    if settings["algorithm"] == "idag-features":
        rows = max(map(len, dataset.domains.values())) * (1 - settings.get("validation_share", 0.2))
        return {"idag.outer_every": max(int(rows / settings.get("batch_size", 64)), 100)}
    return {}


def _check(config: RunConfig, dataset: Dataset) -> None:
    if config.backbone not in PUBLISHED and (config.frozen or config.model.weights != "default"):
        raise InputError(f"--frozen and --weights need a pretrained backbone: {listed(PUBLISHED)}.")
    if config.frozen and config.model.weights == "none":
        raise InputError("--frozen needs weights: random features would teach nothing.")
    for_numbers = config.select_by in ("rmse", "mae", "r2")
    if config.select_by != "loss" and for_numbers == bool(dataset.classes):
        raise InputError(f"{config.select_by} is not a score of {config.task}.")
    if config.class_weights and not dataset.classes:
        raise InputError("--class-weights does not apply to regression.")
    if config.algorithm in ("irm", "coral") and config.batch_size < 2:
        raise InputError(f"{config.algorithm} needs a batch_size of at least 2 from each domain.")
    if config.view_share < 1 and not config.frozen:
        raise InputError("view_share applies only with --frozen, where each view costs a pass.")


def _spelled(settings: Settings) -> Settings:
    for key in ("data", "algorithm"):
        if key not in settings:
            raise InputError(f"Give --{key}, or set {key} in the --config file.")
    settings = checked(settings)
    settings["algorithm"] = choose(settings["algorithm"], ALGORITHMS, "algorithm")
    if "backbone" in settings:
        settings["backbone"] = choose(settings["backbone"], BACKBONES, "backbone")
        if settings["backbone"] not in PUBLISHED:
            settings.setdefault("image_size", _SMALL_IMAGE_SIZE)
    if settings.get("model.weights") == "none":
        settings.setdefault("model.freeze_statistics", False)
    build_config({"backbone": ""} | settings)  # Finds a bad value before the slow part.
    return settings


def resolve(
    settings: Settings, read: Callable[[str, Options], Dataset] = read_source
) -> tuple[RunConfig, Dataset]:
    """Loads the data, and lays the user's settings over its defaults."""
    settings = _spelled(settings)
    options = data_options(settings)
    name = set_name(settings["data"], options)
    dataset = read(settings["data"], options)
    task = (
        {"task": "classification"}
        if dataset.classes
        else {"task": "regression", "select_by": "loss"}
    )
    defaults = _defaults(settings, name, dataset) | task
    defaults |= _for_algorithm(defaults | settings, name, dataset)
    config = build_config(defaults | settings)
    _check(config, dataset)
    return dataclasses.replace(config, data=name or config.data), dataset
