"""PyTorch's safetensors files as Flax variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class WeightsError(ValueError):
    """Weights that cannot be had, or that are not this network's."""


def find_weights(source: str | Path) -> Path:
    """A local file or folder, or a repository of the Hugging Face hub. Its cache is tried first."""
    path = Path(source).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if path.is_file():
        return path
    if path.suffix in (".safetensors", ".pt", ".pth", ".bin") or str(source).count("/") != 1:
        raise WeightsError(f"There is no weights file {path}.")
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(str(source), "model.safetensors")
        return Path(
            cached
            if isinstance(cached, str)
            else hub.hf_hub_download(str(source), "model.safetensors")
        )
    except Exception as error:  # The hub, its HTTP client and the disk each fail in their own way.
        raise WeightsError(
            f"The weights {source} could not be downloaded ({type(error).__name__}). On a machine "
            f"with a network, get https://huggingface.co/{source}/resolve/main/model.safetensors "
            "and give its path as the weights (--weights FILE)."
        ) from error


def torch_name(path: Any, renames: Mapping[str, str]) -> str:
    """A variable's name in the file. `path` starts at the collection, which has no part in it."""
    *layers, leaf = (key.key for key in path[1:])
    name = ".".join([*layers, _LEAVES.get(leaf, leaf)])
    for ours, theirs in renames.items():
        name = name.replace(ours, theirs)
    return name


def read_weights(path: Path, network: nn.Module, renames: Mapping[str, str]) -> Any:
    """Every variable of `network`, as float32. The file's other tensors are not read."""
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 224, 224, 3)))

    def read(file: Any, variable: Any, wanted: jax.ShapeDtypeStruct) -> Any:
        name = torch_name(variable, renames)
        if name not in file.keys():  # noqa: SIM118
            raise WeightsError(f"{path} is another network's weights: it has no {name}.")
        tensor = np.asarray(file.get_tensor(name), np.float32)
        if variable[-1].key == "kernel":  # [out, in, ...] → [..., in, out]
            tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
        if tensor.shape != wanted.shape:
            raise WeightsError(f"{path} is another network's weights: {name} has another shape.")
        return np.ascontiguousarray(tensor)

    try:
        with safe_open(path, "np") as file:
            return jax.tree.map_with_path(lambda *leaf: read(file, *leaf), shapes)
    except SafetensorError as error:
        raise WeightsError(f"{path} is not a whole safetensors file: {error}") from error
