import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from idag_bench import load_run
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.runs.preparing import starting_weights
from idag_bench.settings.resolve import resolve
from tests.support import TINY_GAN, sets, write_hospitals, write_pictures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tiny_backbones")]

LEARN = (
    "views",
    "--data=pictures",
    "--test-domain=sketch",
    "--out=views",
    "--steps=2",
    *sets(**TINY_GAN),
)


@pytest.fixture
def train(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")
    return lambda *arguments: idag(
        *("train", "--data=pictures", "--algorithm=rice", "--test-domain=sketch", "--out=run"),
        *("--steps=2", *sets(image_size=32, batch_size=2), *arguments),
    )


def consistency(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["consistency"]


def test_learned_views_train_resume_and_are_guarded(train, idag, tmp_path):
    assert idag(*LEARN).code == 0
    assert Image.open("views/contact-sheet.png").size == (1000, 440)
    written = sorted((tmp_path / "views").glob("*-to-*/*.png"))
    assert len(written) == 24
    assert "saw the test domain photo" in train("--views=views", "--test-domain=photo").err
    assert "other settings: steps was 2" in idag(*LEARN, "--steps=3").err

    before = written[0].read_bytes(), written[1].stat().st_mtime_ns
    written[0].unlink()
    assert f"missing, such as {written[0].relative_to(tmp_path)}" in train("--views=views").err
    assert idag(*LEARN).code == 0
    assert (written[0].read_bytes(), written[1].stat().st_mtime_ns) == before

    alone = ("--frozen", "--train-domain=photo")
    assert train("--views=views", *alone).code == 0
    assert consistency(tmp_path / "run") > 0
    assert json.loads((tmp_path / "run/result.json").read_text())["views_saw"] == [
        "cartoon",
        "photo",
    ]
    shutil.move("views", "moved")
    assert "Resuming at step 2" in train("--views=moved", *alone).err
    assert "with other views" in train("--views=moved", "--views=grey", *alone).err

    Image.new("RGB", (48, 40)).save("pictures/cartoon/cat/0.png")
    assert "stale: the images of cartoon" in train("--views=moved").err
    shutil.move("pictures/cartoon", "pictures/comic")
    assert "other data, with the domain cartoon" in train("--views=moved").err


def test_one_generator_serves_every_pair_of_domains(idag, train, tmp_path):
    shutil.copytree("pictures/photo", "pictures/night")
    for path in (tmp_path / "pictures/night").rglob("*.png"):
        Image.open(path).point(lambda level: level // 2).save(path)
    assert idag(*LEARN, "--one-generator", "--set=cyclegan.crop_size=12").code == 0
    assert [path.name for path in (tmp_path / "views/models").iterdir()] == ["all"]
    one, other = (sorted((tmp_path / f"views/0-to-{to}").iterdir()) for to in (1, 2))
    assert one[0].name == other[0].name and one[0].read_bytes() != other[0].read_bytes()
    assert len(list(tmp_path.glob("views/*-to-*/*.png"))) == 6 * 12
    assert train("--views=views", "--frozen").code == 0


def test_a_python_function_runs_inside_the_step_and_is_not_needed_to_predict(train, idag, tmp_path):
    (tmp_path / "mine.py").write_text("def dim(key, x):\n    return x / 2\n")
    views = ("--views=mine.py:dim", "--views=Gray,color_statistics")
    assert (
        train(*views, "--backbone=linear", "--algorithm=idag+rice", "--set=idag.bottleneck=4").code
        == 0
    )
    assert consistency(tmp_path / "run") > 0
    (tmp_path / "mine.py").unlink()
    assert idag("predict", "run", "pictures/sketch/cat/0.png").code == 0


def test_frozen_views_are_the_features_of_the_views_and_never_stale(train, tmp_path, capsys):
    def prepared(data="pictures", part="photo", **settings):
        settings |= {"data": data, "frozen": True, "image_size": 28, "test_domain": "sketch"}
        config, dataset = resolve({"algorithm": "rice"} | settings)
        inputs = InputSettings.of(config)
        weights = starting_weights(inputs.extractor, True).path
        found = RunData(inputs, dataset).encoded((inputs.extractor, weights))
        extracted = [line for line in capsys.readouterr().err.splitlines() if "features 0/" in line]
        return found.split.train[part], found.preprocessing.feature_scale, extracted

    for path in (tmp_path / "pictures").rglob("*.png"):
        Image.open(path).resize((28, 28)).save(path)
    shutil.copytree("pictures", "mirrored")
    for path in (tmp_path / "mirrored").rglob("*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    (tmp_path / "mine.py").write_text("def view(key, x):\n    return x\n")
    views = ["mirrored", "flip", "mine.py:view", "fourier"]
    examples, _, _ = prepared(views=views)
    stored, flipped, same, _ = examples.views.values()
    np.testing.assert_allclose(flipped, stored, atol=1e-4)
    np.testing.assert_allclose(same, examples.x, atol=1e-4)
    assert np.abs(flipped - same).max() > 1e-3
    assert prepared(views=views)[2] == []

    (tmp_path / "mine.py").write_text("def view(key, x):\n    return x[:, :, :, ::-1]\n")
    np.testing.assert_allclose(list(prepared(views=views)[0].views.values())[2], stored, atol=1e-4)
    (mask,) = prepared(views=["flip"], view_share=0.5)[0].view_masks.values()
    assert 0 < mask.sum() < len(mask)

    for axis, donor in ((1, "cartoon"), (0, "photo")):
        (tmp_path / "mine.py").write_text(
            f"import jax\nview = lambda _, x: jax.numpy.flip(x, {axis})"
        )
        whole = {"validation_share": 0, "views": ["mine.py:view"]}
        examples, _, _ = prepared(**whole)
        donors, _, _ = prepared(**whole, part=donor)
        (views,) = examples.views.values()
        gaps = np.abs(views[:, None] - donors.x).max(-1)
        assert gaps.min(1).max() < 1e-3 < np.abs(views - examples.x).max()


def test_resampling_a_column_makes_the_model_ignore_it(idag, tmp_path):
    table = write_hospitals(tmp_path / "patients.csv")
    outcome = idag(
        *("train", "--data", table, "--label=num", "--positive=>0", "--domain=dataset"),
        *("--algorithm=rice", "--views=resample:CP,id", "--backbone=linear", "--steps=300"),
        "--keep=id",
        *(*sets(**{"rice.consistency_weight": 1, "selection": "last"}), "--out", tmp_path / "run"),
    )
    assert outcome.code == 0
    model = load_run(tmp_path / "run")
    blank = dict.fromkeys(model.preparation.encoding.kinds)
    rows = [{"cp": "typical"}, {"cp": "none"}, {"age": 70}, {"age": 40}]
    typical, none, old, young = model([blank | row for row in rows])[:, 1]
    assert abs(typical - none) < 0.02 < 0.5 < old - young


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ("gery", "Did you mean grey"),
        ("no/such", "no folder of views"),
        ("absent.py:view", "could not be loaded"),
        ("bad.py:shrink", "turns the shape"),
        ("bad.py:unkeyed", "fails as (key, x)"),
        ("resample:age", "is for tables"),
        ("paired", "Only the named digit sets"),
    ],
)
def test_a_wrong_view_is_one_sentence(train, tmp_path, view, message):
    (tmp_path / "bad.py").write_text("shrink = lambda key, x: x[..., :1]\nunkeyed = lambda x: x\n")
    outcome = train("--views", view, "--backbone=linear")
    assert (outcome.code, message in outcome.err.splitlines()[-1]) == (1, True)
    assert not (tmp_path / "run").exists()


def test_one_domain_cannot_train_a_cyclegan_and_other_files_are_safe(train, idag):
    assert "needs two domains" in idag(*LEARN, "--train-domain=photo").err
    assert "is inside the data" in idag(*LEARN, "--out=pictures").err
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("Mine.")
    assert "holds other files" in idag(*LEARN, "--out=mine").err
