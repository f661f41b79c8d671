"""`idag explain`, the `children` of a result, and the drawing of causes, label and effects."""

import dataclasses
import json
import shutil
from html import escape
from pathlib import Path

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest

import idag_bench
import idag_jax
from idag_bench.applied.explaining.children import unseen_strengths
from idag_bench.applied.explaining.measure import _summary
from idag_bench.output.diagram import around_label
from idag_bench.output.figures import diagram_figure
from idag_bench.settings.components import components_of
from idag_data import InputError
from idag_jax.invariance import Children
from tests.support import ROOT, write_hospitals, write_pictures

HOSTILE = '<b>"$x^{$'
ERM = components_of({"algorithm": "erm"}).algorithm


def clinics():
    """`cause` decides the label. The hostile column echoes it, and reverses at the last site."""
    rng, site = np.random.default_rng(0), np.arange(4000) % 4
    cause, noise = rng.normal(size=(2, 4000))
    ill = 2 * cause + rng.logistic(size=4000) > 0
    echo = np.array([0.5, 1, 2, -1])[site] * (2 * ill - 1) + rng.normal(size=4000)
    names = {"site": np.array(["a", "b", f"c{HOSTILE}", "new"])[site], "ill": ill}
    return pd.DataFrame({"cause": cause, "noise": noise, HOSTILE: echo} | names)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def idag_run(tmp_path_factory):
    options = {"algorithm": "idag", "backbone": "linear", "steps": 100, "learning_rate": 0.02}
    out = tmp_path_factory.mktemp("idag_run")
    return idag_bench.train(
        clinics(), label="ill", domain="site", test_domain="new", out=out, **options
    )


@pytest.fixture
def stored():
    write_hospitals(Path("patients.csv"))
    return shutil.copytree(ROOT / "tests/fixtures/run-format-1", Path("run"))


def test_a_result_names_the_children_by_domain_and_column(idag_run):
    children = json.loads((idag_run.path / "result.json").read_text())["children"]
    (child,) = children["each"]
    assert children["count"] == 1 and list(child["columns"]) == [HOSTILE]
    expected = {"a": 0.5, "b": 1, f"c{HOSTILE}": 2}
    assert child["strengths"] == pytest.approx(expected, abs=0.25)
    assert f"child 1 ({HOSTILE}), from 0." in children["summary"]
    last = pd.read_csv(idag_run.path / "graph.csv").iloc[-1]
    assert (last["feature"], last["mask"]) == (child["name"], 0)


def test_a_planted_effect_is_shown_reversed_and_unused(idag_run):
    explanation = idag_bench.explain(idag_run, clinics(), out="pages/page.html")
    (child,), columns = (
        explanation["children"],
        {each["column"]: each for each in explanation["columns"]},
    )
    assert child["unseen_strengths"] == pytest.approx({"new": -1}, abs=0.25)
    assert columns["cause"]["change"] > 3 * columns[HOSTILE]["change"]
    assert abs(columns[HOSTILE]["children"][0]) > 0.8 > 0.2 > abs(columns["noise"]["children"][0])
    assert (
        explanation["graph"]["left_out"] == [child["name"]]
        and explanation["graph"]["label"] == "ill"
    )
    page = Path("pages/page.html").read_text()
    assert page == explanation.html and json.loads(json.dumps(explanation))["summary"] in repr(
        explanation
    )
    assert HOSTILE not in page and escape(HOSTILE) in page and "://" not in page
    assert f'srcdoc="{escape(page)}"' in explanation._repr_html_()


def test_an_unseen_domains_strength_needs_a_training_domain_for_its_sign():
    rng, domain = np.random.default_rng(0), np.repeat(["seen", "new"], 2000)
    y = rng.normal(size=(4000, 1))
    values = np.where(domain == "seen", -2, 1) * y[:, 0] + rng.normal(size=4000)
    measured = unseen_strengths(values, y, domain, {"seen": 2.0})
    assert measured == pytest.approx({"new": -1}, abs=0.1)
    assert unseen_strengths(values, y, domain, {"absent": 2.0}) == {}


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_release_is_explained(version, idag):
    write_hospitals(Path("patients.csv"))
    run = shutil.copytree(ROOT / f"tests/fixtures/run-format-{version}", "run")
    outcome = idag("explain", run, "--data=patients.csv", "--views=resample:age", "--out=p.html")
    assert outcome.code == 0 and outcome.out.startswith("Nothing was removed: ")
    page = Path("p.html").read_text()
    assert page.count("Nothing was removed") == 1 and "What was left out" not in page
    assert "oldpeak" in page and "resample:age" in page


def test_explain_replaces_only_its_own_page(stored, idag):
    command = "explain", stored, "--data=patients.csv", "--out"
    idag_bench.report(stored, format="html", out="report.html")
    Path("link.html").symlink_to("patients.csv")
    for name in ("patients.csv", "link.html", "report.html", "run/config.json"):
        before = Path(name).read_bytes()
        assert "did not write it" in idag(*command, name).err
        assert Path(name).read_bytes() == before
    assert "is a folder" in idag(*command, "run").err
    assert [idag(*command, "page.html").code for _ in range(2)] == [0, 0]
    with pytest.raises(InputError, match="label"):
        idag_bench.explain(stored, "patients.csv", lable="num")


@pytest.mark.slow
def test_trees_and_regression_are_explained_by_whole_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"bend": rng.normal(size=300), "noise": rng.normal(size=300)})
    frame["kind"], frame["site"] = rng.choice(["p", "q", "r"], 300), np.arange(300) % 2
    frame["y"] = 1000 * (3 * frame.bend.abs() + (frame.kind == "q"))
    explanation = idag_bench.explain(
        idag_bench.train(frame, label="y", domain="site", out="run"), frame
    )
    assert [each["column"] for each in explanation["columns"]] == ["bend", "kind", "noise"]
    assert (
        0.5 < explanation["columns"][0]["change"] < 2
        and "deviations of the label" in explanation.html
    )


@pytest.mark.slow
def test_a_kept_effect_is_not_shown_as_removed():
    frame, settings = clinics()[:1600], {"auto.keep_shortcuts": True}
    options = {"label": "ill", "domain": "site", "test_domain": "new", "set": settings}
    kept = idag_bench.train(frame, out="run", **options)
    explanation = idag_bench.explain(kept, frame)
    assert explanation["summary"].startswith("The model was told to keep 1 effect")
    assert not explanation["graph"]["left_out"] and "What was left out" not in explanation.html
    assert explanation["children"][0]["model_correlation"] > 0.5


def test_a_result_with_no_children_entry_is_summarised_by_its_report():
    earlier = {"auto": {"summary": "Left out as a shortcut: echo."}}
    summary = _summary(components_of({"algorithm": "auto"}).algorithm, {"count": 0}, earlier)
    assert (
        "earlier release" in summary["summary"] and summary["report"] == earlier["auto"]["summary"]
    )


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Embed(6, 2)(x["ids"])


def reverse(key, x):
    return x | {"ids": x["ids"][..., ::-1]}


def test_nested_inputs_are_explained_and_a_plugin_view_runs_only_when_given():
    ids = np.random.default_rng(0).integers(6, size=(60, 4))
    data = {"ids": ids, "unused": ids > 0}, ids[:, 0] > 2, np.arange(60) % 2
    options = {"algorithm": "erm", "backbone": Embedding, "views": reverse, "steps": 2}
    idag_bench.train(data, out="run", **options)
    explanation = idag_bench.explain("run", data, plugins=[Embedding])
    assert [each["change"] > 1e-6 for each in explanation["columns"]] == [True, False]
    assert not explanation["views"] and "It is a plug-in" in explanation["notes"][0]
    (view,) = idag_bench.explain("run", data, plugins=[Embedding], views=reverse)["views"]
    assert view["change"] > 0


def with_child(values):
    """ERM, but it claims one child, which has these values."""

    def factory(backbone, **keywords):
        algorithm = idag_jax.erm(backbone, **keywords)
        return dataclasses.replace(algorithm, children=lambda state, x: values(x)[:, None])

    children = Children(np.zeros(1), *np.ones((3, 1, 1)), np.array([[1.0], [2.0]]))
    changes = {"factory": factory, "children": lambda state: (children, False)}
    return dataclasses.replace(ERM, name="claims", section="claims", **changes)


def test_pictures_show_the_ends_the_pixels_and_the_views():
    y, domain = np.arange(120) % 2, np.arange(120) // 60
    x = np.random.default_rng(0).integers(30, size=(120, 6, 6, 2), dtype=np.uint8)
    x[:, 0, 0] = 255 * y[:, None]
    x[:, 5, 5, 0] = 255 * domain
    spec = with_child(lambda x: x[:, 5, 5, 0])
    options = {"backbone": "linear", "steps": 50, "learning_rate": 0.05, "augment": False}
    result = idag_bench.train((x, y, domain), algorithm=spec, out="run", **options)
    explanation = idag_bench.explain(result, (x, y, domain))
    for end, name in (("low", "0"), ("high", "1")):
        assert {each["domain"] for each in explanation["children"][0]["ends"][end]} == {name}
    model, (child,) = (
        np.abs(explanation["pixels"]["model"]),
        np.abs(explanation["pixels"]["children"]),
    )
    assert (model.sum(0).argmax(), child.sum(0).argmax()) == (0, 35)
    views = {each["view"]: each["switched"] for each in explanation["views"]}
    assert views["grey"] == 0 and views["flip"] > 0.3
    assert "High end" in explanation.html


@pytest.mark.slow
def test_a_frozen_backbone_is_explained_in_pixels(tiny_backbones):
    pictures, spec = write_pictures(Path("pictures"), 3), with_child(lambda x: x[:, 0])
    options = {"backbone": "dinov2-small", "frozen": True, "image_size": 28, "steps": 2}
    result = idag_bench.train(pictures, algorithm=spec, test_domain="photo", out="run", **options)
    explanation = idag_bench.explain(result, pictures, views="flip")
    assert np.shape(explanation["pixels"]["model"]) == np.shape(
        explanation["pixels"]["children"][0]
    )
    assert (
        np.max(explanation["pixels"]["model"]) == 1
        and len(explanation["children"][0]["ends"]["low"]) == 8
    )
    assert [each["view"] for each in explanation["views"]] == [
        "flip"
    ] and "Child 1" in explanation.html


def test_a_large_graph_is_drawn_as_its_strongest_causes_and_its_effects():
    A, names = np.zeros((514, 514)), [*(f"z{at}" for at in range(512)), HOSTILE]
    A[-1, 1:512], A[511, 0], A[512, -1] = np.arange(1, 512), 2, 1
    diagram = around_label(A, np.arange(513) < 512, names, "ill")
    assert (diagram.left_out, diagram.indirect) == ([HOSTILE], [("z0", "z511", 2)])
    (figure := diagram_figure(diagram)).savefig("graph.png")
    x = {text.get_text(): text.get_position()[0] for text in figure.axes[0].texts}
    assert x["z0"] < x["z511"] == x["and 503 more"] < x["ill"] < x[HOSTILE] and "z1" not in x
