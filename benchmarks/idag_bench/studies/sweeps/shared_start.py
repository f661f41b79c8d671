"""Whether a seed's draws can be averaged, found before any of them trains."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from idag_bench.runs.data import RunData
from idag_bench.settings.config import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import differences, flatten, kinds_of
from idag_data import InputError
from idag_data.options import Options
from idag_data.pipeline.encoding import Encoding
from idag_jax import Classification, Regression

_DECIDE_THE_START = {
    *kinds_of(Options),
    *("data", "train_domains", "validation_share"),
    *("algorithm", "backbone", "frozen", "model.weights"),
}


def _refuse(method: str, why: str, changes: str) -> InputError:
    return InputError(
        f"DiWA averages draws that share a start, but those of {method} {why}: from one to "
        f"another, {changes}. Search other settings, or go without --diwa."
    )


def check_settings(method: str, kinds: Sequence[str], configs: Sequence[RunConfig]) -> None:
    """Checks the draws of one method, held-out domain and seed."""
    if "greedy" in kinds and not configs[0].validation_share:
        raise InputError("--diwa greedy needs validation examples: raise validation_share.")
    first, *others = (flatten(config.tables()) for config in configs)
    for other in others:
        if changes := differences(first, other, (first.keys() | other.keys()) - _DECIDE_THE_START):
            raise _refuse(method, "differ in their data or their first weights", changes)


def _start(model: ModelSettings, data: RunData) -> tuple[Any, Any]:
    """Gives the first weights, as if none were pretrained, and the shapes of what is averaged."""
    key, classes, encoding = jax.random.key(0), data.dataset.classes, data.encoding
    if model.extractor:
        extract = model.extractor.build(None).init_with_output
        encoding = Encoding("array", jax.eval_shape(extract, key, encoding.zeros(1))[0].shape[1:])
    rows = data.settings.data.batch_size, len(data.split.train)
    batch = {
        "x": encoding.zeros(*rows),
        "y": np.zeros(rows, np.int32 if classes else np.float32),
    }
    task = Classification(len(classes)) if len(classes) > 1 else Regression()
    init = model.build(task).init
    state = jax.eval_shape(init, key, batch)
    leaves = jax.tree.leaves_with_path((state.params, state.model_state, state.extra))
    shapes = [(path, leaf.shape) for path, leaf in leaves]
    return jax.device_get(jax.jit(lambda batch: init(key, batch).params)(batch)), shapes


def _network(config: RunConfig) -> ModelSettings:
    """Equal for draws whose differences cannot reach their first weights."""
    model = ModelSettings.of(config).without_hyper()
    backbone = model.backbone
    if "backbone" not in config.components.plugins:
        backbone = dataclasses.replace(
            backbone, config=dataclasses.replace(backbone.config, dropout=0.0)
        )
    return dataclasses.replace(model, backbone=backbone, optimizer=type(model.optimizer)())


def check_networks(method: str, configs: Sequence[RunConfig], data: RunData) -> None:
    """Builds each different network that the draws have, and compares them."""
    networks = {_network(config): config for config in reversed(configs)}
    if len(networks) == 1:
        return
    first = _network(configs[0])
    weights, shapes = _start(first, data)
    settings = flatten(networks.pop(first).tables())
    free = {*ModelSettings.of(configs[0]).hyper(), "dropout"}
    for network, config in networks.items():
        own_weights, own_shapes = _start(network, data)
        if own_shapes != shapes:
            why = "differ in shape"
        elif not jax.tree.all(jax.tree.map(np.array_equal, weights, own_weights)):
            why = "differ in their first weights"
        else:
            continue
        numbers = [key for key in settings if key.rpartition(".")[2] in free]
        raise _refuse(method, why, differences(settings, flatten(config.tables()), numbers))
