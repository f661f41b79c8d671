"""Checks that a model fits its data, by tracing alone, before anything is computed or written."""

import jax
import numpy as np

from idag_bench.runs.data import RunData
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.plugins import user_errors
from idag_bench.settings.registry import PRETRAINED
from idag_data import InputError
from idag_data.pipeline.encoding import Encoding
from idag_jax import Algorithm, Classification, Regression
from idag_jax.training.sharding import usable_devices
from rice_jax.inside import InsideView

_MOST_BATCH_BYTES = 2**33


def check_batches(config: RunConfig, data: RunData) -> None:
    """Refuses batches that do not fit the devices, the memory or the method."""
    size, domains = config.batch_size, len(data.split.train)
    # A solved model draws no batches: it reads whole passes, which are padded to fit the devices.
    devices = 1 if config.components.solver else len(usable_devices())
    if size % devices:
        raise InputError(
            f"batch_size must be a multiple of {devices}, the number of devices, and is {size}. "
            f"Give --set batch_size={size + -size % devices}."
        )
    if size * domains % (config.micro_batches * devices):
        raise InputError(
            f"micro_batches must divide the {size * domains // devices:,} examples that a device "
            "gets in each step."
        )
    if config.remat and (config.frozen or config.backbone not in PRETRAINED):
        raise InputError("remat is for fine-tuning a pretrained backbone. Try micro_batches.")
    values = sum(leaf.size for leaf in jax.tree.leaves(data.encoding.zeros(size, domains)))
    values //= jax.process_count()
    if not config.frozen and 4 * values > _MOST_BATCH_BYTES:
        raise InputError(
            f"A batch_size of {size:,} from each of {domains:,} domains takes over "
            f"{_MOST_BATCH_BYTES >> 30} GiB, the limit. Lower batch_size."
        )
    if config.swad and not data.split.validation:
        raise InputError("--swad needs validation examples: raise validation_share.")
    data.check_views(config.components.algorithm.name)


def trained_inputs(model: ModelSettings, encoding: Encoding) -> Encoding:
    """Returns the encoding of what the trained layers see: a frozen backbone's features, if any."""
    if not model.extractor:
        return encoding
    extract = model.extractor.build(None).init_with_output
    features, _ = jax.eval_shape(extract, jax.random.key(0), encoding.zeros(1))
    return Encoding("array", features.shape[1:])


def check_model(config: RunConfig, data: RunData) -> None:
    """Traces the model on the data's shapes.

    For a plug-in, or a view inside the network, it traces the whole step, so that a mistake shows
    as one sentence.
    """
    model, key, classes = ModelSettings.of(config), jax.random.key(0), data.dataset.classes
    rows, encoding = (config.batch_size, len(data.split.train)), data.encoding
    task = Classification(len(classes)) if len(classes) > 1 else Regression()
    with user_errors(f"{model.spec.name} on {config.backbone} does not fit this data"):
        encoding = trained_inputs(model, encoding)
        batch = {"x": encoding.zeros(*rows), "views": encoding.zeros(*rows, 1)}
        batch["y"] = jax.ShapeDtypeStruct(rows, np.int32 if classes else np.float32)
        inside = tuple(view for view in data.functions.values() if isinstance(view, InsideView))
        algorithm = (
            model.build(task, None, inside)
            if inside
            else model.build_predictor(task, data.encoding.origins)
        )
        state = jax.eval_shape(algorithm.init, key, batch)
        if isinstance(algorithm, Algorithm) and (
            config.components.plugins or config.optimizer or inside
        ):
            jax.eval_shape(algorithm.step, state, batch)
