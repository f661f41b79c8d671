"""Copies of test examples do not train, unless chance or a protocol explains them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import idag_bench
import idag_data
from idag_data import InputError
from tests.support import write_pictures


def left_out(x, y, copies=0):
    """Of 600 rows, the last 200 test. The first `copies` become copies of test rows."""
    rows = np.r_[400 : 400 + copies, copies:600]
    x = x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]
    dataset = idag_data.load({"x": x, "y": y[rows], "domain": np.repeat(list("abt"), 200)})
    parts = idag_data.split(dataset, test_domain="t")
    count = 400 - sum(map(len, [*parts.train.values(), *parts.validation.values()]))
    assert len(parts.test["t"]) == 200
    assert [f"Left out {count} copies" in each for each in parts.notices] == [True] * bool(count)
    return count


@pytest.mark.parametrize("copies", [0, 1, 30, 200])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(256, size=(600, 8, 8, 3)).astype("u1"),
        lambda rng: rng.normal(size=(600, 4)),
        lambda rng: rng.integers(2, size=(600, 40)),
        lambda rng: pd.DataFrame(rng.normal(size=(600, 5)).round(1)).assign(sex=["f", "m"] * 300),
    ],
)
def test_copies_are_left_out_and_counted(draw, copies):
    rng = np.random.default_rng(0)
    assert left_out(draw(rng), rng.integers(2, size=600), copies) == copies


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(3, size=(600, 3)),
        lambda rng: rng.integers(2, size=(600, 14)),
        lambda rng: rng.integers(60, size=(600, 2)),
        lambda rng: np.eye(6)[rng.integers(6, size=(600, 4))].reshape(600, -1),
        lambda rng: rng.integers(2, size=(600, 1)) ^ (rng.random((600, 25)) < 0.05),
        lambda rng: rng.normal(size=(600, 30)) * rng.integers(2, size=(600, 1)) + 0.0,
        lambda rng: rng.normal(size=(80, 3))[rng.integers(80, size=600)].round(3),
    ],
)
def test_rows_that_match_by_chance_stay(draw):
    rng = np.random.default_rng(0)
    assert left_out(draw(rng), rng.integers(2, size=600)) == 0


def test_a_picture_in_another_format_is_a_copy(tmp_path):
    root = write_pictures(tmp_path / "pictures")
    Image.open(root / "sketch/cat/0.png").save(root / "photo/dog/again.bmp")
    parts = idag_data.split(idag_data.load(root), test_domain="sketch")
    assert len(parts.train["photo"]) + len(parts.validation["photo"]) == 12
    assert "again.bmp" in parts.notices[0]


def test_a_named_set_keeps_its_copies(tmp_path):
    photos = write_pictures(tmp_path / "pictures") / "photo"
    for name in ("art_painting", "cartoon", "photo", "sketch"):
        shutil.copytree(photos, tmp_path / "sets" / name)
    named = idag_data.load("pacs", data_dir=tmp_path / "sets")
    parts = idag_data.split(named, test_domain="photo", validation_share=0)
    assert list(map(len, parts.train.values())) == [12] * 3
    with pytest.raises(InputError, match="Every training example is a copy"):
        idag_data.split(idag_data.load(tmp_path / "sets"), test_domain="photo")


def test_a_run_reports_its_copies_and_the_domains_that_are_left(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3)).astype("u1")
    arrays = {"x": np.r_[x, x[:20]], "y": np.arange(60) % 2, "domain": np.repeat(list("abt"), 20)}
    out = tmp_path / "run"
    result = idag_bench.train(
        arrays, backbone="linear", algorithm="erm", steps=2, test_domain="t", out=out
    )
    assert any("Left out 20 copies" in warning for warning in result["warnings"])
    assert json.loads((out / "config.json").read_text())["train_domains"] == ["b"]
    np.testing.assert_allclose(result.model(x / 255), result.model(x), atol=1e-5)
