"""What a table's cells mean holds through training, scoring and export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import idag_bench

QUICK = {"label": "y", "algorithm": "erm", "backbone": "linear", "steps": 10, "out": "run"}


@pytest.fixture
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def test_tick_boxes_codes_and_rare_categories_reach_onnx_and_names_do_not(rng, idag, monkeypatch):
    monkeypatch.setattr("idag_data.tables.encoding.MAX_CATEGORIES", 5)
    columns = {
        "ticked": rng.choice(["yes", "", "NA"], 120),
        "flag": rng.choice([1, np.nan], 120),
        "gene": rng.choice(["AA", "Aa", "aa", "Other"], 120),
        "town": np.array(["Oslo", "", "?", "lost"] * 15 + [f"farm {n // 2}" for n in range(60)]),
    }
    names = [f"Doe {chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(120)]
    frame = pd.DataFrame(columns).assign(who=names, y=columns["gene"])
    model = idag_bench.train(frame, **QUICK, missing="town=lost").model
    assert model.classes == ("AA", "Aa", "aa", "Other")
    assert idag("export", "run", "--out=model.onnx").code == 0
    assert not any(word in Path("model.onnx").read_bytes().lower() for word in (b"doe ", b"farm "))
    feed = {name: own if name == "flag" else own.astype(object) for name, own in columns.items()}
    (chances,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], feed)
    np.testing.assert_allclose(chances, model(frame), atol=1e-5)

    frame[frame.y == "Aa"].to_csv("one.csv", index=False)
    idag("evaluate", "run", "--data=one.csv", "--json=one.json")
    assert [group["class"] for group in json.loads(Path("one.json").read_text())["groups"]] == [
        "Aa"
    ]


def test_many_domains_share_a_step_of_bounded_size(rng):
    frame = pd.DataFrame({"a": rng.normal(size=1500), "site": np.arange(1500) % 500})
    run = idag_bench.train(frame.assign(y=frame.a > 0), **QUICK, domain="site")
    assert (len(run["scores"]), run.model.config.batch_size) == (500, 8)


@pytest.mark.parametrize("domain", [None, "site"])
def test_near_copies_do_not_make_noise_look_learnable(rng, domain):
    source = np.r_[np.arange(60), np.arange(40), np.arange(40)]
    x = rng.normal(size=(60, 6))[source] + 1e-3 * rng.normal(size=(140, 6))
    sites = np.r_[np.arange(60) % 2, np.arange(80) % 2 ^ np.arange(80) // 40]
    frame = pd.DataFrame(x).assign(y=rng.integers(2, size=60)[source], site=sites)
    ignore = [] if domain else ["site"]
    idag_bench.fit(frame, label="y", domain=domain, ignore=ignore, out="run")
    found = json.loads(Path("run/fit.json").read_text())
    assert found["copies"] == {"rows": 120, "dropped": 120 if domain else 0}
    assert np.mean([site["scores"]["auto"] for site in found["sites"]]) < 0.7
