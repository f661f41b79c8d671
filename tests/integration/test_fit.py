"""`idag fit`, the table default of `idag train`, and predictions that know their limits."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import idag_bench
from idag_bench.applied.fitting import columns
from idag_bench.applied.fitting.findings import summary_table
from idag_jax.solvers.lbfgs import Status
from tests.support import HOSTILE, clinics


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    clinics().to_csv(folder / "clinics.csv", index=False)
    idag_bench.fit(folder / "clinics.csv", label="ill", domain="site", out=folder / "run")
    return folder


@pytest.fixture(autouse=True)
def workspace(fitted, monkeypatch):
    monkeypatch.chdir(fitted)


@pytest.mark.slow
def test_each_site_is_scored_by_models_that_never_saw_it():
    frame, found = clinics(), json.loads(Path("run/fit.json").read_text())
    x, own = frame.drop(columns=["site", "ill"]), frame.site == "b"
    scores = next(each["scores"] for each in found["sites"] if each["site"] == "b")
    theirs = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~own], frame.ill[~own])
    expected = roc_auc_score(frame.ill[own], theirs.decision_function(x[own]))
    assert scores["scikit-learn linear"] == pytest.approx(expected, abs=1e-3)
    assert scores["the mean"] == 0.5
    alone = idag_bench.train(frame, label="ill", domain="site", test_domain="b", out="without-b")
    assert scores["auto"] == pytest.approx(alone["scores"]["b"]["auc"], abs=0.01)
    assert list(alone["scores"]) == ["b"] and alone["auto"]["shortcuts"] == ["echo"]


def test_the_command_says_what_to_expect_and_which_columns_change(idag):
    outcome = idag("fit", "clinics.csv", "--label=ill", "--domain=site", "--out=run")
    assert outcome.code == 0 and "left-out folds" not in outcome.err
    for words in (
        "Expect AUC 0.7",
        f"Its worst site is {HOSTILE}",
        "wins here",
        "The references use echo, which looks like a shortcut",
        "Left out as a shortcut: echo",
        "Act alike from site to site: steady.",
        "Change sign from site to site: turns.",
    ):
        assert words in outcome.out
    first, *_ = json.loads(Path("run/fit.json").read_text())["columns"]
    assert first["column"] == "steady" and first["importance"] > 0.8


def test_the_page_stands_alone_and_keeps_names_as_text(idag):
    page = Path("run/report.html").read_text()
    assert page.count('src="data:image/png') >= 2 and "://" not in page
    assert "Which columns the model uses" in page
    assert "<b>" not in page and "&lt;b&gt;$x^{$" in page
    assert idag("report", "run", "--format=html").out == page
    assert idag_bench.report("run").loc["the mean", "mean"] == 0.5


def test_a_winning_reference_is_named_and_small_sites_do_not_count():
    def site(name, ours, counted=True):
        scores = {"auto": ours, "the mean": 2.0, "linear": 3.0}
        return {"site": name, "rows": 50, "scores": scores, "covered": 0.9, "counted": counted}

    found = {"score": "rmse", "data": "d", "classes": [], "coverage": 0.9, "columns": [0]}
    found |= {"shortcuts": [], "domains": 3, "folds": 3}
    table = summary_table(found | {"sites": [site("a", 1), site("b", 4), site("c", 99, False)]})
    assert table.rows[0] == ["auto", "b", "2.5", "2.121", "4"]
    assert table.notes[1].startswith("The mean wins here: 2 against 2.5, and ahead at 1 of 2 sites")


@pytest.mark.parametrize(
    ("slopes", "expected"),
    [
        ([1, 1.1, 0.9], columns.ALIKE),
        ([0.5, 1, 2], columns.STRENGTH),
        ([1, 1, -0.5], columns.SIGN),
        ([1, 1, -0.1], columns.STRENGTH),
        ([0.1, -0.1, 0], columns.NO_TREND),
        ([1], columns.UNKNOWN),
    ],
)
def test_slopes_are_compared_with_their_noise(slopes, expected):
    assert columns.compare_slopes(np.array(slopes), np.full(len(slopes), 0.01)) == expected


def test_a_slope_says_whether_newtons_method_converged():
    x, noise, other = np.random.default_rng(0).normal(size=(3, 20_000))
    assert columns._slope(x, other, 1.0 * (x > noise), True)[2] is Status.CONVERGED
    assert columns._slope(x, other, 1.0 * (x > 0), True)[2] is Status.ITERATION_LIMIT


def test_sets_cover_new_rows(idag):
    (new := clinics(3000, seed=1)).drop(columns="ill").to_csv("new.csv", index=False)
    outcome = idag("predict", "run", "new.csv", "--coverage=0.9")
    found = pd.read_csv(io.StringIO(outcome.out), dtype=str)
    assert list(found) == ["input", "label", "probability", "set"] and not outcome.err
    inside = [str(y) in own.split("|") for y, own in zip(new.ill, found.set, strict=True)]
    assert 0.88 < np.mean(inside) < 0.97 and set(found.set) == {"0", "1", "0|1"}
    flags = idag_bench.load_run("run").covering(new, 0.9)
    assert flags[np.arange(3000), new.ill].tolist() == inside


def test_predict_names_the_columns_that_are_unlike_every_site(idag):
    model, new = idag_bench.load_run("run"), clinics(300, seed=1)
    with warnings.catch_warnings(action="error"):
        model(new[new.site == "a"]), model(new[:1])
    new.assign(steady=new.steady + 2.5, turns=np.nan).to_csv("odd.csv", index=False)
    outcome = idag("predict", "run", "odd.csv")
    assert outcome.code == 0 and "unlike every training site in steady" in outcome.err
    with pytest.warns(UserWarning, match="1 of 1 rows .* range seen in turns"):
        model(new[:1].assign(turns=50))


@pytest.mark.slow
def test_outliers_and_skew_do_not_wreck_a_regression(idag):
    def prices(seed):
        rng = np.random.default_rng(seed)
        size, age = rng.normal(size=(2, 600))
        price = 1e6 + 2 * size - age + rng.normal(size=600) / 2
        return pd.DataFrame({"size": np.exp(3 * size), "age": age, "price": price})

    frame, new = prices(0).assign(town=np.arange(600) % 2), prices(1)
    frame.loc[0, "age"], frame.loc[1, "price"] = 1e15, -1e15
    idag_bench.train(frame, label="price", domain="town", out="prices")
    new.to_csv("prices.csv", index=False)
    found = pd.read_csv(io.StringIO(idag("predict", "prices", "prices.csv", "--coverage=0.9").out))
    assert np.sqrt(np.mean((found.label - new.price) ** 2)) < 0.7
    assert 0.85 < new.price.between(found.lower, found.upper).mean() < 0.98


def test_one_site_is_split_at_random_and_the_report_says_so(idag):
    clinics(48).drop(columns="site").to_csv("one.csv", index=False)
    outcome = idag("fit", "one.csv", "--label=steady", "--out=one")
    assert "4 random parts of it, and say nothing of another site" in outcome.out


@pytest.mark.slow
def test_a_sweep_takes_auto_beside_a_trained_method():
    options = {"label": "ill", "domain": "site", "test_domain": "a", "draws": 1, "seeds": 1}
    table = idag_bench.sweep(clinics(75), algorithm=["auto", "erm"], steps=2, out="both", **options)
    assert table.loc["auto", "a"] > 0.6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fit", "clinics.csv", "--label=ill", "--algorithm=erm", "--out=no"], "idag sweep"),
        (["fit", "clinics.csv", "--out=no"], "--label"),
        (["fit", "clinics.csv", "--label=ill", "--views=resample:echo", "--out=no"], "no views"),
        (["train", "--data=clinics.csv", "--label=ill", "--backbone=mlp", "--out=no"], "--algo"),
        (["predict", "run", "clinics.csv", "--coverage=90"], "between 0 and 1"),
        (["predict", "run", "clinics.csv", "--coverage=.9", "--class-shares=1=.5"], "only one"),
    ],
)
def test_a_bad_option_is_refused_in_one_sentence(idag, arguments, words):
    outcome = idag(*arguments)
    assert outcome.code == 1 and words in outcome.err and not Path("no").exists()


@pytest.mark.slow
def test_the_benchmark_runs_on_a_list_of_tables(idag):
    clinics(150).drop(columns=["echo", "turns"]).to_csv("small.csv", index=False)
    files = '[files]\n"small.csv" = { label = "ill", domain = "site" }'
    Path("own.toml").write_text(f'[experiment]\nkind = "tables"\n{files}')
    outcome = idag("reproduce", "own.toml", "--data-dir=.", "--out=own")
    plain, planted = (line.split() for line in outcome.out.splitlines() if line[:5] == "small")
    ours, _, *theirs, ratio = map(float, plain[2:-1])
    assert ratio == pytest.approx((1 - ours) / (1 - max(theirs)), abs=0.01)
    assert planted[1] == "100%" and planted[2][0] == planted[3][0] == "-"
    assert (
        "lacks heart-disease.csv" in idag("reproduce", "tables", "--data-dir=.", "--out=nine").err
    )


def test_a_label_of_too_many_classes_is_refused_before_any_work(idag):
    clinics(600).assign(ill=[f"n{row // 2}" for row in range(600)]).to_csv("ids.csv", index=False)
    outcome = idag("fit", "ids.csv", "--label=ill", "--domain=site", "--out=ids")
    assert outcome.code == 1 and "at most 200 classes, not 300" in outcome.err


@pytest.mark.slow
def test_sites_of_one_class_each_are_scored_by_accuracy():
    frame = clinics(48).assign(site=lambda f: 2 * (f.index % 4) + f.ill)
    idag_bench.fit(frame, label="ill", domain="site", out="patients")
    table = idag_bench.report("patients")
    assert "accuracy" in table.attrs["title"] and table.loc["auto", "mean"] > 0.8
