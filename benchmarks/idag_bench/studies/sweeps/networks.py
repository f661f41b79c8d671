"""Gives the rows of a sweep one network, so that they differ in their method alone.

Algorithms differ in the bottleneck that they have by default. The rows on one backbone all get the
widest, apart from those whose bottleneck the user sets or searches.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from idag_bench.runs.checks import trained_inputs
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.plugins import user_errors
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.study import Study
from idag_bench.studies.sweeps.trials import DataReader, rows_of
from idag_data import Dataset, InputError, fit_encoding
from idag_data.tables.source import is_table
from idag_jax.core.model import Featurizer


class _Bottleneck(NamedTuple):
    key: str
    backbone: str
    width: int
    is_default: bool
    """False if the user sets or searches it."""


def _automatic_width(config: RunConfig, dataset: Dataset) -> int:
    """Returns the width of a bottleneck that depends on the backbone's width, found by tracing."""
    inputs, model = [examples.x for examples in dataset.domains.values()], ModelSettings.of(config)
    encoding = fit_encoding(inputs if is_table(dataset) else inputs[:1])
    with user_errors(f"{model.spec.name} on {config.backbone} does not fit this data"):
        init = Featurizer(model.backbone.build(None), None).init_with_output
        zeros = trained_inputs(model, encoding).zeros(1)
        features, variables = jax.eval_shape(lambda x: init(jax.random.key(0), x, False), zeros)
    return features.shape[-1] if "bottleneck_in" in variables.get("params", {}) else 0


def _bottlenecks(study: Study, read: DataReader) -> dict[str, _Bottleneck]:
    """Returns the bottleneck of each method that has such a setting."""
    bottlenecks = {}
    for name, method, config, dataset, *_ in rows_of(study, read):
        section = config.components.algorithm.section
        if name in study.methods and config.components.reads(key := f"{section}.bottleneck"):
            width = config.sections[section].bottleneck
            bottlenecks[name] = _Bottleneck(
                key,
                f"frozen {config.backbone}" if config.frozen else config.backbone,
                _automatic_width(config, dataset) if width is None else width,
                key not in method.settings and key not in (method.search or ()),
            )
    return bottlenecks


def with_one_network(
    study: Study, read: DataReader, folder: SweepFolder
) -> tuple[Study, dict[str, Any]]:
    """Returns the study with its rows' bottlenecks set, and what `sweep.json` records of them.

    A sweep that exists goes on with the networks that it began with.
    """
    study, stored = study.per_method(), folder.description()
    began, shared = stored["bottlenecks"], stored.get("shared_bottlenecks")
    rows, methods, widths = _bottlenecks(study, read), dict(study.methods), {}
    if shared is not None:  # A row may change its backbone until it has trained.
        began = {n: began[n] for n, row in rows.items() if n in began and row.backbone in shared}
        by_width = sorted((row.width * row.is_default, row.backbone) for row in rows.values())
        widest = {backbone: width for width, backbone in by_width}
        shared = widest | shared if study.config.same_network else None
    for name, row in rows.items():
        width = row.width
        if row.is_default and name in began:
            width = began[name]
        elif row.is_default and shared is not None:
            width = shared[row.backbone]
            if row.width and not width:
                raise InputError(
                    f"{name} needs a bottleneck of {row.width}, and the rows of {folder.path} have "
                    "none, so they would differ in their networks. Sweep them together in another "
                    f"--out, or allow the difference with --set {row.key}={row.width}."
                )
        if width != row.width:
            settings = methods[name].settings | {row.key: width}
            methods[name] = replace(methods[name], settings=settings)
        widths[name] = width
    return replace(study, methods=methods), {"bottlenecks": widths, "shared_bottlenecks": shared}
