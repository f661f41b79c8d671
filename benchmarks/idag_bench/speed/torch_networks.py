"""Our backbones in plain PyTorch, as functions of weights that have Flax's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from idag_bench.speed.step_cases import Weights
from idag_bench.speed.timing import time_network

Tensor = Any
Params = dict[str, Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def as_params(weights: Weights) -> Params:
    """Moves weights to the device, and puts convolutions' kernels in PyTorch's layout."""
    p = {name: torch.from_numpy(array).to(DEVICE) for name, array in weights.items()}
    for name in (name for name in p if p[name].ndim == 4):
        p[name] = p[name].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return p


def linear(p: Params, name: str, x: Tensor) -> Tensor:
    return F.linear(x, p[f"{name}.kernel"].T, p[f"{name}.bias"])


def _normalised(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    return ((x - x.new_tensor(mean)) / x.new_tensor(std)).permute(0, 3, 1, 2)


def _mlp(p: Params, x: Tensor) -> Tensor:
    return F.relu(linear(p, "Dense_1", F.relu(linear(p, "Dense_0", x.flatten(1)))))


def _convnet(p: Params, x: Tensor) -> Tensor:
    x, norm = x.permute(0, 3, 1, 2), (p["InstanceNorm_0.scale"], p["InstanceNorm_0.bias"])
    for layer in range(4):
        x = F.conv2d(x, p[f"Conv_{layer}.kernel"], p.get(f"Conv_{layer}.bias"))
        if layer == 0:  # One group per channel is the instance norm, and keeps the channels last.
            x = F.group_norm(x, x.shape[1], *norm, 1e-6)
        x = F.relu(F.max_pool2d(x, 2) if layer in (0, 2) else x)
    return x.mean((2, 3))


def _resnet(p: Params, x: Tensor) -> Tensor:
    def layer(x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        kernel = p[f"{conv}.kernel"]
        x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return F.batch_norm(x, *(p[f"{norm}.{part}"] for part in ("mean", "var", "scale", "bias")))

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for block in sorted({name.partition(".conv")[0] for name in p if ".conv" in name}):
        has_shortcut = f"{block}.downsample.0.kernel" in p
        stride = 2 if has_shortcut and block != "layer1.0" else 1
        *strides, _ = (1, stride, 1) if f"{block}.conv3.kernel" in p else (stride, 1)
        y, last = x, len(strides) + 1
        for i, layer_stride in enumerate(strides, 1):
            y = layer(y, f"{block}.conv{i}", f"{block}.bn{i}", layer_stride).relu_()
        if has_shortcut:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layer(y, f"{block}.conv{last}", f"{block}.bn{last}", 1).add_(x).relu_()
    return x.mean((2, 3))


def _norm(p: Params, name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], p[f"{name}.scale"], p[f"{name}.bias"], 1e-6)


def _attend(heads: int, *parts: Tensor) -> Tensor:
    by_head = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)


def _feed_forward(p: Params, name: str, x: Tensor, gelu: str) -> Tensor:
    x = linear(p, f"{name}.fc1", x)
    x = x * (1.702 * x).sigmoid_() if gelu == "quick" else F.gelu(x, approximate=gelu)
    return linear(p, f"{name}.fc2", x)


def _convnext(p: Params, x: Tensor) -> Tensor:
    def conv(name: str, x: Tensor, **options: int) -> Tensor:
        """Takes and returns the channels last."""
        kernel, bias = p[f"{name}.kernel"], p[f"{name}.bias"]
        return F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, **options).permute(0, 2, 3, 1)

    x = _norm(p, "stem.1", conv("stem.0", x.permute(0, 2, 3, 1), stride=4))
    for block in sorted(name.removesuffix(".gamma") for name in p if name.endswith(".gamma")):
        if f"{(down := block.replace('blocks.0', 'downsample'))}.1.bias" in p:
            x = conv(f"{down}.1", _norm(p, f"{down}.0", x), stride=2)
        y = _norm(p, f"{block}.norm", conv(f"{block}.conv_dw", x, padding=3, groups=x.shape[-1]))
        x = _feed_forward(p, f"{block}.mlp", y, "none").mul_(p[f"{block}.gamma"]).add_(x)
    return _norm(p, "head.norm", x.mean((1, 2)))


def _blocks(p: Params, prefix: str, x: Tensor, heads: int, gelu: str) -> Tensor:
    def scaled(y: Tensor, name: str) -> Tensor:
        return y.mul_(p[name]) if name in p else y

    for name in (f"{prefix}.{i}" for i in range(sum(".norm1.scale" in name for name in p))):
        y = _norm(p, f"{name}.norm1", x)
        roles = (f"{name}.attention.attention.{role}" for role in ("query", "key", "value"))
        y = _attend(heads, *(linear(p, role, y) for role in roles))
        y = linear(p, f"{name}.attention.output.dense", y)
        x = scaled(y, f"{name}.layer_scale1.lambda1").add_(x)
        y = _feed_forward(p, f"{name}.mlp", _norm(p, f"{name}.norm2", x), gelu)
        x = scaled(y, f"{name}.layer_scale2.lambda1").add_(x)
    return x


def _tokens(p: Params, name: str, x: Tensor, positions: Tensor) -> Tensor:
    kernel = p[f"{name}.kernel"]
    x = F.conv2d(x, kernel, p.get(f"{name}.bias"), kernel.shape[-1])
    grid = positions.T.unflatten(1, (round(len(positions) ** 0.5), -1))[None]
    return (x + F.interpolate(grid, x.shape[2:], mode="bicubic")).flatten(2).mT


def _vit(p: Params, x: Tensor, heads: int) -> Tensor:
    positions = p["embeddings.position_embeddings"][0]
    x = _tokens(p, "embeddings.patch_embeddings.projection", x, positions[1:])
    x = torch.cat([(p["embeddings.cls_token"] + positions[0]).expand(len(x), 1, -1), x], 1)
    return _norm(p, "layernorm", _blocks(p, "encoder.layer", x, heads, "none")[:, 0])


def _clip(p: Params, x: Tensor, heads: int) -> Tensor:
    p = {name.removeprefix("vision_model."): value for name, value in p.items()}
    positions = p["embeddings.position_embedding.weight"]
    x = _tokens(p, "embeddings.patch_embedding", x, positions[1:])
    x = torch.cat([(p["embeddings.class_embedding"] + positions[0]).expand(len(x), 1, -1), x], 1)
    x = _blocks(p, "encoder.layers", _norm(p, "pre_layrnorm", x), heads, "quick")
    return _norm(p, "post_layernorm", x[:, 0])


def _siglip(p: Params, x: Tensor, heads: int) -> Tensor:
    p = {name.removeprefix("vision_model."): value for name, value in p.items()}
    x = _tokens(p, "embeddings.patch_embedding", x, p["embeddings.position_embedding.weight"])
    x = _norm(p, "post_layernorm", _blocks(p, "encoder.layers", x, heads, "tanh"))
    thirds = (p[f"head.attention.in_proj_{part}"].chunk(3) for part in ("weight", "bias"))
    parts = map(F.linear, (p["head.probe"].expand(len(x), 1, -1), x, x), *thirds)
    x = linear(p, "head.attention.out_proj", _attend(heads, *parts)[:, 0])
    return x + _feed_forward(p, "head.mlp", _norm(p, "head.layernorm", x), "tanh")


def _resnet18(p: Params, x: Tensor) -> Tensor:
    return _resnet(p, _normalised(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


BACKBONES = {"mlp": _mlp, "convnet": _convnet, "resnet18": _resnet18}


def time_features(batches: list[Any], network: dict[str, Any], repeats: int) -> tuple[Any, float]:
    """Returns a published network's features of the batches, and the median milliseconds."""
    p, family = as_params(network["weights"]), network["family"]

    @torch.inference_mode()
    def features(images: Any) -> Any:
        x = _normalised(torch.from_numpy(images).to(DEVICE), network["mean"], network["std"])
        if convolutional := {"resnet": _resnet, "convnext": _convnext}.get(family):
            return convolutional(p, x).cpu().numpy()
        transformer = {"siglip": _siglip, "clip": _clip}.get(family, _vit)
        return transformer(p, x, network["heads"]).cpu().numpy()

    result, _, median = time_network(lambda: np.concatenate(list(map(features, batches))), repeats)
    return result, median
