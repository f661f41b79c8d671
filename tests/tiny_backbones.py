"""The published architectures at a tiny size, with made-up weights in PyTorch's layout."""

import zlib

import jax
import numpy as np
from safetensors.numpy import save_file

from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.backbones.weights import torch_name

TINY = {
    "resnet18": PUBLISHED["resnet18"].network.clone(blocks=(1, 1), width=4),
    "resnet50": PUBLISHED["resnet50"].network.clone(blocks=(2, 1), width=4),
    "dinov2-small": PUBLISHED["dinov2-small"].network.clone(width=12, depth=2, grid=5),
    "vit-base": PUBLISHED["vit-base"].network.clone(width=24, depth=2, grid=4),
}


def write_tiny_weights(name, path):
    shapes = jax.eval_shape(TINY[name].init, jax.random.key(0), np.zeros((1, 64, 64, 3), "f"))
    tensors = {}
    for variable, leaf in jax.tree.leaves_with_path(shapes):
        key, kind = torch_name(variable, PUBLISHED[name].renames), variable[-1].key
        values = np.sin(np.arange(leaf.size) ** 1.5 + zlib.crc32(key.encode()) % 100)
        if kind == "kernel":
            *window, inputs, outputs = leaf.shape
            values = values.reshape(outputs, inputs, *window) * np.sqrt(4 * outputs / leaf.size)
        else:
            values = values.reshape(leaf.shape) * 0.3 + (kind in ("scale", "var"))
        tensors[key] = values.astype(np.float32)
    save_file(tensors, path)
    return path


def pattern(size):
    """A picture with edges and colours, given by a formula."""
    row, column, channel = np.ogrid[:size, :size, :3]
    waves = np.sin(row * (channel + 1) / 7) * np.cos(column / (3 + channel)) + (row > column)
    return ((waves[None] + 1) / 3).astype(np.float32)
