"""Image backbones with published weights, and the input normalisation that each expects."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.resnet import ResNet
from idag_jax.backbones.siglip import RENAMES, ImageTower
from idag_jax.backbones.sizes import image_network_size
from idag_jax.backbones.vit import ViT
from idag_jax.backbones.weights import find_weights, hub_repository, read_weights

Colour = tuple[float, float, float]


@dataclasses.dataclass(frozen=True)
class Published:
    """Describes a published network: where its weights are and how its inputs are normalised."""

    network: ResNet | ViT
    repository: str
    mean: Colour = (0.485, 0.456, 0.406)
    std: Colour = (0.229, 0.224, 0.225)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions and their replacements, which turn our layers' names into the file's."""
    family: str | None = None
    """A transformer's `model_type` in config.json."""


_DINOV2 = ViT(patch=14, grid=37, layer_scale=True)
_HALF = (0.5, 0.5, 0.5)
_VIT_RENAMES = {
    "^": "vit.",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
PUBLISHED = {
    "resnet18": Published(ResNet(), "timm/resnet18.a1_in1k"),
    "resnet50": Published(ResNet((3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k"),
    "dinov2-small": Published(
        _DINOV2.clone(width=384, heads=6), "facebook/dinov2-small", family="dinov2"
    ),
    "dinov2-base": Published(_DINOV2, "facebook/dinov2-base", family="dinov2"),
    "vit-base": Published(
        ViT(epsilon=1e-12), "google/vit-base-patch16-224", _HALF, _HALF, _VIT_RENAMES, "vit"
    ),
    "siglip-base": Published(
        ImageTower(), "google/siglip-base-patch16-224", _HALF, _HALF, RENAMES, "siglip"
    ),
}


class Pretrained(nn.Module):
    """Resizes and normalises grey or RGB pixels in [0, 1], and applies a network to them.

    `init` returns the published weights, even when this module is nested in another.
    """

    network: nn.Module
    mean: Colour
    std: Colour
    image_size: int | None
    dropout: float
    initial_variables: Callable[[], Any] | None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Float[Array, "rows features"]:
        if x.ndim != 4 or x.shape[-1] not in (1, 3):
            raise ValueError(f"This backbone takes grey or RGB images, not shape {x.shape[1:]}.")
        if self.is_initializing() and self.initial_variables:
            for collection, variables in self.initial_variables().items():
                self.put_variable(collection, "network", variables)
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))
        if self.image_size and x.shape[1:3] != (self.image_size,) * 2:
            x = jax.image.resize(x, (x.shape[0], self.image_size, self.image_size, 3), "linear")
        features = self.network((x - jnp.array(self.mean)) / jnp.array(self.std), train)
        return nn.Dropout(self.dropout, deterministic=not train)(features)


def _published(name: str) -> Published:
    if name not in PUBLISHED:
        raise ValueError(f"Unknown backbone {name!r}. Choices: {', '.join(PUBLISHED)}.")
    return PUBLISHED[name]


def network_size(name: str, weights_path: str | Path | None) -> dict[str, int]:
    """Reads a transformer's size from the config.json that comes with its weights.

    Store the result and pass it to `pretrained` if that file will not be available later.

    Args:
        name: A backbone of the same family, such as "dinov2-base" for DINOv2 large.
        weights_path: A safetensors file, its folder, a repository of the Hugging Face hub, or None.

    Returns:
        `width`, `depth`, `heads`, `mlp_width`, `patch` and `grid` (patches to a side). It is empty
        if the size is that of `name`, if there is no config.json of this family, and for a ResNet.

    Raises:
        WeightsError: If the config describes layers that are not supported, such as SwiGLU.
    """
    published = _published(name)
    if weights_path is None or published.family is None:
        return {}
    path = find_weights(weights_path)
    if hub_repository(path) == published.repository:
        return {}
    size = image_network_size(path, published.family)
    default = {key: getattr(published.network, key) or 4 * published.network.width for key in size}
    return {} if size == default else size


def pretrained(
    name: str,
    *,
    weights: str | Path | None = "default",
    image_size: int | None = None,
    dropout: float = 0.0,
    freeze_statistics: bool = True,
    dtype: Any = None,
    strict: bool = True,
    size: Mapping[str, int] | None = None,
    remat: bool = False,
) -> nn.Module:
    """Builds a ResNet or a vision transformer whose `init` gives its published weights.

    Args:
        name: "resnet18", "resnet50", "dinov2-small", "dinov2-base", "vit-base" or "siglip-base".
            A transformer's size is read from the config.json beside its weights.
        weights: A safetensors file, a repository of the Hugging Face hub, "default" for the
            network's own repository at a fixed revision, or None for random weights.
        image_size: If given, images of another size are resized to this.
        dropout: The dropout rate on the features.
        freeze_statistics: Whether a ResNet keeps its batch statistics while it trains.
        dtype: The type to compute in, such as `jnp.bfloat16`. Weights and features stay float32.
        strict: Whether to refuse a file with layers that the network lacks, or only warn of it.
        size: A result of `network_size`. If given, even empty, no config.json is read.
        remat: Whether to compute each block again in the backward pass, which saves memory.

    Returns:
        A Flax module from images, [rows, height, width, 1 or 3] with values from 0 to 1, to
        [rows, features].

    Example:
        >>> backbone = idag_jax.backbones.pretrained("resnet18", weights=None)  # No download.
        >>> images = jnp.ones((2, 64, 64, 3))
        >>> jax.eval_shape(backbone.init_with_output, jax.random.key(0), images)[0].shape
        (2, 512)
    """
    published = _published(name)
    source = published.repository if weights == "default" else weights
    path = None if source is None else find_weights(source)
    fields: Mapping[str, Any] = network_size(name, path) if size is None else size
    network = published.network.clone(dtype=dtype, remat=remat, **fields)
    if isinstance(network, ResNet):
        network = network.clone(freeze_statistics=freeze_statistics)
    initial = None
    if path is not None:
        text_tower = ("text_model.", "logit_") if published.family == "siglip" else ()
        variables = read_weights(path, network, published.renames, strict, ignored=text_tower)
        initial = lambda: jax.tree.map(jnp.asarray, variables)  # noqa: E731
    return Pretrained(network, published.mean, published.std, image_size, dropout, initial)
