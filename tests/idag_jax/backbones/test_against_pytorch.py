"""Folders saved by Transformers and timm give the features of those libraries' models."""

import json

import jax
import numpy as np
import pytest

from idag_jax.backbones import pretrained
from tests.tiny_backbones import pattern

torch = pytest.importorskip("torch", reason="needs PyTorch")

ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = ENCODER | {"intermediate_size": 24, "image_size": 64, "patch_size": 16}
STAGES = {"depths": [1, 2, 1, 1], "hidden_sizes": [8, 16, 24, 32]}
TOWERS = {"vision_config": VISION, "text_config": ENCODER}
TRANSFORMERS = [
    ("ResNetForImageClassification", STAGES | {"embedding_size": 4}),
    ("ResNetModel", STAGES | {"embedding_size": 8, "layer_type": "basic"}),
    ("ConvNextForImageClassification", STAGES),
    ("ConvNextModel", STAGES),
    ("ViTForImageClassification", VISION),
    ("ViTModel", VISION),
    ("Dinov2ForImageClassification", ENCODER | {"image_size": 64, "patch_size": 16}),
    ("CLIPModel", TOWERS),
    ("CLIPVisionModel", VISION | {"hidden_act": "gelu"}),
    ("CLIPVisionModelWithProjection", VISION | {"image_size": 48}),
    ("SiglipVisionModel", VISION),
]
SMALL = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 64, "patch_size": 16}
TIMM = [
    ("resnet34", {"layers": [1, 2, 1, 1]}),
    ("convnext_tiny", {"depths": [1, 2, 1, 1], "dims": [8, 16, 24, 32]}),
    ("convnext_atto", {}),
    ("vit_small_patch16_224", SMALL),
    ("vit_small_patch14_dinov2", SMALL),
    ("vit_base_patch32_clip_224", SMALL),
    ("vit_base_patch32_clip_quickgelu_224", SMALL),
    ("vit_base_patch16_siglip_224", SMALL),
]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
PIXELS = torch.from_numpy(np.float32((pattern(64) - MEAN) / STD)).permute(0, 3, 1, 2)


def shaken(model):
    """Moves every weight off its first value, so that none is a zero or a one."""
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            spread = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            tensor += spread * torch.randn(tensor.shape, generator=generator)
    return model.eval().requires_grad_(False)


def check(folder, expected):
    initialize = jax.jit(pretrained(str(folder)).init_with_output)
    actual, expected = initialize(jax.random.key(0), pattern(64))[0], expected.flatten(1).numpy()
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("name", "settings"), TRANSFORMERS)
def test_a_model_of_transformers(tmp_path, name, settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    model = shaken(kind(kind.config_class(**settings)))
    model.save_pretrained(tmp_path)
    inputs = {"image_mean": MEAN, "image_std": STD}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(inputs))
    options = {"interpolate_pos_encoding": True} if "CLIP" in name else {}
    outputs = getattr(model, "vision_model", model.base_model)(PIXELS, **options)
    check(tmp_path, outputs.last_hidden_state[:, 0] if "ViT" in name else outputs.pooler_output)


@pytest.mark.parametrize(("name", "arguments"), TIMM)
def test_a_model_of_timm(tmp_path, name, arguments):
    from safetensors.torch import save_model

    model = shaken(pytest.importorskip("timm").create_model(name, num_classes=3, **arguments))
    save_model(model, tmp_path / "model.safetensors")
    inputs = {"mean": MEAN, "std": STD}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": inputs}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, model.forward_head(model.forward_features(PIXELS), pre_logits=True))
