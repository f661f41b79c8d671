import json

import networkx
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from idag_bench import synthetic


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, domains = synthetic.cause_label_effect("quiet child", 400, np.random.default_rng(0))
    frame = pd.DataFrame(X.round(4), columns=["dose", "$marker_$", "outcome"])
    frame["site"] = np.array(["NA", "north", "south"])[domains]
    frame.to_csv("table.csv", index=False)
    return frame


@pytest.fixture
def discover(idag, frame):
    def run(*arguments, table="table.csv"):
        return idag(
            "discover", table, "--out", "out", "--domain", "site", "--bootstrap", 5, *arguments
        )

    return run


def edges():
    return {(row.cause, row.effect): row for row in pd.read_csv("out/edges.csv").itertuples()}


def test_a_target_gets_its_parents_a_test_and_a_predictor(discover, frame, tmp_path):
    (tmp_path / "truth.csv").write_text("Cause;Effect\ndose;outcome\n$marker_$;outcome\n")
    outcome = discover("--target", "Outcome", "--truth", "truth.csv")
    assert "Parents of outcome: dose\n" in outcome.out
    assert "behaves alike in all domains" in outcome.out
    assert "Hamming distance 1, precision 0.50, recall 0.50" in outcome.out
    assert set(edges()) == {("dose", "outcome"), ("outcome", "$marker_$")}
    edge, (slope, intercept) = edges()["dose", "outcome"], np.polyfit(frame.dose, frame.outcome, 1)
    assert (edge.weight, edge.confidence, edge.settled) == (pytest.approx(slope, 1e-4), 1, True)
    predictor = json.loads((tmp_path / "out/discovery.json").read_text())["predictor"]
    assert [predictor["weights"]["dose"], predictor["intercept"]] == pytest.approx(
        [slope, intercept]
    )
    assert imread("out/graph.png").std() > 0.02


def test_awkward_columns_are_handled_or_named(discover, frame):
    rng = np.random.default_rng(1)
    frame.assign(
        note=[f"case {row}" for row in range(len(frame))],
        unit=1,
        grams=frame.dose * 1000,
        rare=np.where(rng.random(len(frame)) < 0.9, np.nan, rng.random(len(frame))),
        sex=rng.choice(["f", "m", ""], len(frame), p=[0.55, 0.4, 0.05]),
        ward=rng.choice(["a", "b", "c"], len(frame)),
    ).to_csv("messy.csv", sep=";", decimal=",", index=False)
    outcome = discover("--target", "outcome", "--require", "sex->dose", table="messy.csv")
    for warning in (
        "'note': it is text",
        "'unit': it is constant",
        "'grams': it duplicates 'dose'",
    ):
        assert warning in outcome.err
    assert "'rare'" in outcome.err
    assert "rows, for empty cells" in outcome.err
    assert set(edges()) == {("sex", "dose"), ("dose", "outcome"), ("outcome", "$marker_$")}


def test_unsettled_directions_are_reported_and_a_forbidden_edge_settles_them(idag, frame):
    frame[frame.site == "north"].to_csv("one.csv", index=False)
    command = ("discover", "one.csv", "--out", "out", "--bootstrap", 0)
    assert "cannot settle the direction of 2" in idag(*command).out
    assert "cannot settle" not in idag(*command, "--forbid", "*->dose").out
    assert [edge.settled for edge in edges().values()] == [True, True]


def test_a_drug_of_four_levels_is_one_cause_with_three_effects(idag, frame, tmp_path):
    rng = np.random.default_rng(0)
    drug = rng.choice(4, 2000, p=[0.4, 0.2, 0.2, 0.2])
    response = np.array([0, 2, -2, 1])[drug] + rng.normal(size=2000)
    pd.DataFrame({"response": response, "drug": np.array([*"wxyz"])[drug]}).to_csv("d.csv", index=0)
    (tmp_path / "truth.csv").write_text("cause,effect\ndrug=x,response\ndrug=y,response\n")
    outcome = idag("discover", "d.csv", "--target=response", "--truth=truth.csv", "--out=out")
    assert list(edges()) == [("drug", "response")]
    assert "Hamming distance 0" in outcome.out
    assert "drug=y, against w" in outcome.out
    found = json.loads((tmp_path / "out/discovery.json").read_text())
    shifts = {effect["term"]: effect["total"]["value"] for effect in found["effects"]}
    assert shifts == pytest.approx({"drug=x": 2, "drug=y": -2, "drug=z": 1}, abs=0.15)
    assert found["predictor"]["weights"] == pytest.approx(shifts)
    assert "make the target binary" in idag("discover", "d.csv", "--target=drug", "--out=again").out


def test_the_graph_files_keep_every_name(discover, frame, tmp_path):
    name = 'dose "µg" \\ a&b'
    frame.rename(columns={"dose": name}).to_csv("odd.csv", index=False)
    discover("--target", "outcome", table="odd.csv")
    graph = networkx.read_gml("out/graph.gml")
    assert set(graph.edges) == set(edges()) == {(name, "outcome"), ("outcome", "$marker_$")}
    assert graph.edges[name, "outcome"]["weight"] == pytest.approx(1, abs=0.1)
    dot = (tmp_path / "out/graph.dot").read_text(encoding="utf-8")
    assert r'"dose \"µg\" \\ a&b" -> "outcome" [label="0.973", style=solid];' in dot


def test_intervened_and_kind_ignore_case_and_allow_equals_signs(discover, frame, tmp_path):
    frame.replace({"site": {"north": "dose=high"}}).to_csv("trial.csv", index=False)
    discover("--intervened=Dose=High=dose", "--kind", "Outcome = continuous", table="trial.csv")
    found = json.loads((tmp_path / "out/discovery.json").read_text())
    assert found["intervened"] == {"dose=high": ["dose"]}
    assert edges()["dose", "outcome"].settled


def test_categories_under_other_names_are_a_duplicate(discover, frame):
    ward = np.random.default_rng(0).choice(3, len(frame))
    frame.assign(ward=np.array([*"abc"])[ward], code=(ward + 1) % 3).to_csv("w.csv", index=False)
    assert "'code': it duplicates 'ward'" in discover(table="w.csv").err


@pytest.mark.slow
def test_no_set_of_parents_passes_on_the_heart_disease_table(idag, shared, tmp_path):
    outcome = idag(
        *("discover", shared / "tables/heart-disease.csv", "--out", tmp_path, "--bootstrap", 0),
        *("--domain", "dataset", "--target", "num", "--positive", ">0", "--ignore", "id"),
        *("--missing", "chol=0"),
    )
    assert "no set of parents passes" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "outcom"], "Did you mean outcome"),
        (["--target", "site"], "both the target and the domain"),
        (["--score", "likelyhood"], "Did you mean likelihood"),
        (["--forbid", "dos->outcome"], "Did you mean dose"),
        (["--intervened", "nort=dose"], "Did you mean north"),
        (["--intervened", "dose"], "SITE=VARIABLE"),
        (["--kind", "dose=count"], "dose is not a count"),
        (["--mechanisms", "curvs"], "Did you mean curves"),
        (["--false-discovery-rate", "5"], "between 0 and 1"),
        (["--forbid", "dose-"], "in quotes"),
        (["--require", "dose->outcome", "--require", "outcome->dose"], "cycle"),
        (["--ignore", "dose", "--ignore", "outcome"], "needs two columns"),
    ],
)
def test_a_mistake_is_explained_and_writes_no_files(discover, tmp_path, arguments, message):
    outcome = discover(*arguments)
    assert outcome.code == 1
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()
