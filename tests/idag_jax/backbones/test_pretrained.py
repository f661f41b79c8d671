import json
import re
from pathlib import Path

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import idag_jax
from idag_jax.backbones import pretrained
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.backbones.weights import WeightsError, find_weights
from tests.support import assert_trees_equal
from tests.tiny_backbones import TINY, pattern, published_weights_or_skip, write_tiny_weights

# Some features of `pattern`, as timm's ResNets and transformers' ViTs compute them in PyTorch.
PYTORCH = json.loads(Path(__file__).with_name("pytorch_features.json").read_text())


def features(backbone, x):
    return jax.jit(backbone.init_with_output)(jax.random.key(0), x)[0]


def error(values, expected):
    return np.linalg.norm(values - np.array(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", PYTORCH["tiny"])
def test_tiny_networks_give_pytorchs_features(tiny_backbones, name):
    expected = PYTORCH["tiny"][name]
    assert error(features(pretrained(name), pattern(64))[0], expected) < 1e-4
    halved = features(pretrained(name, dtype=jnp.bfloat16), pattern(64))[0]
    assert halved.dtype == np.float32
    assert 1e-4 < error(halved, expected) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", PYTORCH["published"])
def test_published_weights_give_pytorchs_features(name):
    backbone = pretrained(name, weights=published_weights_or_skip(name))
    indices, expected = PYTORCH["published"][name]
    assert error(np.asarray(features(backbone, pattern(224)))[0, indices], expected) < 1e-3


def test_weights_load_when_nested_in_a_users_module(tiny_backbones):
    class Doubled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return 2 * pretrained("resnet18")(x)

    assert error(features(Doubled(), pattern(64))[0] / 2, PYTORCH["tiny"]["resnet18"]) < 1e-4


@pytest.mark.parametrize("freeze", [True, False])
def test_fine_tuning_in_bfloat16_keeps_a_float32_state(tiny_backbones, freeze):
    backbone = pretrained("resnet18", freeze_statistics=freeze, dropout=0.1, dtype=jnp.bfloat16)
    algorithm = idag_jax.idag(backbone, task=idag_jax.Classification(2), optimizer=optax.sgd(0.1))
    batch = {"x": np.stack([pattern(32), 1 - pattern(32)]), "y": np.array([[0], [1]])}
    before = jax.jit(algorithm.init)(jax.random.key(0), batch)
    after, metrics = jax.jit(algorithm.step)(before, batch)
    assert {leaf.dtype for leaf in jax.tree.leaves((after.params, metrics))} == {np.dtype("f")}
    same = jax.tree.map(np.array_equal, before.model_state, after.model_state)
    assert set(jax.tree.leaves(same)) == {freeze}
    moved = jax.tree.map(np.array_equal, before.params["network"], after.params["network"])
    assert not any(jax.tree.leaves(moved))


def test_a_grey_image_gives_the_features_of_its_rgb_copy(tiny_backbones):
    backbone, grey = pretrained("resnet18", image_size=32), pattern(16)[..., :1]
    assert_trees_equal(features(backbone, grey), features(backbone, grey.repeat(3, -1)))


def test_weights_that_cannot_be_used_are_explained(tiny_backbones, tiny_weights, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(tiny_weights["resnet18"].read_bytes()[:999])
    for weights, message in (
        (tiny_weights["vit-base"], "another network's weights: it has no"),
        (tiny_weights["resnet50"], "another network's weights"),
        (tmp_path / "cut.safetensors", "not a whole safetensors file"),
        ("here/absent.safetensors", "no weights file"),
        ("someone/not-cached", "could not be downloaded.*--weights FILE"),
    ):
        with pytest.raises(WeightsError, match=message):
            pretrained("resnet18", weights=weights)


@pytest.mark.parametrize(
    ("name", "deeper", "tensor"),
    [
        ("resnet18", {"blocks": (2, 2)}, "layer1.1"),
        ("resnet50", {"blocks": (2, 3)}, "layer2.1"),
        ("dinov2-small", {"depth": 3}, "encoder.layer.2"),
        ("vit-base", {"depth": 3}, "vit.encoder.layer.2"),
    ],
)
def test_a_deeper_networks_weights_are_refused(
    tiny_backbones, monkeypatch, tmp_path, name, deeper, tensor
):
    monkeypatch.setitem(TINY, name, TINY[name].clone(**deeper))
    path = write_tiny_weights(name, tmp_path / "deeper.safetensors")
    with pytest.raises(WeightsError, match=f"deeper.*such as {tensor}"):
        pretrained(name, weights=path)
    with pytest.warns(UserWarning, match=tensor):
        pretrained(name, weights=path, strict=False)


def test_a_files_head_and_counters_are_ignored(tiny_backbones, tiny_weights, tmp_path):
    spare = dict.fromkeys(("fc.weight", "fc.bias", "bn1.num_batches_tracked"), np.ones(1))
    save_file(load_file(tiny_weights["resnet18"]) | spare, tmp_path / "model.safetensors")
    actual = features(pretrained("resnet18", weights=tmp_path), pattern(64))[0]
    assert error(actual, PYTORCH["tiny"]["resnet18"]) < 1e-4


@pytest.mark.parametrize("name", [name for name in PUBLISHED if PUBLISHED[name].repository])
def test_published_weights_are_pinned_to_a_commit(name, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda **file: asked.append(file)
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **file: file["revision"])
    downloaded = str(find_weights(PUBLISHED[name].repository))
    assert re.fullmatch("[0-9a-f]{40}", downloaded)
    assert [file["revision"] for file in asked] == [downloaded]
