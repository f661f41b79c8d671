"""Finds PyTorch weights in safetensors files, and reads them as Flax variables."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from idag_jax.backbones.namings import in_our_names, renamed

_TORCH_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
# Tensors that the features do not need: heads, batch norm's counters, and the mask token.
_NOT_FEATURES = re.compile(
    r"(fc|head|head\.fc|classifier|(vit\.)?pooler\.dense)\.(weight|bias)"
    r"|.*\.(num_batches_tracked|position_ids)|(vit\.)?embeddings\.mask_token"
)
_SIZE_HINT = " A network of another size needs its own config.json beside the weights."
REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/resnet50.ram_in1k": "6e2446dfff2a12859ab4c1b2dc5cb3d95fccab8f",
    "timm/convnext_tiny.fb_in1k": "b43a6303c9fcf176d2d707478a128c2c91e93528",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}


class WeightsError(ValueError):
    """Raised for weights that cannot be fetched, or that do not fit the network."""


def find_weights(source: str | Path, filename: str = "model.safetensors") -> Path:
    """Returns a path, or that file of a folder or of a Hugging Face repository (cached first)."""
    path = Path(source).expanduser()
    path = path / filename if path.is_dir() else path
    if path.is_file():
        return path
    if path.suffix in (".safetensors", ".pt", ".pth", ".bin") or str(source).count("/") != 1:
        raise WeightsError(f"There is no weights file {path}.")
    import huggingface_hub as hub

    revision = REVISIONS.get(str(source), "main")
    file: Any = {"repo_id": str(source), "filename": filename, "revision": revision}
    try:
        cached = hub.try_to_load_from_cache(**file)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(**file))
    except Exception as error:  # The hub, its HTTP client and the disk each fail in their own way.
        raise WeightsError(
            f"The weights {source} could not be downloaded ({type(error).__name__}). On a machine "
            f"with a network, get model.safetensors and config.json from https://huggingface.co/"
            f"{source}/tree/{revision}, and give the first as the weights (--weights FILE)."
        ) from error


def hub_repository(weights: Path) -> str | None:
    """Returns the repository that a file in the Hugging Face cache came from, or else None."""
    cached = re.search(r"/models--([^/]+)/snapshots/[0-9a-f]{40}/[^/]+$", weights.as_posix())
    return cached[1].replace("--", "/") if cached else None


def find_beside(weights: Path, filename: str) -> Path | None:
    """Finds a file in the weights' folder or, if they are from the hub, in the same commit."""
    if (path := weights.with_name(filename)).is_file():
        return path
    if not (repository := hub_repository(weights)):
        return None
    import huggingface_hub as hub

    file: Any = {"repo_id": repository, "filename": filename, "revision": weights.parent.name}
    try:
        return Path(hub.hf_hub_download(**file, cache_dir=weights.parents[3]))
    except Exception:  # The file or the network is absent. A caller that needs it raises.
        return None


@contextlib.contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    """Opens a safetensors file, whose tensors are read as NumPy arrays."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        raise WeightsError(f"{path} is not a whole safetensors file: {error}") from error


def torch_name(path: Any, renames: Mapping[str, str]) -> str:
    """Returns a variable's name in the file. `path` starts with its Flax collection."""
    *layers, leaf = (key.key for key in path[1:])
    return renamed(".".join([*layers, _TORCH_LEAVES.get(leaf, leaf)]), renames)


def read_weights(
    path: Path,
    network: nn.Module,
    family: str,
    renames: Mapping[str, str],
    strict: bool,
    example: Any = None,
    ignored: tuple[str, ...] = (),
) -> Any:
    """Reads every variable of `network` from a safetensors file, as float32.

    Args:
        path: The file.
        network: The module whose variables are wanted.
        family: Its `model_type` in Transformers. The file may also have timm's names.
        renames: Regular expressions and their replacements, from our names to the file's.
        strict: Whether to raise if the file has tensors that the network lacks, or only warn.
        example: An input of the network, if it does not take images.
        ignored: Prefixes of tensors that are not read. A classifier's may always be left over.
    """
    example = jnp.zeros((1, 224, 224, 3)) if example is None else example
    shapes = jax.eval_shape(network.init, jax.random.key(0), example)
    mismatch = f"{path} is another network's weights"

    def read(variable: Any, expected: jax.ShapeDtypeStruct) -> Any:
        name = torch_name(variable, renames)
        if name not in tensors:
            raise WeightsError(f"{mismatch}: it has no {name}.")
        tensor = np.asarray(tensors[name], np.float32)
        if variable[-1].key == "kernel":  # [out, in, ...] → [..., in, out]
            tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
        if tensor.squeeze().shape != tuple(size for size in expected.shape if size != 1):
            raise WeightsError(f"{mismatch}: {name} has a different shape.{_SIZE_HINT}")
        return np.ascontiguousarray(tensor).reshape(expected.shape)

    with open_weights(path) as file:
        names = [name for name in file.keys() if not name.startswith(ignored)]  # noqa: SIM118
        tensors = in_our_names({name: file.get_tensor(name) for name in names}, family)
    variables, extra = jax.tree.map_with_path(read, shapes), set(tensors)
    extra -= {torch_name(variable, renames) for variable, _ in jax.tree.leaves_with_path(shapes)}
    if unused := sorted(name for name in extra if not _NOT_FEATURES.fullmatch(name)):
        problem = (
            f"{mismatch}, perhaps a deeper one's: this network has no place for {len(unused)} of "
            f"its tensors, such as {unused[0]}.{_SIZE_HINT}"
        )
        if strict:
            raise WeightsError(problem)
        warnings.warn(problem, stacklevel=3)
    return variables
