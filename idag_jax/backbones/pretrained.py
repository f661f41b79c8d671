"""Image backbones with published weights, and the input normalisation that each expects."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.clip import ClipImageTower
from idag_jax.backbones.configs import described_network, image_network_size, with_tuples
from idag_jax.backbones.convnext import ConvNeXt
from idag_jax.backbones.namings import VIT_RENAMES
from idag_jax.backbones.partial import split_variables, trains_in_part, with_frozen
from idag_jax.backbones.resnet import ResNet
from idag_jax.backbones.siglip import RENAMES, ImageTower
from idag_jax.backbones.vit import ViT
from idag_jax.backbones.weights import (
    WeightsError,
    find_weights,
    hub_repository,
    read_weights,
)

Colour = tuple[float, float, float]

_DETAILS = ("activation", "epsilon", "mean", "std")
_TEXT_TOWER = ("text_model.", "logit_", "text_projection.", "visual_projection.")


@dataclasses.dataclass(frozen=True)
class Published:
    """Describes a published network: where its weights are and how its inputs are normalised."""

    family: str
    """Its `model_type` in Transformers."""
    network: ResNet | ConvNeXt | ViT
    repository: str | None
    mean: Colour = (0.485, 0.456, 0.406)
    std: Colour = (0.229, 0.224, 0.225)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions and their replacements, which turn our layers' names into the file's."""


_DINOV2 = ViT(patch=14, grid=37, layer_scale=True)
_HALF = (0.5, 0.5, 0.5)
_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PUBLISHED = {
    "resnet18": Published("resnet", ResNet(), "timm/resnet18.a1_in1k"),
    "resnet50": Published("resnet", ResNet((3, 4, 6, 3), True), "timm/resnet50.a1_in1k"),
    "convnext-tiny": Published("convnext", ConvNeXt(), "timm/convnext_tiny.fb_in1k"),
    "dinov2-small": Published("dinov2", _DINOV2.clone(width=384, heads=6), "facebook/dinov2-small"),
    "dinov2-base": Published("dinov2", _DINOV2, "facebook/dinov2-base"),
    "vit-base": Published(
        "vit", ViT(epsilon=1e-12), "google/vit-base-patch16-224", _HALF, _HALF, VIT_RENAMES
    ),
    "clip-base": Published("clip", ClipImageTower(), None, *_CLIP_COLOURS, RENAMES),
    "siglip-base": Published(
        "siglip", ImageTower(), "google/siglip-base-patch16-224", _HALF, _HALF, RENAMES
    ),
}


def _apply(network: nn.Module, x: Array, train: bool) -> Array:
    return network(x, train)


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
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))
        if self.image_size and x.shape[1:3] != (self.image_size,) * 2:
            x = jax.image.resize(x, (x.shape[0], self.image_size, self.image_size, 3), "linear")
        x = (x - jnp.array(self.mean)) / jnp.array(self.std)
        is_partial = trains_in_part(self.network)
        if self.is_initializing() and (self.initial_variables or is_partial):
            variables = self.initial_variables() if self.initial_variables else {}
            if is_partial:
                variables = split_variables(self.network, variables, self.make_rng("params"), x)
            for collection, values in variables.items():
                self.put_variable(collection, "network", values)
        features = (with_frozen if is_partial else _apply)(self.network, x, train)
        return nn.Dropout(self.dropout, deterministic=not train)(features)


def _published(name: str) -> Published:
    if name not in PUBLISHED:
        raise ValueError(
            f"Unknown backbone {name!r}. Choices: {', '.join(PUBLISHED)}, or a name on the hub."
        )
    return PUBLISHED[name]


def default_weights(name: str) -> str:
    """Returns the repository of a backbone's default weights."""
    if not (repository := _published(name).repository):
        raise WeightsError(
            f"{name} has no default weights. Give a repository of the hub that has a "
            "model.safetensors, as the backbone or as its weights."
        )
    return repository


def backbone_of(source: str | Path) -> str:
    """Names the built-in backbone of the family that a repository or a folder holds."""
    family, size = described_network(find_weights(source, "config.json"))
    if not (names := [name for name, known in PUBLISHED.items() if known.family == family]):
        families = ", ".join(dict.fromkeys(known.family for known in PUBLISHED.values()))
        raise WeightsError(f"{source} is a model of the type {family}. These work: {families}.")

    def differences(name: str) -> int:
        fields = with_tuples(size).items()
        return sum(getattr(PUBLISHED[name].network, key, None) != value for key, value in fields)

    return min(names, key=differences)


def network_size(name: str, weights_path: str | Path | None) -> dict[str, Any]:
    """Reads a network's size from the config.json that comes with its weights.

    Store the result and pass it to `pretrained` if that file will not be available later.

    Args:
        name: A backbone of the same family, such as "dinov2-base" for DINOv2 large.
        weights_path: A safetensors file, its folder, a repository of the Hugging Face hub, or None.

    Returns:
        The network's fields, such as `width` and `depth`, and the inputs' `mean` and `std` if they
        are not the usual ones. It is empty if all are those of `name`, or if there is no
        config.json of this family.

    Raises:
        WeightsError: If the config describes layers that are not supported, such as SwiGLU.
    """
    published = _published(name)
    if weights_path is None:
        return {}
    path = find_weights(weights_path)
    if (repository := hub_repository(path)) and repository == published.repository:
        return {}
    size, network = image_network_size(path, published.family), published.network
    usual = {"mlp_width": getattr(network, "hidden_width", None)} | vars(published)
    changed = {key for key in size if usual.get(key, getattr(network, key, None)) != size[key]}
    return {key: size[key] for key in size if key in changed or (changed and key not in _DETAILS)}


def pretrained(
    name: str,
    *,
    weights: str | Path | None = "default",
    image_size: int | None = None,
    dropout: float = 0.0,
    freeze_statistics: bool = True,
    dtype: Any = None,
    strict: bool = True,
    size: Mapping[str, Any] | None = None,
    remat: bool = False,
    train_blocks: int = 0,
    lora_rank: int = 0,
) -> nn.Module:
    """Builds a ResNet, a ConvNeXt or a vision transformer whose `init` gives its published weights.

    Args:
        name: "resnet18", "resnet50", "convnext-tiny", "dinov2-small", "dinov2-base", "vit-base",
            "clip-base" or "siglip-base"; or a repository or a folder of one of these families, from
            timm or Transformers. The size is read from the config.json beside the weights.
        weights: A safetensors file, a repository of the Hugging Face hub, "default" for the
            network's own repository at a fixed revision, or None for random weights.
        image_size: If given, images of another size are resized to this.
        dropout: The dropout rate on the features.
        freeze_statistics: Whether a ResNet keeps its batch statistics while it trains.
        dtype: The type to compute in, such as `jnp.bfloat16`. Weights and features stay float32.
        strict: Whether to refuse a file with layers that the network lacks, or only warn of it.
        size: A result of `network_size`. If given, even empty, no config.json is read.
        remat: Whether to compute each block again in the backward pass, which saves memory.
        train_blocks: If above 0, only this many of the last blocks train, and the backward pass
            stops there. The other weights are in the collection "frozen", and not in "params".
        lora_rank: If above 0, a transformer's weights are all frozen, and adapters of this rank
            train on its queries and values (LoRA): in every block, or in the last `train_blocks`.

    Returns:
        A Flax module from images, [rows, height, width, 1 or 3] with values from 0 to 1, to
        [rows, features].

    Example:
        >>> backbone = idag_jax.backbones.pretrained("resnet18", weights=None)  # No download.
        >>> images = jnp.ones((2, 64, 64, 3))
        >>> jax.eval_shape(backbone.init_with_output, jax.random.key(0), images)[0].shape
        (2, 512)
    """
    if "/" in name:
        name, weights = backbone_of(name), name if weights == "default" else weights
    published = _published(name)
    if min(train_blocks, lora_rank) < 0 or (lora_rank and not isinstance(published.network, ViT)):
        raise ValueError("LoRA is for transformers, and neither it nor train_blocks is negative.")
    source = default_weights(name) if weights == "default" else weights
    path = None if source is None else find_weights(source)
    fields = with_tuples(network_size(name, path) if size is None else size)
    mean, std = fields.pop("mean", published.mean), fields.pop("std", published.std)
    network = published.network.clone(dtype=dtype, remat=remat, train_blocks=train_blocks, **fields)
    if isinstance(network, ResNet):
        network = network.clone(freeze_statistics=freeze_statistics)
    initial = None
    if path is not None:
        family, renames = published.family, published.renames
        variables = read_weights(path, network, family, renames, strict, ignored=_TEXT_TOWER)
        initial = lambda: jax.tree.map(jnp.asarray, variables)  # noqa: E731
    network = network.clone(lora_rank=lora_rank) if lora_rank else network
    return Pretrained(network, mean, std, image_size, dropout, initial)
