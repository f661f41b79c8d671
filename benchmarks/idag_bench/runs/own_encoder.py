"""`--frozen` with a user's own encoder, whose weights get a file as a published network's have.

The file also identifies the encoder's code. So its digest is a safe key for cached features, and a
run can tell when the code has changed.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import load_file, save

from idag_bench.output.files import atomic_write
from idag_bench.runs.plugin_check import fixed_inputs, have_changed
from idag_bench.settings.model import BackboneSettings
from idag_bench.settings.plugins import ChangedPluginError
from idag_data.cache import cache_location


def _name(path: jax.tree_util.KeyPath) -> str:
    return "variables/" + jax.tree_util.keystr(path, simple=True, separator="/")


def write_weights(settings: BackboneSettings, shape: Sequence[int]) -> Path:
    """Builds the encoder from a fixed seed, and writes its variables to a file in the cache."""
    encoder, x = settings.build(None), fixed_inputs(shape)
    variables = encoder.init(jax.random.key(0), x)
    lowered = jax.jit(encoder.apply).lower(variables, x)
    tensors = {
        _name(at): np.array(leaf, order="C") for at, leaf in jax.tree.leaves_with_path(variables)
    }
    tensors["program"] = np.frombuffer(hashlib.sha256(lowered.as_text().encode()).digest(), "u1")
    tensors["features"] = np.array(lowered.compile()(variables, x), np.float32, order="C")
    content = save(tensors)
    path = cache_location() / "encoders" / f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        partial.write_bytes(content)
    return path


def read_encoder(settings: BackboneSettings, weights: Path, shape: Sequence[int]) -> Any:
    """Returns the encoder with its stored variables, if it still gives the stored features."""
    encoder, x, tensors = settings.build(None), fixed_inputs(shape), load_file(weights)
    shapes = jax.eval_shape(encoder.init, jax.random.key(0), x)
    changed = ChangedPluginError(
        f"The encoder {settings.component.name} has changed since training, and gives other "
        "features. Give it as it was, or train again."
    )

    def stored(path: jax.tree_util.KeyPath, like: Any) -> Any:
        if (tensor := tensors.get(_name(path))) is None or tensor.shape != like.shape:
            raise changed
        return jax.device_put(tensor)

    variables = jax.tree.map_with_path(stored, shapes)
    if have_changed(tensors["features"], jax.jit(encoder.apply)(variables, x)):
        raise changed
    return jax.tree_util.Partial(encoder.apply, variables)
