"""A user's own frozen encoder, a folder as the backbone, and partial fine-tuning, end to end."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import idag_bench
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.settings.resolve import resolve
from idag_data import InputError
from tests.support import sets, write_pictures
from tests.tiny_backbones import write_tiny_config, write_tiny_weights

pytestmark = pytest.mark.slow

ENCODER = """
from flax import nnx

class Encoder(nnx.Module):
    def __init__(self, input_shape, *, rngs):
        self.conv = nnx.Conv(3, 6, (3, 3), rngs=rngs)

    def __call__(self, x):
        return nnx.{}(self.conv(x)).mean((1, 2))
"""
COMMON = ("--data=pictures", "--test-domain=sketch", *sets(image_size=32))
CAT = "pictures/sketch/cat/0.png"


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_pictures(tmp_path / "pictures")


def test_an_own_encoders_features_are_cached_until_its_code_changes(idag, tmp_path):
    def train(activation, out, *more):
        (tmp_path / "mine.py").write_text(ENCODER.format(activation))
        outcome = idag(
            "train", *COMMON, "--frozen", "--backbone=mine.py:Encoder", "--out", out, *more
        )
        assert outcome.code == 0, outcome.err
        return "features 0/" in outcome.err

    assert train("relu", "first")
    assert not train("relu", "second", "--algorithm=erm", "--set=learning_rate=0.1")
    assert ",cat," in idag("predict", "second", CAT, "--plugin=mine.py").out
    assert train("tanh", "third", "--algorithm=linear-probe")


def test_a_function_is_an_encoder_and_a_changed_one_is_refused():
    def scaled(factor):
        def encoder(x):
            return jnp.tanh(factor * x.mean((1, 2)))

        return encoder

    options = {"test_domain": "sketch", "image_size": 16, "algorithm": "erm", "steps": 2}
    idag_bench.train("pictures", backbone=scaled(2), frozen=True, out="run", **options)
    model = idag_bench.load_run("run", plugins=[scaled(2)])
    expected = np.tanh(2 * model.encode([CAT]).mean((1, 2))) / model.preparation.feature_scale
    np.testing.assert_allclose(model.features([CAT]), expected, atol=1e-5)
    with pytest.raises(InputError, match="has changed since training"):
        idag_bench.load_run("run", plugins=[scaled(1)])
    with pytest.raises(InputError, match="or take --frozen"):
        idag_bench.train("pictures", backbone=scaled(2), out="tuned", **options)


def test_a_folder_is_a_backbone_whose_lora_run_resumes_and_outlives_it(idag, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_tiny_config("vit-base", folder)
    weights = write_tiny_weights("vit-base", folder / "model.safetensors")

    def train(out, steps):
        options = "--backbone=model", "--lora-rank=2", "--algorithm=erm", "--set=batch_size=2"
        outcome = idag("train", *COMMON, *options, "--steps", steps, "--out", out)
        assert outcome.code == 0, outcome.err

    for out, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        train(out, steps)
    weights.unlink()
    whole, resumed = (idag_bench.load_run(out) for out in ("whole", "resumed"))
    assert (whole.config.backbone, whole.config.learning_rate) == ("vit-base", 5e-4)
    np.testing.assert_array_equal(whole([CAT]), resumed([CAT]))


@pytest.mark.usefixtures("tiny_backbones")
def test_a_sweep_averages_and_exports_the_last_blocks(idag, tmp_path):
    options = "--backbone=convnext-tiny", "--train-blocks=1", "--algorithm=erm", "--diwa=uniform"
    brief = "--steps=2", "--draws=2", "--seeds=1", *sets(batch_size=2, **{"model.dropout": 0})
    outcome = idag("sweep", *COMMON, *options, *brief, "--swad", "--out=sweep")
    assert outcome.code == 0 and "issing" not in outcome.out, outcome.err
    (average,) = tmp_path.glob("sweep/runs/*/sketch/*diwa*")
    trained = idag_bench.load_run(average).state.params["network"]["backbone"]["network"]
    assert all(name.startswith(("stages.1.blocks.1", "head")) for name in trained)
    assert idag("export", average, "--out=model.jax").code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backbone=resnet18", "--lora-rank=4"], "try --train-blocks"),
        (["--backbone=resnet18", "--train-blocks=1", "--frozen"], "not --frozen"),
        (["--backbone=a/b", "--weights=c/d"], "brings its weights"),
        (["--backbone=nobody/nothing"], "could not be downloaded"),
        (["--backbone=mlp", "--views=mix-style"], "needs a built-in image backbone"),
        (["--frozen", "--views=mix-style"], "inside a backbone that trains"),
    ],
)
def test_a_contradiction_is_named(idag, options, message):
    assert message in idag("train", *COMMON, "--algorithm=erm", "--out=run", *options).err


@pytest.mark.parametrize(
    ("backbone", "frozen", "views"),
    [
        ("resnet18", False, ["flip", "mix-style"]),
        ("resnet18", True, ["flip", "edges", "random-convolution"]),
        ("convnet", False, ["flip", "edges", "random-convolution"]),
    ],
)
def test_the_default_views_suit_the_backbone(backbone, frozen, views):
    given = {"data": "pictures", "algorithm": "rice", "backbone": backbone}
    config, dataset = resolve(given | {"frozen": frozen, "views": ("flip,default",)})
    assert list(RunData(InputSettings.of(config), dataset).functions) == views


@pytest.mark.usefixtures("tiny_backbones")
def test_rice_drops_the_default_views_where_the_label_is_a_colour(idag, tmp_path):
    rng = np.random.default_rng(0)
    for domain, colour, index in np.ndindex(2, 2, 30):
        (folder := tmp_path / f"paints/{domain}/{colour}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(40, size=(32, 32, 3)) + 200 * np.eye(3)[colour]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    options = "--data=paints", "--algorithm=rice", "--out=run", *sets(image_size=32, batch_size=2)
    for steps in (1, 2):
        outcome = idag("train", *options, "--steps", steps)
        assert "view mix-style is not used" in outcome.err, outcome.err
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["view_survival"]["mix-style"] < 0.4
    assert idag_bench.load_run("run").config.views == ("default",)


@pytest.mark.usefixtures("tiny_backbones")
def test_mix_style_runs_in_parts_and_is_not_explained_as_other_views(idag, tmp_path):
    options = "--algorithm=rice", "--steps=2", *sets(batch_size=4, micro_batches=2, remat=True)
    outcome = idag("train", *COMMON, *options, "--backbone=resnet18", "--out=run")
    assert outcome.code == 0, outcome.err
    first = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["consistency"] > 0
    explained = idag("explain", "run", "--data=pictures", "--out=run.html").out
    assert "default was not measured" in explained and "edges" not in explained
