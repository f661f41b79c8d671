import csv
import json
import os
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from idag_bench import load_run
from idag_bench.runs import frozen
from tests.support import write_pictures

pytestmark = pytest.mark.usefixtures("tiny_backbones")


@pytest.fixture
def train(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")

    def run(*arguments, out="run"):
        small = ["image_size=32", "batch_size=4", "learning_rate=0.01"]
        return idag(
            *("train", "--data", "pictures", "--algorithm", "erm", "--steps", 40, "--out", out),
            *(word for setting in small for word in ("--set", setting)),
            *arguments,
        )

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        ["--frozen", "--algorithm", "idag", "--set=idag.bottleneck=8"],
        ["--backbone", "resnet18"],
        ["--backbone=convnet", "--set=model.widths=8", "--set=model.instance_norm=false"],
    ],
)
@pytest.mark.slow
def test_a_moved_run_predicts_without_its_data(train, idag, tmp_path, monkeypatch, arguments):
    outcome = train(*arguments, "--test-domain", "sketch")
    assert ["sketch", "test", "12", "6", "6"] in [line.split() for line in outcome.err.splitlines()]
    result = json.loads((tmp_path / "run/result.json").read_text())
    shutil.move("run", "moved")
    shutil.move("pictures/sketch", "new")
    shutil.rmtree("pictures")
    monkeypatch.setenv("IDAG_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.delattr("idag_bench.runs.preparing.find_weights")

    assert idag("evaluate", "moved", "--data", "new", "--json", "scores.json").code == 0
    scores = json.loads((tmp_path / "scores.json").read_text())["scores"]["new"]
    assert scores["loss"] == pytest.approx(result["test_loss"], rel=1e-3, abs=1e-5)
    assert scores["auc"] == 1

    (tmp_path / "new/cat/bad.jpg").write_text("not a picture")
    outcome = idag("predict", "moved", "new", "absent.png")
    assert outcome.code == 1
    assert "bad.jpg" in outcome.err
    assert "absent.png" in outcome.err
    rows = list(csv.DictReader(outcome.out.splitlines()))
    assert (list(rows[0]), len(rows)) == (["input", "label", "probability"], 12)
    assert np.mean([row["label"] in row["input"] for row in rows]) == result["test_accuracy"]

    model, path = load_run("moved"), rows[0]["input"]
    for raw in (path, [Image.open(path)], np.asarray(Image.open(path))[None]):
        assert model(raw).max() == pytest.approx(float(rows[0]["probability"]), abs=1e-4)
    chances = jax.nn.softmax(jax.jit(model.apply)(model.encode([path])))
    np.testing.assert_allclose(chances, model([path]), atol=1e-5)


def test_features_are_computed_once_resume_and_are_never_stale(
    train, tmp_path, monkeypatch, tiny_weights
):
    def extracted(*arguments, out):
        lines = train("--frozen", "--steps", 1, *arguments, out=out).err.splitlines()
        return [line.split()[2] for line in lines if "features 0/" in line]

    real, calls = frozen.predict_all, []

    def interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(frozen, "BATCH", 2)
    monkeypatch.setattr(frozen, "_BATCHES_SAVED_AT_ONCE", 4)
    monkeypatch.setattr(frozen, "predict_all", interrupted)
    assert extracted(out="a") == ["0/36"]
    assert extracted(out="a") == ["0/20"]
    assert extracted("--test-domain", "photo", "--seed", 1, out="b") == []

    path = tmp_path / "pictures/photo/cat/0.png"
    before = path.stat()
    Image.new("RGB", (48, 40), "navy").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert extracted(out="c") == ["0/1"]
    assert "holds a run on other data" in train("--frozen", out="a").err

    other = tmp_path / "other.safetensors"
    other.write_bytes(tiny_weights["dinov2-small"].read_bytes()[:-4] + bytes(4))
    assert extracted("--weights", other, out="d") == ["0/36"]
    assert extracted("--set", "image_size=28", out="e") == ["0/36"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--weights", "someone/not-cached"], "could not be downloaded"),
        (["--frozen", "--backbone", "mlp"], "need a pretrained backbone"),
        (["--label", "y"], "--label is for tables"),
        (["--data", "pictures/photo", "--test-domain", "photo"], "the only domain"),
        (["--algorithm", "idag", "--set", "idag.bottleneck=5000"], "at most 4,096 features"),
    ],
)
def test_mistakes_leave_nothing(train, tmp_path, arguments, message):
    outcome = train(*arguments)
    assert outcome.code == 1
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
