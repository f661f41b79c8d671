"""`auto`, `zero-shot`, the style views and the test of views, from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import idag_bench
from idag_bench.runs.views.prompts import Prompts
from idag_bench.runs.views.survival import failed_views, survival
from idag_data import Examples
from idag_jax.backbones.text import embed_texts
from tests.support import write_pictures

pytestmark = pytest.mark.usefixtures("tiny_backbones")

COMMON = ("--data=pictures", "--test-domain=sketch", "--set=image_size=32")


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_pictures(tmp_path / "pictures")


def test_auto_is_the_default_when_frozen_and_says_what_it_chose(idag):
    outcome = idag("train", *COMMON, "--frozen", "--out=run")
    assert outcome.out.startswith("auto on pictures")
    assert "Chosen by the loss on left-out training domains" in outcome.out
    assert json.loads(Path("run/result.json").read_text())["test_accuracy"] == 1
    assert "Resuming at step 1" in idag("train", *COMMON, "--frozen", "--out=run").err
    assert ",dog," in idag("predict", "run", "pictures/sketch/dog/0.png").out
    assert idag("report", "run", "--format=html").code == 0
    sets = idag("predict", "run", "pictures/sketch/dog/0.png", "--coverage=0.5").out
    assert sets.startswith("input,label,probability,set") and sets.endswith(",dog\n")
    both = ("--algorithm=auto", "--algorithm=erm", "--set=learning_rate=0.1", "--steps=2")
    outcome = idag("sweep", *COMMON, "--frozen", *both, "--draws=2", "--seeds=1", "--out=sweep")
    assert "3 runs to train" in outcome.err


def test_fit_takes_a_folder_of_images(idag):
    outcome = idag("fit", "pictures", "--set=image_size=32", "--out=run")
    assert "Expect AUC 1.000 from auto" in outcome.out and "left out in turn" in outcome.out
    assert "principal components" in Path("run/report.html").read_text()


def test_zero_shot_is_the_likeness_to_the_prompts_and_needs_no_tokenizer_later(
    tiny_weights, tmp_path
):
    own = shutil.copytree(tiny_weights["siglip-base"].parent, tmp_path / "model")
    weights = own / tiny_weights["siglip-base"].name
    options = {"algorithm": "zero-shot", "styles": ["{} at night"], "image_size": 32}
    idag_bench.train("pictures", **options, weights=weights, out="run")
    texts = ["a photo of a cat", "a photo of a dog", "cat at night", "dog at night"]
    vectors = embed_texts(weights, texts)
    names = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).reshape(2, 2, -1).mean(0)
    shutil.rmtree(own)
    model = idag_bench.load_run("run")
    expected = 10 * names / np.linalg.norm(names, axis=1, keepdims=True)
    np.testing.assert_allclose(model.state.extra["heads"][0, :-1].T, expected, atol=1e-4)
    assert model.preparation.class_shares == (0.5, 0.5)


@pytest.mark.parametrize("algorithm", ["auto", "rice"])
def test_styles_are_views_for_any_algorithm(idag, algorithm):
    styled = ("--frozen", "--backbone=siglip-base", "--views=styles", "--set=styles=a toy of")
    outcome = idag("train", *COMMON, *styled, "--algorithm", algorithm, "--steps=2", "--out=run")
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert first.get("consistency", 0) > 0 or "from class names, ridge 0.003, RICE" in outcome.out


def test_a_style_moves_a_feature_by_the_prompts_difference():
    plain, other = [[0, 1, 0], [0, 1, 0]], [[0, 1, 1], [0, 1, 1]]
    examples = Examples(np.array([[2.0, 0, 0]]), np.array([0]))
    views = Prompts(np.array([plain, other], float), 1).styled(examples, 0).views
    np.testing.assert_allclose(views["styles 0"], [[2**0.5, 0, 2**0.5]])


def test_a_view_that_the_label_does_not_survive_fails():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=300)
    x = rng.normal(size=(300, 8)) + 3 * np.eye(8)[y]
    views = {"noisy": x + rng.normal(size=x.shape) / 2, "blank": rng.normal(size=x.shape)}
    views["relabelled"] = x[:, [1, 2, 0, 3, 4, 5, 6, 7]]
    shares = survival({"a": Examples(x, y, views)}, True)
    assert (failed_views(shares), shares["noisy"] > 0.9) == (["blank", "relabelled"], True)


def test_rice_with_only_a_failed_view_is_erm(capsys):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=120)
    x = (rng.integers(40, size=(120, 8, 8, 3)) + 170 * y[:, None, None, None]).astype(np.uint8)
    common = {"frozen": True, "image_size": 28, "test_domain": 2, "steps": 20}
    data = x, y, np.arange(120) % 3
    rice = idag_bench.train(data, **common, algorithm="rice", views=lambda _, x: 0 * x, out="rice")
    assert "is not used" in capsys.readouterr().err
    erm = idag_bench.train(data, **common, algorithm="erm", out="erm")
    assert rice["test_loss"] == pytest.approx(erm["test_loss"], rel=1e-4)


def test_a_run_with_an_earlier_default_resumes(idag):
    rice = ("train", *COMMON, "--frozen", "--algorithm=rice", "--views=grey", "--out=run")
    idag(*rice, "--steps=2", "--set=rice.supervise=both", "--set=rice.consistency_weight=0.5")
    stored = json.loads((path := Path("run/config.json")).read_text())
    path.write_text(json.dumps(stored | {"first_version": 3}))
    assert "Resuming at step 2" in idag(*rice, "--steps=4").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frozen", "--set=learning_rate=0.1"], "auto does not read learning_rate"),
        (["--frozen", "--set=probe.ridge=0.1"], "auto does not read probe.ridge"),
        (["--frozen", "--views=styles"], "--backbone siglip-base"),
        (["--algorithm=zero-shot", "--backbone=resnet18"], "--backbone siglip-base"),
        (["--algorithm=auto", "--backbone=mlp"], "give --frozen"),
        (["--algorithm=linear-probe", "--set=probe.consistency_weight=1"], "needs --views"),
    ],
)
def test_a_mistake_is_one_sentence(idag, arguments, message):
    outcome = idag("train", *COMMON, *arguments, "--out=run")
    assert (outcome.code, message in outcome.err.splitlines()[-1]) == (1, True), outcome.err
