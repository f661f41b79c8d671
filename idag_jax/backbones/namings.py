"""Translates the names of a file's tensors between timm's layout and that of Transformers.

Our convolutional networks have timm's names, and our transformers have those of Transformers.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Tensors = Mapping[str, Any]
Rules = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Regular expressions and their replacements, applied in turn."""

_RESNET: Rules = {
    r"^(resnet\.)?embedder\.embedder\.": "layer.0.",
    r"^(?:resnet\.)?encoder\.stages\.(\d+)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    "shortcut.convolution": "downsample.0",
    "shortcut.normalization": "downsample.1",
    "^classifier.1": "fc",
}
_CONVNEXT: Rules = {
    r"^(convnext\.)?(encoder\.)?": "",
    "^embeddings.patch_embeddings": "stem.0",
    "^embeddings.layernorm": "stem.1",
    "^layernorm": "head.norm",
    "layernorm": "norm",
    "downsampling_layer": "downsample",
    "layers": "blocks",
    "dwconv": "conv_dw",
    "pwconv": "mlp.fc",
    "layer_scale_parameter": "gamma",
}
_DINOV2: Rules = {
    "^cls_token": "embeddings.cls_token",
    "^mask_token": "embeddings.mask_token",
    "^pos_embed": "embeddings.position_embeddings",
    "^patch_embed.proj": "embeddings.patch_embeddings.projection",
    "^blocks": "encoder.layer",
    "attn.proj": "attention.output.dense",
    "attn.(query|key|value)": r"attention.attention.\1",
    r"ls(\d).gamma": r"layer_scale\1.lambda1",
    r"^norm\.": "layernorm.",
}
_VISION_MODEL: Rules = {
    "^cls_token": "embeddings.class_embedding",
    "^pos_embed": "embeddings.position_embedding.weight",
    "^patch_embed.proj": "embeddings.patch_embedding",
    "^norm_pre": "pre_layrnorm",
    "^blocks": "encoder.layers",
    r"norm(\d)": r"layer_norm\1",
    r"attn\.proj": "self_attn.out_proj",
    r"attn\.(q)uery|attn\.(k)ey|attn\.(v)alue": r"self_attn.\1\2\3_proj",
    r"^norm\.": "post_layernorm.",
    r"^head\.": "classifier.",
    "^attn_pool.latent": "head.probe",
    "^attn_pool.proj": "head.attention.out_proj",
    "^attn_pool.norm": "head.layernorm",
    "^attn_pool": "head",
}
_IN_TOWER: Rules = {
    r"^(?=(embeddings|encoder|pre_layrnorm|post_layernorm|head)\.)": "vision_model."
}
VIT_RENAMES = {
    r"^(?=(embeddings|encoder|layernorm|pooler)\.)": "vit.",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
"""From DINOv2's names to ViT's."""


def renamed(name: str, rules: Rules) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _unfused(tensors: Tensors) -> Tensors:
    """Splits timm's fused attention layers, and joins those of its pooling head."""
    result = {}
    for name, tensor in tensors.items():
        if ".qkv." in name:
            for role, part in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
                result[name.replace("qkv", role)] = part
        elif match := re.fullmatch(r"attn_pool\.kv\.(\w+)", name):
            query = tensors[f"attn_pool.q.{match[1]}"]
            result[f"attn_pool.attention.in_proj_{match[1]}"] = np.concatenate([query, tensor])
        elif not name.startswith("attn_pool.q."):
            result[name] = tensor
    return result


def in_our_names(tensors: Tensors, family: str) -> Tensors:
    """Returns a file's tensors under the names that we read for this family."""
    rules: list[Rules]
    if family == "resnet":
        rules = [_RESNET]
    elif family == "convnext":
        rules = [_CONVNEXT]
    else:
        is_timm, is_tower = "pos_embed" in tensors, family in ("clip", "siglip")
        rules = [_VISION_MODEL if is_tower else _DINOV2] * is_timm
        rules += [_IN_TOWER if is_tower else VIT_RENAMES if family == "vit" else {r"^dinov2\.": ""}]
        tensors = _unfused(tensors) if is_timm else tensors
    for table in rules:
        tensors = {renamed(name, table): tensor for name, tensor in tensors.items()}
    return tensors
