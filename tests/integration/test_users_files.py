"""A command replaces only files that it wrote, and prints no control character."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import idag_bench
from idag_bench.applied.fitting.findings import columns_table
from idag_bench.output.files import atomic_write
from idag_bench.studies.reproduce.experiment import Overrides
from idag_data import InputError
from tests.support import write_pictures

FIXTURES = Path(__file__).parents[1] / "fixtures"
COLUMNS = ("--label=ill", "--domain=ward")
WARD = "\x1b]0;east\x07\x9b2J"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(1)
    frame = pd.DataFrame({"dose": rng.normal(size=90), "age": rng.normal(size=90)})
    frame = frame.assign(ill=np.where(frame.dose > 0, "yes", "no"), ward=[WARD, "w", "n"] * 30)
    frame.loc[:2, "ill"] = ""
    frame.loc[10:20, "dose"] = -99
    frame.to_csv(folder / "wards.csv", index=False)
    options = {"label": "ill", "domain": "ward", "missing": ["dose=-99"], "backbone": "linear"}
    idag_bench.train(folder / "wards.csv", algorithm="erm", steps=10, out=folder / "run", **options)
    return folder


@pytest.fixture(autouse=True)
def inside_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("mine", "command"),
    [
        ("model.onnx", "export run --out model.onnx"),
        ("model.jax", "export run --out model.jax"),
        ("paper.tex", "report run --out paper.tex"),
        ("notes.md", "report run --out notes.md"),
        ("index.html", "report run --out index.html"),
        ("scores.json", "evaluate run --data wards.csv --json scores.json"),
        ("speed.json", "bench dag --json speed.json"),
        ("mine/graph.dot", "discover wards.csv --out mine"),
        ("mine/demo.png", "demo --out mine"),
        ("mine/figure-2.png", "reproduce triangle --out mine"),
        ("mine/fit.json", f"train --data wards.csv {' '.join(COLUMNS)} --out mine"),
        ("run/report.html", f"fit wards.csv {' '.join(COLUMNS)} --out run"),
    ],
)
def test_a_command_does_not_overwrite_a_users_file(idag, mine, command):
    Path("mine").mkdir()
    Path(mine).write_text("a week's work")
    outcome = idag(*command.split())
    assert (outcome.code, "did not write it" in outcome.err) == (1, True)
    assert Path(mine).read_text() == "a week's work"


@pytest.mark.parametrize("source", ["run", FIXTURES / "sweep-format-1"], ids=["run", "sweep"])
@pytest.mark.parametrize(
    ("name", "opening"),
    [("r.md", "**"), ("r.tex", "\\begin"), ("r.html", "<!doctype"), ("r.csv", ""), ("r.txt", "")],
)
def test_a_report_takes_its_format_from_the_suffix_and_is_kept_once_edited(source, name, opening):
    idag_bench.report(source, out=name)
    assert Path(name).read_text().startswith(opening)
    idag_bench.report("run", out=name)
    if name != "r.html":
        Path(name).write_text(Path(name).read_text() + "\nMy conclusion\n")
        with pytest.raises(InputError, match="did not write it"):
            idag_bench.report(source, out=name)


@pytest.mark.parametrize(
    "command",
    ["report run --out r.pdf", "report run --format latex --out r.html", "export run --out r.pt"],
)
def test_a_suffix_of_another_format_is_refused(idag, command):
    assert idag(*command.split()).code == 1
    assert not list(Path().glob("r.*"))


@pytest.mark.parametrize("name", ["model.onnx", "model.jax"])
def test_an_export_replaces_an_export(idag, name):
    pytest.importorskip("onnx")
    assert [idag("export", "run", "--out", name).code for _ in range(2)] == [0, 0]


def test_a_folder_of_another_kind_is_refused(idag):
    shutil.copytree(FIXTURES / "sweep-format-1", "sweep")
    assert "holds a run, not a discovered graph" in idag("discover", "wards.csv", "--out=run").err
    assert "holds a sweep, not a run" in idag("fit", "wards.csv", *COLUMNS, "--out=sweep").err


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_nothing_is_written_inside_the_data(idag, command):
    Path("link").symlink_to(write_pictures(Path("pictures").absolute()))
    outcome = idag(command, "--data=pictures", "--algorithm=erm", "--backbone=mlp", "--out=link/x")
    assert "is inside the data" in outcome.err
    assert not Path("pictures/x").exists()


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    def fail():
        with atomic_write(Path("wards.csv")) as partial:
            partial.write_text("half")
            raise OSError("The disk is full.")

    before = Path("wards.csv").read_bytes()
    with pytest.raises(OSError, match="full"):
        fail()
    assert Path("wards.csv").read_bytes() == before
    assert sorted(path.name for path in Path().iterdir()) == ["run", "wards.csv"]


@pytest.mark.parametrize("format", ["text", "markdown", "latex", "html", "csv"])
def test_every_report_has_the_datas_warnings_and_no_control_character(idag, format):
    assert "3 " in json.loads(Path("run/result.json").read_text())["warnings"][0]
    outcome = idag("report", "run", "--format", format)
    assert "Warning: " in (outcome.err if format == "csv" else outcome.out)
    assert not set(outcome.out + outcome.err) & set("\x1b\x07\x9b")


def test_control_characters_are_escaped_in_tables_and_messages(idag):
    scored = idag("evaluate", "run", "--data=wards.csv")
    refused = idag("evaluate", "run", "--data=wards.csv", "--test-domain=nowhere")
    assert r"\x1b]0;east\x07" in scored.out
    assert not set(scored.out + scored.err + refused.err) & set("\x1b\x07\x9b")


def test_onnx_treats_a_missing_code_as_blank(idag):
    runtime = pytest.importorskip("onnxruntime")
    idag("export", "run", "--out=model.onnx")
    feed = {"dose": np.array([-99, np.nan, 1]), "age": np.zeros(3)}
    probabilities = runtime.InferenceSession("model.onnx").run(None, feed)[1]
    np.testing.assert_array_equal(probabilities[0], probabilities[1])
    np.testing.assert_allclose(probabilities, idag_bench.load_run("run")(feed), atol=1e-5)


@pytest.mark.parametrize("had_finished", [False, True])
def test_an_unfinished_run_is_not_exported(idag, had_finished):
    described = json.loads(Path("run/config.json").read_text())
    described["config"]["steps"] = 20
    Path("run/config.json").write_text(json.dumps(described))
    if not had_finished:
        Path("run/result.json").unlink()
    assert "has not finished: it is at step 10 of 20" in idag("export", "run", "--out=m.jax").err
    assert not Path("m.jax").exists()


def test_a_network_that_was_redefined_does_not_predict():
    import flax.linen as nn

    def network(sign):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return sign * nn.Dense(4)(x)

        return Net

    options = {"label": "ill", "domain": "ward", "algorithm": "erm", "steps": 2}
    idag_bench.train("wards.csv", backbone=network(1), out="own", **options)
    assert idag_bench.load_run("own", [network(1)]).classes == ("no", "yes")
    with pytest.raises(InputError, match="Net has changed since training"):
        idag_bench.load_run("own", [network(-1)])


@pytest.mark.parametrize(
    ("classes", "words"),
    [(["a", "b"], "of class b against a"), (["a", "b", "c"], "all the others")],
)
def test_a_slope_names_its_class(classes, words):
    column = {"column": "dose", "importance": 1.0, "behaviour": "", "class": "b"}
    columns = [column | {"slopes": {"east": [0.5, 0.1]}}]
    table = columns_table({"classes": classes, "shortcuts": [], "columns": columns})
    assert table.rows[0][-2:] == ["+0.50", "b"]
    assert words in table.notes[-1]


def test_a_presets_caption_spells_out_its_options():
    given = Overrides({"steps": 5}, {"test_domains": ["a", "b"]}, ["seed=2"], ["erm"], (0, 1))
    expected = "--steps 5 --test-domain a --test-domain b --method erm --set seed=2"
    assert " ".join(given.options) == expected
