"""Gives a table's rows one network, so that they differ in their method alone.

Algorithms differ in the bottleneck that they have by default. The rows on one backbone all get the
widest, apart from those that are given their own.
"""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import jax

from idag_bench.settings.config import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import build_config
from idag_bench.settings.plugins import blamed
from idag_bench.settings.resolve import resolve
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.study import Reader, Study, SweepConfig
from idag_data import Dataset, InputError, fit_encoding
from idag_data.pipeline.encoding import Encoding
from idag_data.tables.source import is_table
from idag_jax.core.model import Featurizer


class _Row(NamedTuple):
    key: str
    """The setting of its bottleneck."""
    backbone: str
    width: int
    is_free: bool
    """False if its bottleneck is given or searched."""


def _automatic_width(config: RunConfig, dataset: Dataset) -> int:
    """Finds, by tracing, the bottleneck that depends on the backbone's width."""
    inputs, key = [each.x for each in dataset.domains.values()], jax.random.key(0)
    model, encoding = (
        ModelSettings.of(config),
        fit_encoding(inputs[: None if is_table(dataset) else 1]),
    )
    with blamed(f"{model.spec.name} on {config.backbone} does not fit this data"):
        if model.extractor:
            extract = model.extractor.build(None).init_with_output
            encoding = Encoding(
                "array", jax.eval_shape(extract, key, encoding.zeros(1))[0].shape[1:]
            )
        network = Featurizer(model.backbone.build(None), None)
        features, variables = jax.eval_shape(
            lambda x: network.init_with_output(key, x, False), encoding.zeros(1)
        )
    return features.shape[-1] if "bottleneck_in" in variables.get("params", {}) else 0


def _rows(study: Study, read: Reader) -> dict[str, _Row]:
    rows = {}
    for name, method in study.methods.items():
        config, dataset = resolve(method.settings, read, read.stored(name))
        spec = config.components.algorithm
        if "bottleneck" in spec.fields and not config.components.solver:
            key, width = f"{spec.section}.bottleneck", config.sections[spec.section].bottleneck
            rows[name] = _Row(
                key,
                f"{'frozen ' * config.frozen}{config.backbone}",
                _automatic_width(config, dataset) if width is None else width,
                key not in method.settings and key not in (method.search or ()),
            )
    return rows


def with_one_network(
    study: Study, read: Reader, folder: SweepFolder
) -> tuple[Study, dict[str, Any]]:
    """Gives the study with its rows' bottlenecks set, and what `sweep.json` records of them.

    A sweep that exists goes on with the networks that it began with.
    """
    study = study.dealt_out()
    stored = folder.description() if folder.manifest.exists() else {"shared_bottlenecks": {}}
    began, shared = stored.get("bottlenecks", {}), stored.get("shared_bottlenecks")
    rows, methods = _rows(study, read), dict(study.methods)
    if shared is not None:  # A row may change its backbone until it has trained.
        began = {n: began[n] for n, row in rows.items() if n in began and row.backbone in shared}
    if not build_config(study.sweep, SweepConfig).same_network:
        shared = None
    if shared is not None:
        widest: dict[str, int] = defaultdict(int)
        for row in rows.values():
            widest[row.backbone] = max(widest[row.backbone], row.width * row.is_free)
        shared = widest | shared
    widths = {}
    for name, row in rows.items():
        width = row.width
        if row.is_free and name in began:
            width = began[name]
        elif row.is_free and shared is not None:
            width = shared[row.backbone]
            if row.width and not width:
                raise InputError(
                    f"{name} needs a bottleneck of {row.width}, and the rows of {folder.path} have "
                    "none, so they would differ in their networks. Sweep them together in another "
                    f"--out, or allow the difference with --set {row.key}={row.width}."
                )
        if width != row.width:
            own = methods[name].settings | {row.key: width}
            methods[name] = dataclasses.replace(methods[name], settings=own)
        widths[name] = width
    facts = {"bottlenecks": widths, "shared_bottlenecks": shared and dict(shared)}
    return dataclasses.replace(study, methods=methods), facts
