"""A network's family and size, from the config.json that timm or Transformers saves."""

import json
from pathlib import Path
from typing import Any

from idag_jax.backbones.timm_configs import timm_network
from idag_jax.backbones.vit import ACTIVATIONS
from idag_jax.backbones.weights import WeightsError, find_beside

Size = dict[str, Any]
"""Fields of a network, and the `mean` and `std` by which its inputs are normalised."""

# Transformers' defaults, which a config.json may leave out.
_SIZES = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "mlp_ratio": 4,
    "image_size": 224,
    "patch_size": 16,
    "vocab_size": 32000,
    "max_position_embeddings": 64,
}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "vit": {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    "dinov2": {"hidden_act": "gelu", "layer_norm_eps": 1e-6},
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "clip": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
}
# Our name for each field of `Encoder`, and Transformers' name.
_ENCODER_KEYS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "activation": "hidden_act",
    "epsilon": "layer_norm_eps",
}


def read_config(path: Path | None) -> dict[str, Any]:
    """Reads a JSON file of settings, or returns none for no path."""
    try:
        config = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise WeightsError(f"{path} cannot be read as JSON: {error}") from error
    return config if isinstance(config, dict) else {}


def _require(settings: dict[str, Any], **supported: Any) -> None:
    for key, value in (supported | {"num_channels": 3}).items():
        if settings.get(key, value) != value:
            raise ValueError(f"It sets {key} to {settings[key]}. Only {value} works.")


def _tower(config: dict[str, Any], family: str, tower: str) -> dict[str, Any]:
    """Checks one transformer's settings, and fills in those that are left out."""
    settings = _SIZES | _TRANSFORMERS[family] | (config.get(f"{tower}_config") or config)
    if settings.get("use_swiglu_ffn"):
        raise ValueError(
            "It describes a network with SwiGLU layers, as DINOv2 giant has. They are not "
            "supported; DINOv2 small, base and large are."
        )
    _require(settings, qkv_bias=True)
    if settings["hidden_act"] not in ACTIVATIONS:
        raise ValueError(f"It sets hidden_act to {settings['hidden_act']}. Only a GELU works.")
    for key in _SIZES:
        kind = (int, float) if key == "mlp_ratio" else int
        if not isinstance(settings[key], kind) or settings[key] <= 0:
            raise ValueError(f"It sets {key} to {settings[key]!r}, which is not a size.")
    if settings["hidden_size"] % settings["num_attention_heads"]:
        raise ValueError("num_attention_heads does not divide hidden_size.")
    if family == "dinov2":
        settings["intermediate_size"] = int(settings["hidden_size"] * settings["mlp_ratio"])
    return settings


def _transformers_network(config: dict[str, Any]) -> tuple[str, Size]:
    family = str(config.get("model_type")).removesuffix("_vision_model")
    if family == "resnet":
        unmoved = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
        _require(config, hidden_act="relu", **unmoved)
        is_bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
        widths = config.get("hidden_sizes", (256, 512, 1024, 2048))
        return family, {
            "blocks": config.get("depths", (3, 4, 6, 3)),
            "bottleneck": is_bottleneck,
            "width": config.get("embedding_size", 64),
            "widths": [width // 4 if is_bottleneck else width for width in widths],
        }
    if family == "convnext":
        _require(config, hidden_act="gelu", patch_size=4)
        return family, {
            "blocks": config.get("depths", (3, 3, 9, 3)),
            "widths": config.get("hidden_sizes", (96, 192, 384, 768)),
            "last_epsilon": config.get("layer_norm_eps", 1e-12),
        }
    if family not in _TRANSFORMERS:
        return family, {}
    settings = _tower(config, family, "vision")
    size = {ours: settings[key] for ours, key in (_ENCODER_KEYS | {"patch": "patch_size"}).items()}
    return family, size | {"grid": settings["image_size"] // size["patch"]}


def described_network(path: Path | None) -> tuple[str, Size]:
    """Returns the family and the size in a config.json. The size is empty for an unknown family."""
    config = read_config(path)
    try:
        return timm_network(config) if "architecture" in config else _transformers_network(config)
    except (TypeError, ValueError) as error:
        raise WeightsError(f"{path} cannot be used. {error}") from error


def image_network_size(weights: Path, family: str) -> Size:
    """Returns the size that comes with these weights, or none without a config of this `family`."""
    described, size = described_network(find_beside(weights, "config.json"))
    if described != family:
        return {}
    if "mean" not in size:
        inputs = read_config(find_beside(weights, "preprocessor_config.json"))
        size |= {key: inputs[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in inputs}
    return with_tuples(size)


def with_tuples(size: Any) -> Size:
    """Turns JSON's lists into tuples, which a Flax module can hash."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in dict(size).items()}


def text_network_size(weights: Path) -> Size:
    """Returns the size fields of a `TextTower`, or an empty dict without a SigLIP config."""
    config = read_config(path := find_beside(weights, "config.json"))
    if config.get("model_type") not in ("siglip", "siglip_text_model"):
        return {}
    try:
        settings = _tower(config, "siglip", "text")
    except ValueError as error:
        raise WeightsError(f"{path} cannot be used. {error}") from error
    keys = _ENCODER_KEYS | {"vocabulary": "vocab_size", "length": "max_position_embeddings"}
    size = {ours: settings[key] for ours, key in keys.items()}
    return size | {"features": settings.get("projection_size") or size["width"]}
