"""Prepares a run for its first step: its split, its weights, its features and its model."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from idag_bench.output.console import say
from idag_bench.runs.checks import check_batches, check_model
from idag_bench.runs.data import EncodedData, InputSettings, RunData
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.own_encoder import write_weights
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import BackboneSettings, ModelSettings
from idag_data import Dataset
from idag_data.cache import file_digest
from idag_jax import Algorithm, Solver
from idag_jax.backbones.pretrained import network_size
from idag_jax.backbones.weights import find_weights
from idag_jax.training import hosts


class Weights(NamedTuple):
    """The file that a backbone starts from, and its size if that is not the usual one."""

    path: Path | None
    size: dict[str, Any]


def starting_weights(
    backbone: BackboneSettings, frozen: bool, shape: tuple[int, ...] = ()
) -> Weights:
    """Finds or downloads a backbone's weights, and checks that they fit a frozen backbone."""
    if backbone.is_own_encoder:
        return Weights(write_weights(backbone, shape), {})
    if not backbone.weights:
        return Weights(None, {})
    say(f"Getting the weights {backbone.source}")
    if not frozen and jax.default_backend() == "cpu":
        say("Fine-tuning on a CPU takes seconds a step. With --frozen the whole run takes minutes.")
    size = network_size(backbone.name, path := find_weights(backbone.source))
    if frozen:  # With every feature cached, nothing else would open the file.
        dataclasses.replace(backbone, size=tuple(size.items())).build(path)
    return Weights(path, size)


@dataclass(frozen=True)
class Prepared:
    """What runs need that share their data and their model, and differ only in `hyper`."""

    data: RunData
    encoded: EncodedData
    model: Algorithm | Solver
    weights: Weights
    start: int
    """The step that the runs go on from."""
    weight_copies: dict[Path, RunFolder]
    """For each file of frozen weights, a run that holds a copy, which later runs link to."""


class Workspace:
    """Prepares one run after another, and repeats nothing that they share.

    It keeps the latest data, encoded, and every algorithm with its compiled programs.
    """

    def __init__(self) -> None:
        self._data: RunData | None = None
        self._checked: set[ModelSettings] = set()
        self._weights = functools.cache(starting_weights)
        self._build = functools.cache(ModelSettings.build)
        self._weight_copies: dict[Path, RunFolder] = {}

    def split(self, config: RunConfig, dataset: Dataset) -> RunData:
        """Splits the data for a run, and checks that the run can train on it."""
        settings = InputSettings.of(config)
        if not self._data or self._data.settings != settings:
            self._data = RunData(settings, dataset)
        check_batches(config, self._data)
        if (model := ModelSettings.of(config).without_hyper()) not in self._checked:
            check_model(config, self._data)
            self._checked.add(model)
        return self._data

    def prepare(self, data: RunData, config: RunConfig, folder: RunFolder, start: int) -> Prepared:
        """Finds the weights, encodes the data and builds the model. It writes nothing.

        A run that resumes at `start` has its own weights, in its checkpoint or beside it.
        """
        settings, frozen = ModelSettings.of(config).without_hyper(), config.frozen
        if start:
            size = folder.description().get("network_size", {})
            weights = Weights(folder.weights if frozen else None, size)
        else:
            backbone = settings.extractor or settings.backbone
            weights = hosts.run_on_all(lambda: self._weights(backbone, frozen, data.encoding.shape))
            hosts.check_same(
                lambda: {"the digest of the weights": weights.path and file_digest(weights.path)}
            )
        settings, path = settings.sized(weights.size), weights.path
        encoded = data.encoded((settings.extractor, path) if settings.extractor and path else None)
        task = encoded.preprocessing.task
        model: Algorithm | Solver
        if config.components.solver:
            prompts = None if start else data.prompts
            embeddings = prompts and prompts.class_embeddings
            model = settings.build_solver(task, embeddings, data.encoding.origins)
        elif frozen:
            model = self._build(settings, task, None, ())
        else:
            judge = (settings.backbone.as_extractor(), path) if path else None
            stored = folder.description().get("view_survival") if start else None
            model = self._build(settings, task, path, data.usable_functions(judge, stored))
        return Prepared(data, encoded, model, weights, start, self._weight_copies)
