import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from idag_bench import load_run
from idag_bench.output.console import escape_formula
from tests.support import write_hospitals

TABLE = ["--data", "patients.csv", "--domain", "dataset", "--ignore", "id", "--missing", "chol=0"]
BINARY = ["--label", "num", "--positive", "1,2,3,4"]


@pytest.fixture
def train(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(tmp_path / "patients.csv")

    def run(*arguments):
        outcome = idag(
            "train", *TABLE, "--algorithm", "erm", "--steps", 200, "--out", "run", *arguments
        )
        result = tmp_path / "run/result.json"
        return json.loads(result.read_text()) if outcome.code == 0 else outcome.err

    return run


def table(outcome):
    assert outcome.code == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


def test_train_evaluate_and_predict_agree(train, idag, tmp_path):
    result = train(*BINARY, "--test-domain", "Hungary", "--algorithm", "idag", "--select-by", "auc")
    assert result["scores"]["Hungary"]["auc"] > 0.9
    frame = pd.read_csv("patients.csv")
    frame[frame.dataset == "Hungary"].drop(columns="dataset").to_csv("site.csv", index=False)
    idag("evaluate", "run", "--data", "site.csv", "--json", "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())["scores"]["all"]
    assert scores["loss"] == pytest.approx(result["test_loss"], rel=1e-5)

    clean = table(idag("predict", "run", "patients.csv", "--probabilities"))
    assert clean.input[0] == "patients.csv:2"
    right = (clean.label == "positive") == (frame.num > 0)
    assert right[frame.dataset == "Hungary"].mean() == result["test_accuracy"]
    model = load_run("run")
    np.testing.assert_allclose(model(frame)[:, 1], clean.probability_positive, atol=1e-5)
    np.testing.assert_allclose(model(frame.iloc[0].to_dict()), model(frame)[:1], atol=1e-5)

    other = frame[["oldpeak", "cp", "chol", "age"]].rename(columns=str.upper).assign(note="12 kg")
    other.replace({"CHOL": {0: np.nan}}).to_csv("other.csv", sep=";", decimal=",", index=False)
    assert table(idag("predict", "run", "other.csv")).probability.equals(clean.probability)

    frame[:1].assign(cp="new").to_csv("new.csv", index=False)
    frame[:1].drop(columns="age").to_csv("short.csv", index=False)
    outcome = idag("predict", "run", "short.csv", "new.csv")
    assert (outcome.code, len(outcome.out.splitlines())) == (1, 2)
    assert "unseen in training, taken as blank: new" in outcome.err
    assert "short.csv lacks columns that the model needs: age" in outcome.err

    seen = np.mean(
        [(frame.num[frame.dataset == site] > 0).mean() for site in result["train_domains"]]
    )
    moved = table(
        idag("predict", "run", "patients.csv", "--probabilities", "--class-shares", "positive=0.1")
    )
    odds = [t.probability_positive / t.probability_negative for t in (moved, clean)]
    np.testing.assert_allclose(odds[0] / odds[1], (0.1 / 0.9) / (seen / (1 - seen)), rtol=0.03)


def test_regression_is_in_the_labels_units(train, idag):
    frame = pd.read_csv("patients.csv")
    frame.assign(num=5000 + 10.5 * frame.age).to_csv("patients.csv", index=False)
    result = train(
        "--label", "num", "--test-domain", "Hungary", "--backbone", "linear", "--steps", 500
    )
    assert result["test_accuracy"] is None
    assert result["scores"]["Hungary"]["rmse"] < 10
    predicted = table(idag("predict", "run", "patients.csv")).label
    np.testing.assert_allclose(predicted, 5000 + 10.5 * frame.age, atol=25)


def test_balanced_weights_lift_the_rare_class(train):
    frame = pd.read_csv("patients.csv")
    means = []
    for out, weights in (("plain", []), ("weighted", ["--class-weights", "balanced"])):
        train("--label", "num", "--positive", ">2", "--set", "selection=last", *weights)
        means.append(load_run("run")(frame)[:, 1].mean())
        shares = load_run("run").preparation.class_shares
        shutil.move("run", out)
    assert means[1] > 1.3 * means[0]
    assert shares == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--label"),
        ([*BINARY, "--frozen"], "A table takes --backbone linear or mlp"),
        ([*BINARY, "--select-by", "rmse"], "not a score of classification"),
        ([*BINARY, "--class-weights", "positve=2"], "Did you mean positive"),
        (["--label", "num", "--positive", ">9"], "nothing to learn"),
    ],
)
def test_mistakes_leave_nothing(train, tmp_path, arguments, message):
    assert message in train(*arguments).splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_no_run_is_explained(idag, tmp_path):
    assert "is not a run" in idag("predict", tmp_path, "a.csv").err


def test_names_do_not_become_formulas():
    names = ["=1+1", "@x", "-2+cmd|a", "-1", "+", "HIV+"]
    assert list(map(escape_formula, names)) == ["'=1+1", "'@x", "'-2+cmd|a", "-1", "+", "HIV+"]


@pytest.mark.parametrize("algorithm", ["idag", "idag-features"])
def test_a_run_names_the_labels_parents(train, tmp_path, algorithm):
    result = train(
        *BINARY, "--backbone", "linear", "--algorithm", algorithm, "--set", "selection=last"
    )
    graph = pd.read_csv(tmp_path / "run/graph.csv", index_col="feature")
    assert list(graph.index) == ["age", "cp=atypical", "cp=none", "cp=typical", "chol", "oldpeak"]
    parents = graph.to_label[graph.to_label != 0].to_dict()
    assert result["graph"]["strongest_parents"] == pytest.approx(parents, rel=1e-5)
    assert graph["mask"]["cp=typical"] > 2 * graph["mask"]["oldpeak"]
    assert (tmp_path / "run/graph.png").exists()


def test_drift_names_the_column_that_is_an_effect_and_predicts_without_it(train):
    frame = pd.concat([pd.read_csv("patients.csv")] * 10).drop(columns="id").assign(id=0)
    strength = frame.dataset.map(
        {"Cleveland": 2, "Switzerland": 4, "VA Long Beach": 6, "Hungary": -4}
    )
    noise = np.random.default_rng(0).normal(size=len(frame))
    frame = frame.assign(tablets=strength * ((frame.num > 0) - 0.5) + noise)
    frame.to_csv("patients.csv", index=False)
    result = train(*BINARY, "--algorithm", "idag-drift", "--test-domain", "Hungary")
    assert result["drift"]["columns"][0] == "tablets"
    unseen = frame[frame.dataset == "Hungary"]
    right = np.mean(load_run("run")(unseen).argmax(1) == (unseen.num > 0))
    assert right == result["test_accuracy"] > 0.75


def test_regression_does_not_depend_on_offsets_or_units(train, idag):
    frame, found = pd.read_csv("patients.csv"), []
    target = 20 * frame.oldpeak.fillna(0) + np.random.default_rng(0).normal(size=len(frame))
    for offset, unit in ((0, 1), (1.7e9, 1e-6)):
        moved = frame.assign(num=(target + offset) * unit, age=(frame.age - offset) / unit)
        moved.to_csv("patients.csv", index=False)
        result = train("--label", "num", "--test-domain", "Hungary", "--backbone", "linear")
        printed = table(idag("predict", "run", "patients.csv")).label
        outputs = np.array([printed, load_run("run")(moved)]) / unit - offset
        found.append([result["scores"]["Hungary"]["rmse"] / unit, *outputs.ravel()])
        shutil.rmtree("run")
    np.testing.assert_allclose(found[1], found[0], atol=1e-3)


def test_new_files_are_read_as_the_training_file_was(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        f"{i % 9 + 1}.500;{i % 3},5;{i % 28 + 1}/2/2024;{i % 2 > 0};;{i % 9 > 3}" for i in range(90)
    ]
    (tmp_path / "eu.csv").write_text("\n".join(["income;height;seen;smoker;note;y", *lines]))
    idag("train", "--data=eu.csv", "--label=y", "--algorithm=erm", "--steps=50", "--out=run")
    model = load_run("run")
    row = {"income": 8500, "height": 2, "seen": pd.Timestamp("2024-02-01"), "smoker": True}
    (tmp_path / "new.csv").write_text("income;height;seen;smoker;note\n8.500;2;1/2/2024;True;hi")
    printed = table(idag("predict", "run", "new.csv", "--probabilities"))
    assert printed.probability_True[0] == pytest.approx(model(row)[0, 1], abs=1e-5)
    written = row | {"income": "8.500", "seen": "1/2/2024", "note": "hi"}
    np.testing.assert_array_equal(model.encode(written), model.encode(row))
    with pytest.warns(UserWarning, match="smoker has values unseen in training, taken as blank: 1"):
        model(row | {"smoker": 1})


def test_a_long_file_is_predicted_in_parts_as_it_would_be_whole(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{i % 9},{i % 28 + 1}/{i % 12 + 1}/2024,{'ab'[i % 2]},{i % 7}.5" for i in range(90)]
    (tmp_path / "old.csv").write_text("\n".join(["dose,seen,ward,y", *lines]))
    flags = ["--label=y", "--task=regression", "--algorithm=erm", "--steps=50"]
    assert idag("train", "--data=old.csv", *flags, "--out=run").code == 0
    open_dates = [f"{i % 9},{i % 5 + 1}/{i % 3 + 6}/2024,{'abc'[i % 3]}" for i in range(70)]
    files = {
        "day-first.csv": [*open_dates, "2,25/1/2024,d"],
        "month-first.csv": [*open_dates, "2,1/25/2024,d"],  # Only its last line shows that.
        "both.csv": ["2,25/1/2024,d", *open_dates, "2,1/25/2024,d"],
        "stray.csv": [*open_dates, "two,1/1/2024,a"],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(["Visits", "dose,seen,ward", *lines]))
    whole = idag("predict", "run", *files)
    monkeypatch.setattr("idag_data.tables.reader._CELLS_IN_A_PART", 3 * 24)
    parts = idag("predict", "run", *files)
    printed = [pd.read_csv(io.StringIO(each.out)) for each in (whole, parts)]
    pd.testing.assert_frame_equal(*printed, atol=1e-5)
    assert len(printed[0]) == 2 * 71 and (parts.code, parts.err) == (1, whole.err)
    assert parts.err.count("taken as blank: c, d.") == 2
    assert "both.csv, line 74" in parts.err and "stray.csv, line 73" in parts.err
