"""SigLIP's towers, DINOv2 base, and sizes read from config.json."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from idag_jax.backbones import pretrained
from idag_jax.backbones.pretrained import network_size
from idag_jax.backbones.text import embed_texts, logit_scale
from idag_jax.backbones.weights import WeightsError
from tests.tiny_backbones import (
    TINY,
    pattern,
    published_weights_or_skip,
    write_tiny_config,
    write_tiny_weights,
)

# The first features of `pattern` and of "a photo of a dog", from transformers' PyTorch models.
PYTORCH_TINY = {
    "siglip-base": [-2.29826, 0.0852621, 0.444058, 2.61639, 1.80602, 1.70305],
    "dinov2-base": [-2.91457, 0.366983, 1.01438, -0.21379, -0.677625, -0.959201],
    "text": [2.11406, 1.938, -0.0423987, -1.64942, 1.3741, 1.26008],
}
PYTORCH_PUBLISHED = {
    "siglip-base": [-0.118848, -0.582838, 0.226889, -0.0838611, -0.00425136, -0.0761662],
    "dinov2-base": [2.98294, -1.95266, -0.459047, -2.43516, -2.27334, 0.136045],
}


def features(backbone, size=64):
    return np.asarray(jax.jit(backbone.init_with_output)(jax.random.key(0), pattern(size))[0][0])


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return folder


@pytest.fixture
def siglip(tiny_weights, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(tiny_weights["siglip-base"].with_name(name), tmp_path)
    return Path(shutil.copy(tiny_weights["siglip-base"], tmp_path / "model.safetensors"))


@pytest.mark.parametrize("name", PYTORCH_PUBLISHED)
def test_tiny_networks_give_pytorchs_features(tiny_backbones, name):
    np.testing.assert_allclose(features(pretrained(name))[:6], PYTORCH_TINY[name], atol=1e-4)
    halved = features(pretrained(name, dtype=jnp.bfloat16))
    assert halved.dtype == np.float32
    np.testing.assert_allclose(halved[:6], PYTORCH_TINY[name], atol=0.2)


@pytest.mark.parametrize("name", PYTORCH_PUBLISHED)
@pytest.mark.slow
def test_published_weights_give_pytorchs_features(name):
    path = published_weights_or_skip(name)
    actual = features(pretrained(name, weights=path), 224)
    np.testing.assert_allclose(actual[:6], PYTORCH_PUBLISHED[name], atol=1e-3)


def test_texts_give_pytorchs_features_in_any_spelling_and_batch(siglip):
    texts = ["a photo of a dog", *(f"cat {n}" for n in range(20)), " A <Photo>,  of a\nDOG."]
    actual = embed_texts(siglip, texts)
    assert (actual.shape, actual.dtype) == ((22, 16), np.float32)
    np.testing.assert_allclose(actual[[0, -1], :6], [PYTORCH_TINY["text"]] * 2, atol=1e-4)
    assert len(np.unique(actual, axis=0)) == 21
    np.testing.assert_allclose(embed_texts(siglip, texts[20:0:-3]), actual[20:0:-3], atol=1e-5)
    assert embed_texts(siglip, []).shape == (0, 16)
    assert logit_scale(siglip) == pytest.approx(10)


def test_texts_that_cannot_be_embedded_are_explained(siglip, tiny_weights):
    with pytest.raises(ValueError, match="at most 64"):
        embed_texts(siglip, ["dog " * 64])
    with pytest.raises(WeightsError, match="not an image-text model"):
        logit_scale(tiny_weights["vit-base"])
    siglip.with_name("tokenizer.json").write_text("{")
    with pytest.raises(WeightsError, match="cannot be read as a tokenizer"):
        embed_texts(siglip, ["dog"])
    siglip.with_name("tokenizer.json").unlink()
    with pytest.raises(WeightsError, match=r"tokenizer\.json, and there is none"):
        embed_texts(siglip, ["dog"])


def test_each_tower_refuses_only_its_own_extra_tensors(siglip):
    spare = {f"{tower}_model.encoder.layers.2.x": np.ones(1) for tower in ("text", "vision")}
    save_file(load_file(siglip) | spare, siglip)
    with pytest.raises(WeightsError, match="1 of its tensors, such as vision_model"):
        pretrained("siglip-base", weights=siglip)
    with pytest.raises(WeightsError, match="1 of its tensors, such as text_model"):
        embed_texts(siglip, ["dog"])


@pytest.mark.parametrize("name", ["dinov2-small", "vit-base", "siglip-base"])
def test_another_size_opens_with_its_config_or_its_stored_size(
    tiny_backbones, tiny_weights, monkeypatch, tmp_path, name
):
    assert network_size(name, tiny_weights[name]) == {}
    larger = {"width": 8, "depth": 3, "heads": 4, "mlp_width": 16, "patch": 8, "grid": 3}
    monkeypatch.setitem(TINY, name, TINY[name].clone(**larger))
    path = write_tiny_weights(name, tmp_path / "model.safetensors")
    write_tiny_config(name, tmp_path)
    assert network_size(name, path) == larger
    assert pretrained(name, weights=path).network == TINY[name]
    with pytest.raises(WeightsError, match="another network's"):
        pretrained(name, weights=path, size={})
    (tmp_path / "config.json").write_text('{"backbone": "a run\'s own config"}')
    with pytest.raises(WeightsError, match=r"needs its own config\.json"):
        pretrained(name, weights=path)
    for weights in (path, None):
        assert pretrained(name, weights=weights, size=larger).network == TINY[name]


def test_missing_config_keys_take_transformers_defaults(tmp_path):
    assert network_size("siglip-base", with_config(tmp_path, {"model_type": "siglip"})) == {}
    assert network_size("vit-base", with_config(tmp_path, {"model_type": "vit"})) == {}
    vision = {"image_size": 384, "patch_size": 14, "intermediate_size": 4304}
    with_config(tmp_path, {"model_type": "siglip", "vision_config": vision})
    size = {"width": 768, "depth": 12, "heads": 12, "mlp_width": 4304, "patch": 14, "grid": 27}
    assert network_size("siglip-base", tmp_path) == size


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"use_swiglu_ffn": True}, "SwiGLU"),
        ({"hidden_act": "relu"}, "hidden_act to relu"),
        ({"patch_size": "14"}, "not a size"),
        ({"num_attention_heads": 7}, "does not divide"),
    ],
)
def test_unsupported_configs_are_explained(tmp_path, setting, message):
    with pytest.raises(WeightsError, match=message):
        pretrained("dinov2-base", weights=with_config(tmp_path, {"model_type": "dinov2"} | setting))


def test_a_config_comes_from_the_weights_own_commit(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--some-one--large" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").touch()
    with_config(tmp_path, {"model_type": "vit", "num_hidden_layers": 24})

    def download(repo_id, filename, revision, cache_dir):
        assert (repo_id, revision, cache_dir) == ("some-one/large", "a" * 40, tmp_path)
        return (tmp_path / filename).resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert network_size("vit-base", snapshot)["depth"] == 24
