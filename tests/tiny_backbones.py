"""The published architectures at a tiny size, with made-up weights in PyTorch's layout."""

import json
import string
import zlib

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.backbones.siglip import TextTower
from idag_jax.backbones.weights import WeightsError, find_weights, torch_name

TINY = {
    "resnet18": PUBLISHED["resnet18"].network.clone(blocks=(1, 1), width=4),
    "resnet50": PUBLISHED["resnet50"].network.clone(blocks=(2, 1), width=4),
    "convnext-tiny": PUBLISHED["convnext-tiny"].network.clone(blocks=(1, 2), widths=(4, 8)),
    "clip-base": PUBLISHED["clip-base"].network.clone(width=16, depth=2, heads=2, grid=2),
    "dinov2-small": PUBLISHED["dinov2-small"].network.clone(width=12, depth=2, grid=5),
    "vit-base": PUBLISHED["vit-base"].network.clone(width=24, depth=2, grid=4),
    "dinov2-base": PUBLISHED["dinov2-base"].network.clone(width=16, depth=2, heads=2, grid=5),
    "siglip-base": PUBLISHED["siglip-base"].network.clone(
        width=16, depth=2, heads=2, grid=4, mlp_width=24
    ),
}
_LETTERS = "▁" + string.ascii_lowercase + string.digits
# Letters and their pairs, so that any English text of up to 100 letters can be read.
PIECES = ["<pad>", "</s>", "<unk>", *_LETTERS, *(a + b for a in _LETTERS for b in _LETTERS[1:])]
TINY_TEXT = TextTower(width=16, depth=2, heads=4, mlp_width=20, vocabulary=len(PIECES), features=16)


def _tensors(name, network, example):
    shapes = jax.eval_shape(network.init, jax.random.key(0), example)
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
    return tensors


def _write_tokenizer(path):
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"id": "</s>", "type_id": 0}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, {"SpecialToken": end}],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "model": {
            "type": "Unigram",
            "unk_id": 2,
            "vocab": [[piece, -1 - index / 4096] for index, piece in enumerate(PIECES)],
        },
    }
    path.write_text(json.dumps(tokenizer))


def _encoder_config(network):
    return {
        "hidden_size": network.width,
        "num_hidden_layers": network.depth,
        "num_attention_heads": network.heads,
        "intermediate_size": network.hidden_width,
    }


def write_tiny_config(name, folder):
    """Writes the config.json that transformers would save for a tiny transformer."""
    network, family = TINY[name], PUBLISHED[name].family
    config = _encoder_config(network)
    config |= {"patch_size": network.patch, "image_size": network.grid * network.patch}
    if family == "dinov2":
        config["mlp_ratio"] = config.pop("intermediate_size") // network.width
    if family == "siglip":
        text = _encoder_config(TINY_TEXT) | {"vocab_size": TINY_TEXT.vocabulary}
        config = {"vision_config": config, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))


def write_tiny_weights(name, path):
    """Writes made-up weights. SigLIP also gets a text tower, config.json and tokenizer.json."""
    tensors = _tensors(name, TINY[name], np.zeros((1, 64, 64, 3), "f"))
    if PUBLISHED[name].family == "siglip":
        tensors |= _tensors(name, TINY_TEXT, np.zeros((1, TINY_TEXT.length), int))
        tensors |= {"logit_scale": np.log([10], dtype="f"), "logit_bias": np.float32([-10])}
        write_tiny_config(name, path.parent)
        _write_tokenizer(path.with_name("tokenizer.json"))
    save_file(tensors, path)
    return path


def published_weights_or_skip(name):
    """Returns the real weights' file. Only its absence skips: a file that does not load fails."""
    try:
        return find_weights(PUBLISHED[name].repository)
    except WeightsError:
        pytest.skip(f"needs {PUBLISHED[name].repository} in the Hugging Face cache")


def pattern(size):
    """Returns a batch of one deterministic image, with edges and colours."""
    row, column, channel = np.ogrid[:size, :size, :3]
    waves = np.sin(row * (channel + 1) / 7) * np.cos(column / (3 + channel)) + (row > column)
    return ((waves[None] + 1) / 3).astype(np.float32)
