"""Resolves a run's settings, once: the user's, laid over the defaults for their data."""

from collections.abc import Callable

from idag_bench.settings.components import Components, RunConfig, components_of, is_function
from idag_bench.settings.config import data_options
from idag_bench.settings.defaults import defaults
from idag_bench.settings.early import checked_names, named_set, read_data
from idag_bench.settings.parsing import Settings
from idag_bench.settings.registry import (
    BACKBONES,
    PRETRAINED,
    STYLES_VIEW,
    TRANSFORMERS,
    WITH_TEXT,
)
from idag_data import Dataset
from idag_data.errors import InputError, fold, listed
from idag_data.options import Options
from idag_data.pipeline.nested import NestedRows
from idag_data.tables.source import is_table
from idag_jax import SolverSpec


def _check_solver(spec: SolverSpec, config: RunConfig, dataset: Dataset) -> None:
    if spec.takes_tables and is_table(dataset):
        if config.views:
            raise InputError(f"{spec.name} takes no views of a table: try --algorithm rice.")
    elif not config.frozen:
        raise InputError(
            f"{spec.name} is for the features of a pretrained backbone: give --frozen."
        )
    if getattr(config.sections[spec.section], "consistency_weight", 0) and not config.views:
        raise InputError(f"{spec.section}.consistency_weight needs --views.")


def _check(config: RunConfig, parts: Components, dataset: Dataset) -> None:
    """Refuses settings that contradict one another or the data."""
    weights = getattr(config.model, "weights", None) if config.backbone in BACKBONES else "default"
    if own := parts.plugins.get("backbone"):
        if is_function(own.value) and not config.frozen:
            raise InputError(f"The backbone {own.name} must be a Flax module, or take --frozen.")
    elif config.backbone not in PRETRAINED and (config.frozen or weights != "default"):
        raise InputError(
            f"--frozen and --weights need a pretrained backbone: {listed(PRETRAINED)}."
        )
    elif config.model.lora_rank and (config.frozen or config.backbone not in TRANSFORMERS):
        raise InputError(
            f"--lora-rank is for fine-tuning a transformer: {listed(TRANSFORMERS)}. "
            "For a ResNet or a ConvNeXt, try --train-blocks."
        )
    elif config.model.train_blocks and (config.frozen or config.backbone not in PRETRAINED):
        raise InputError("--train-blocks is for fine-tuning a pretrained backbone, not --frozen.")
    if config.frozen and weights == "none":
        raise InputError("--frozen needs weights: random features would teach nothing.")
    if config.head_first and (config.frozen or config.backbone == "linear"):
        raise InputError(
            "--head-first needs a backbone that trains: not --frozen, nor --backbone linear."
        )
    spec, solver = parts.algorithm, parts.solver
    if solver:
        _check_solver(solver, config, dataset)
    pulled = getattr(config.sections[spec.section], "from_class_names", False)
    by_name = (
        (solver and solver.needs_class_names)
        or pulled
        or config.styles
        or STYLES_VIEW in fold(",".join(config.views)).split(",")
    )
    if by_name and not (config.frozen and config.backbone in WITH_TEXT and dataset.classes):
        raise InputError(
            f"Class names and styles need classes, and --frozen --backbone {listed(WITH_TEXT)}."
        )
    for_numbers = config.select_by in ("rmse", "mae", "r2")
    if config.select_by != "loss" and for_numbers == bool(dataset.classes):
        raise InputError(f"{config.select_by} is not a score of {config.task}.")
    if config.class_weights and not dataset.classes:
        raise InputError("--class-weights does not apply to regression.")
    if config.batch_size < (least := parts.algorithm.least_batch_size):
        raise InputError(f"{parts.algorithm.name} needs a batch_size of at least {least} a domain.")
    if config.frozen and "mix style" in fold(",".join(config.views)).replace("-", " ").split(","):
        raise InputError("mix-style acts inside a backbone that trains, so not with --frozen.")
    if config.view_share < 1 and not config.frozen:
        raise InputError("view_share applies only with --frozen, where each view costs a pass.")


def resolve(
    settings: Settings,
    read: Callable[[str, Options], Dataset] = read_data,
    stored: Settings | None = None,
) -> tuple[RunConfig, Dataset]:
    """Checks the settings, the cheapest checks first; then reads the data and adds its defaults.

    `stored` holds the settings of a run that is to be resumed.
    """
    is_chosen = bool(settings.get("algorithm") or settings.get("frozen"))
    settings = checked_names(settings)
    parts = components_of(settings)
    settings = parts.checked(settings)
    if settings.get("model.weights") == "none":
        settings.setdefault("model.freeze_statistics", False)
    if "backbone" in parts.plugins and not (parts.solver or settings.get("frozen")):
        # A stored run that lacks the setting took its integers for a table.
        settings.setdefault("keep_integers", stored.get("keep_integers", False) if stored else True)
    parts.configured(settings)
    options = data_options(settings)
    name, dataset = named_set(settings["data"], options), read(settings["data"], options)
    is_nested = isinstance(next(iter(dataset.domains.values())).x, NestedRows)
    if is_nested and ("backbone" not in parts.plugins or parts.solver or settings.get("frozen")):
        raise InputError(
            "Nested inputs and token ids need your own network as the backbone, and an algorithm "
            "that trains it, such as erm. For a table, make x a data frame."
        )
    if not (is_chosen or is_table(dataset)):
        raise InputError(
            "Give --algorithm: only a table or --frozen has one by default, not images."
        )
    if parts.solver and not (parts.solver.takes_tables and is_table(dataset)):
        settings.setdefault("frozen", settings.get("backbone") not in ("linear", "mlp", "convnet"))
    settings = defaults(settings, parts, name, dataset, stored or {}) | settings
    config = parts.configured(settings | {"data": name or settings["data"]})
    _check(config, parts, dataset)
    return config, dataset
