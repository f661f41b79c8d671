"""A transformer's size, from the config.json that transformers saves beside its weights."""

import json
from pathlib import Path
from typing import Any

from idag_jax.backbones.weights import WeightsError, find_beside

# transformers' defaults, which a config.json may leave out.
_DEFAULTS = {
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
# Our name for each field of `Encoder`, and transformers' name.
_ENCODER_KEYS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}


def _read_config(weights: Path, family: str, tower: str) -> dict[str, Any] | None:
    """Reads and checks one tower's settings. Returns None without a config of this `family`."""
    path = find_beside(weights, "config.json")
    if path is None:
        return None
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WeightsError(f"{path} cannot be read as JSON: {error}") from error
    model_types = (family, f"{family}_{tower}_model")
    if not isinstance(config, dict) or config.get("model_type") not in model_types:
        return None
    settings = _DEFAULTS | (config.get(f"{tower}_config") or config)
    if settings.get("use_swiglu_ffn"):
        raise WeightsError(
            f"{path} describes a network with SwiGLU layers, as DINOv2 giant has. "
            "They are not supported; DINOv2 small, base and large are."
        )
    activation = "gelu_pytorch_tanh" if family == "siglip" else "gelu"
    for key, supported in {"hidden_act": activation, "qkv_bias": True, "num_channels": 3}.items():
        if settings.get(key, supported) != supported:
            raise WeightsError(f"{path} sets {key} to {settings[key]}. Only {supported} works.")
    for key in _DEFAULTS:
        kind = (int, float) if key == "mlp_ratio" else int
        if not isinstance(settings[key], kind) or settings[key] <= 0:
            raise WeightsError(f"{path} sets {key} to {settings[key]!r}, which is not a size.")
    if settings["hidden_size"] % settings["num_attention_heads"]:
        raise WeightsError(f"In {path}, num_attention_heads does not divide hidden_size.")
    if family == "dinov2":
        settings["intermediate_size"] = int(settings["hidden_size"] * settings["mlp_ratio"])
    return settings


def image_network_size(weights: Path, family: str) -> dict[str, int]:
    """Returns the size fields of a `ViT`, or an empty dict without a config of this `family`."""
    if not (settings := _read_config(weights, family, "vision")):
        return {}
    size = {ours: settings[key] for ours, key in (_ENCODER_KEYS | {"patch": "patch_size"}).items()}
    return size | {"grid": settings["image_size"] // size["patch"]}


def text_network_size(weights: Path) -> dict[str, int]:
    """Returns the size fields of a `TextTower`, or an empty dict without a SigLIP config."""
    if not (settings := _read_config(weights, "siglip", "text")):
        return {}
    keys = _ENCODER_KEYS | {"vocabulary": "vocab_size", "length": "max_position_embeddings"}
    size = {ours: settings[key] for ours, key in keys.items()}
    return size | {"features": settings.get("projection_size") or size["width"]}
