"""`train`, `sweep` and `report`, called from Python."""

import json

import numpy as np
import pandas as pd
import pytest

import idag_bench
from idag_data import InputError
from tests.plugins.method import jitter, small_logits
from tests.plugins.network import Net
from tests.support import write_hospitals

TABLE = {"label": "num", "positive": ">0", "domain": "dataset", "ignore": "id", "steps": 20}


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.read_csv(write_hospitals(tmp_path / "patients.csv"))


def test_a_data_frame_gives_the_commands_run(frame, idag, tmp_path):
    frame["dataset"] = frame["dataset"].replace("Cleveland", "<b>")
    frame.to_csv("patients.csv", index=False)
    options = {"algorithm": "coral", "test_domain": "Hungary", "learning_rate": np.float64(0.01)}
    result = idag_bench.train(frame, **TABLE, **options, set={"coral.penalty_weight": 2}, out="run")
    idag(
        *("train", "--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset"),
        *("--ignore=id", "--steps=20", "--algorithm=coral", "--test-domain=Hungary", "--out=same"),
        *("--set=learning_rate=0.01", "--set=coral.penalty_weight=2"),
    )
    assert (
        result["test_loss"] == json.loads((tmp_path / "same/result.json").read_text())["test_loss"]
    )
    held = frame[frame["dataset"] == "Hungary"]
    right = result.model(held).argmax(1) == (held["num"] > 0)
    assert right.mean() == pytest.approx(result["test_accuracy"])
    assert f"{100 * result['test_accuracy']:.1f}" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()
    table = idag_bench.report("run", format="markdown", out="run.md")
    assert table.loc["Hungary", "accuracy"] == result["test_accuracy"]
    assert "| Hungary | unseen | 100 |" in (tmp_path / "run.md").read_text()


def test_arrays_and_objects_train_and_open_again(frame):
    x = np.random.default_rng(0).normal(size=(90, 4))
    arrays = x, x[:, 0] > 0, np.arange(90) % 3
    own = {"algorithm": small_logits, "backbone": Net, "views": [jitter, lambda _, x: x]}
    result = idag_bench.train(arrays, **own, test_domain=2, steps=10, out="run")
    assert (result["algorithm"], result["data"]) == ("small-logits", "arrays")
    with pytest.raises(InputError, match="plugins="):
        idag_bench.load_run("run")
    np.testing.assert_array_equal(
        idag_bench.load_run("run", [Net, small_logits])(x), result.model(x)
    )


def test_a_sweep_gives_the_means_and_their_errors(frame):
    table = idag_bench.sweep(
        frame,
        **TABLE,
        algorithm=["erm", small_logits],
        backbone="linear",
        test_domain="Hungary",
        draws=1,
        seeds=2,
        set={"small_logits.weight": 5},
        out="sweep",
    )
    runs = idag_bench.report("sweep", every_run=True)
    by_method = runs.groupby("method")["test"]
    assert table["Hungary"].to_dict() == pytest.approx(by_method.mean().to_dict())
    assert table.attrs["standard_errors"]["Hungary"] == pytest.approx(by_method.sem().to_dict())


@pytest.mark.parametrize(
    ("function", "keyword", "meant"),
    [
        (idag_bench.train, "test_domian", "test_domain"),
        (idag_bench.train, "learning_rte", "learning_rate"),
        (idag_bench.sweep, "drawz", "draws"),
        (idag_bench.report, "scor", "score"),
    ],
)
def test_a_misspelt_keyword_gets_a_suggestion(function, keyword, meant, frame):
    with pytest.raises(InputError, match=f"Did you mean {meant}"):
        function("patients.csv", out="run", **{keyword: 1})


def test_a_run_that_took_dates_for_categories_resumes(frame, tmp_path, capsys):
    frame["seen"] = [f"2024-01-0{1 + row % 3}T10:00" for row in range(len(frame))]
    idag_bench.train(frame, **TABLE, algorithm="erm", categorical="seen", out="run")
    stored = json.loads((tmp_path / "run/config.json").read_text())
    stored["config"]["categorical"] = []
    (tmp_path / "run/config.json").write_text(json.dumps(stored))
    idag_bench.train(frame, **TABLE | {"steps": 30}, algorithm="erm", out="run")
    assert "Resuming at step 20" in capsys.readouterr().err
