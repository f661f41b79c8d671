"""A network's family and size, from the architecture's name in timm's config.json."""

import re
from typing import Any

_RESNETS = {
    "18": ((2, 2, 2, 2), False),
    "34": ((3, 4, 6, 3), False),
    "50": ((3, 4, 6, 3), True),
    "101": ((3, 4, 23, 3), True),
    "152": ((3, 8, 36, 3), True),
}
# The third stage's blocks, the other stages' blocks, and the first stage's width.
_CONVNEXTS = {
    "atto": (6, 2, 40),
    "femto": (6, 2, 48),
    "pico": (6, 2, 64),
    "nano": (8, 2, 80),
    "tiny": (9, 3, 96),
    "small": (27, 3, 96),
    "base": (27, 3, 128),
    "large": (27, 3, 192),
    "xlarge": (27, 3, 256),
}
# The width, the depth and the heads.
_TRANSFORMERS = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_TRANSFORMER = re.compile(
    rf"(?:vit|deit)_({'|'.join(_TRANSFORMERS)})_patch(\d+)(?:_(dinov2|siglip|clip)(_quickgelu)?)?"
    r"(?:_(\d+))?"
)
_TANH_GELU = ("vit_base_patch32_siglip_256", "vit_large_patch16_siglip_512")
# Our names for the `model_args` with which a config may change a size.
_ARGUMENTS = {
    "layers": "blocks",
    "depths": "blocks",
    "dims": "widths",
    "embed_dim": "width",
    "depth": "depth",
    "num_heads": "heads",
    "patch_size": "patch",
    "img_size": "side",
    "mlp_ratio": "ratio",
}


def _named_size(name: str) -> tuple[str, dict[str, Any]]:
    if (match := re.fullmatch(r"resnet(\d+)", name)) and match[1] in _RESNETS:
        return "resnet", dict(zip(("blocks", "bottleneck"), _RESNETS[match[1]], strict=True))
    if name.removeprefix("convnext_") in _CONVNEXTS:
        third, others, width = _CONVNEXTS[name.removeprefix("convnext_")]
        widths = tuple(width << stage for stage in range(4))
        return "convnext", {"blocks": (others, others, third, others), "widths": widths}
    if not (match := _TRANSFORMER.fullmatch(name)):
        raise ValueError(f"timm's {name} is not supported.")
    size, patch, family, is_quick, side = match.groups()
    fields: dict[str, Any] = dict(
        zip(("width", "depth", "heads"), _TRANSFORMERS[size], strict=True)
    )
    activation = "quick_gelu" if is_quick else "gelu_pytorch_tanh" if name in _TANH_GELU else "gelu"
    fields |= {"patch": int(patch), "side": int(side or 518), "ratio": 4, "activation": activation}
    return family or "vit", fields | {"epsilon": 1e-5 if family == "clip" else 1e-6}


def timm_network(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the family, and the fields of its network with the inputs' `mean` and `std`."""
    family, fields = _named_size(config["architecture"])
    for key, value in config.get("model_args", {}).items():
        if _ARGUMENTS.get(key) not in fields:
            raise ValueError(f"timm's model_args with {key} are not supported.")
        fields[_ARGUMENTS[key]] = value
    if "patch" in fields:
        if (pool := config.get("global_pool", "token")) not in ("token", "map"):
            raise ValueError(f"A transformer with global_pool {pool!r} is not supported.")
        fields["grid"] = fields.pop("side") // fields["patch"]
        fields["mlp_width"] = int(fields["width"] * fields.pop("ratio"))
    inputs = config.get("pretrained_cfg", {})
    return family, fields | {key: inputs[key] for key in ("mean", "std") if key in inputs}
