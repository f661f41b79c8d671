"""The other library's names and configs, without PyTorch. test_against_pytorch.py runs both."""

import json

import numpy as np
import pytest

from idag_jax.backbones.namings import in_our_names
from idag_jax.backbones.pretrained import backbone_of, network_size, pretrained
from idag_jax.backbones.weights import WeightsError


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [
        ("resnet", "resnet.embedder.embedder.normalization.bias", "bn1.bias"),
        (
            "resnet",
            "encoder.stages.2.layers.11.layer.2.convolution.weight",
            "layer3.11.conv3.weight",
        ),
        (
            "resnet",
            "encoder.stages.1.layers.0.shortcut.normalization.bias",
            "layer2.0.downsample.1.bias",
        ),
        (
            "convnext",
            "convnext.encoder.stages.0.layers.2.pwconv2.bias",
            "stages.0.blocks.2.mlp.fc2.bias",
        ),
        ("convnext", "layernorm.bias", "head.norm.bias"),
        ("dinov2", "blocks.3.ls2.gamma", "encoder.layer.3.layer_scale2.lambda1"),
        ("vit", "blocks.3.mlp.fc1.bias", "vit.encoder.layer.3.intermediate.dense.bias"),
        ("clip", "norm_pre.bias", "vision_model.pre_layrnorm.bias"),
        ("siglip", "attn_pool.latent", "vision_model.head.probe"),
    ],
)
def test_a_name_is_translated_and_ours_is_left_alone(family, theirs, ours):
    assert in_our_names({theirs: 7, "pos_embed": 0}, family)[ours] == 7
    assert in_our_names({ours: 7}, family) == {ours: 7}


def test_fused_attention_is_split_in_order():
    tensors = in_our_names({"blocks.0.attn.qkv.bias": np.arange(6), "pos_embed": 0}, "clip")
    parts = [tensors[f"vision_model.encoder.layers.0.self_attn.{p}_proj.bias"] for p in "qkv"]
    assert np.array(parts).tolist() == [[0, 1], [2, 3], [4, 5]]


def saved(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return folder


@pytest.mark.parametrize(
    ("config", "name", "size"),
    [
        ({"architecture": "resnet101"}, "resnet50", {"blocks": (3, 4, 23, 3)}),
        ({"architecture": "convnext_base"}, "convnext-tiny", {"widths": (128, 256, 512, 1024)}),
        ({"architecture": "vit_large_patch14_dinov2"}, "dinov2-small", {"depth": 24, "grid": 37}),
        ({"architecture": "vit_base_patch16_clip_224"}, "clip-base", {"activation": "gelu"}),
        ({"model_type": "resnet", "layer_type": "basic"}, "resnet18", {"bottleneck": False}),
        ({"model_type": "clip", "vision_config": {"patch_size": 14}}, "clip-base", {"grid": 16}),
    ],
)
def test_a_config_gives_the_family_and_the_size(tmp_path, config, name, size):
    assert backbone_of(saved(tmp_path, **config))[:4] == name[:4]
    assert network_size(name, tmp_path).items() >= size.items()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetaa50"}, "resnetaa50 is not supported"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "global_pool"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ({"model_type": "swin"}, "of the type swin. These work: resnet"),
    ],
)
def test_a_network_that_would_compute_something_else_is_refused(tmp_path, config, message):
    with pytest.raises(WeightsError, match=message):
        pretrained(str(saved(tmp_path, **config)))


def test_clip_asks_for_its_weights():
    with pytest.raises(WeightsError, match="no default weights"):
        pretrained("clip-base")
