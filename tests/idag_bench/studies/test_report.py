import json
import math
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import idag_bench
from idag_bench.output import formats
from idag_bench.output.table import Table
from idag_bench.studies.reports import paired
from idag_bench.studies.reports.tables import sweep_table
from idag_bench.studies.reports.writing import rendered
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.trials import SweepTrial
from idag_data.pipeline.runtime import tensorflow
from tests.support import ROOT, write_hospitals

NASTY = r"<script>x</script> $\frac{ | *a* _b_ [c](d) & 5% `e` #~^"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def sweep_of(path, methods, score="accuracy", data="d"):
    """Each method has a list of seeds for each domain; None is a run that is missing.

    A method's algorithm is the first word of its name, and it trains on what follows "from".
    """
    folder, runs = SweepFolder(path), []
    for method, domains in methods.items():
        for domain, seeds in domains.items():
            for seed, value in enumerate(seeds):
                trial = SweepTrial(method, domain, seed, 0, None, {}, 1)
                seen = method.partition(" from ")[2] or "seen"
                result = {"scores": {domain: {score: value}, seen: {score: 1}}}
                result |= {"train_domains": [seen], "last": {"step": 1}, "views_saw": None}
                result |= {"algorithm": re.match(r"\w*", method)[0], "select_by": score}
                runs.append((trial, value is not None and result | {"selection": "validation"}))
    facts = {"data": data, "data_fingerprint": "", "selection": "validation", "keep_weights": None}
    folder.add([(trial, None) for trial, _ in runs], facts)
    for trial, result in runs:
        folder.run(trial).path.mkdir(parents=True)
        if result:
            folder.run(trial).finish(result)
    return sweep_table(folder, None, None)


def table_of(tmp_path, accuracies):
    return sweep_of(tmp_path, {"m": accuracies})


def bold(table):
    """The bold cells, on which Markdown, LaTeX and HTML must agree."""
    table = replace(table, runs={})
    cells = re.findall(r"\| \*\*(.*?)\*\*", rendered(table, "markdown"))
    assert re.findall("<strong>(.*?)<", rendered(table, "html")) == cells
    assert re.findall(r"\\textbf{(.*?)}", rendered(table, "latex")) == cells
    assert "Bold" not in rendered(table, "text") + rendered(table, "csv")
    return cells


def drawn(seed, domains="abcd", seeds=3, shift=0.0):
    rng = np.random.default_rng(seed)
    return {name: (shift + rng.uniform(0.5, 0.6, seeds)).tolist() for name in domains}


def against_erm(path):
    return idag_bench.report(path).attrs.get("against_erm")


def test_means_standard_errors_and_the_worst_domain(tmp_path):
    table = table_of(tmp_path, {"a": [0.9, 0.8, 0.7], "b": [0.1, 0.2, 0.6]})
    assert table.header == ["method", "a", "b", "average", "worst"]
    assert table.rows == [["m", "80.0 ± 5.8", "30.0 ± 15.3", "55.0 ± 5.0", "30.0 ± 15.3"]]


def test_one_seed_shows_no_spread_and_a_missing_run_is_named(tmp_path):
    table = table_of(tmp_path, {"a": [0.9], "b": [None]})
    assert table.rows == [["m", "90.0", "missing", "missing", "missing"]]
    assert table.notes[-1] == "Missing: m, b, seed 0 draw 0"


def test_names_stay_text_in_markdown_latex_and_csv():
    table = Table(NASTY, ["method", NASTY], [["=1+1\n", "1 ± 2"], [NASTY, "3"]], [NASTY])
    page = Page(MarkdownIt().enable("table").render(formats.markdown(table)))
    assert set(page.tags) == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.texts.count(NASTY) == 4

    latex = re.sub(r"% Needs .*|.*\\resizebox.*", "", formats.latex(table)).replace("r}}", "r}")
    ours = r"\\(begin|end|centering|caption|small|setlength|tabcolsep|(top|mid|bottom)rule|pm"
    ours += r"|text(backslash|less|greater|bar|ascii\w+))"
    assert not re.search(r"\\[a-z]", re.sub(ours, "", latex))
    bare = re.sub(r"\\[&%$#_{}]|\$\\pm\$", "", latex)
    assert (bare.count("&"), bare.count("{")) == (3, bare.count("}"))
    assert not set(bare) & set("%$#_~^")
    assert "'=1+1" in formats.csv(table)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("accuracy", ["80.0", "80.0", "30.0", "55.0", "30.0"]),
        ("rmse", ["0.7", "0.1", "0.4", "0.7"]),
        ("loss", ["0.7", "0.1", "0.4", "0.7"]),
        ("calibration_error", ["0.700", "0.100", "0.400", "0.700"]),
    ],
)
def test_bold_follows_the_scores_direction_and_the_printed_ties(tmp_path, score, expected):
    methods = {"x": (0.8004, 0.2), "y": (0.7996, 0.3), "z": (0.7, 0.1)}
    methods = {name: {"a": [a], "b": [b]} for name, (a, b) in methods.items()}
    assert bold(sweep_of(tmp_path, methods, score)) == expected


def test_bold_needs_another_row_on_the_same_domains(tmp_path):
    assert bold(table_of(tmp_path / "alone", {"a": [0.9]})) == []
    methods = {
        "x": {"a": [0.6], "b": [0.2]},
        "y": {"a": [0.5], "b": [0.1]},
        "missing": {"a": [None], "b": [None]},
        "x from b": {"a": [0.9]},
    }
    assert bold(sweep_of(tmp_path / "four", methods)) == ["20.0", "40.0", "20.0", "90.0"]


def test_the_unit_is_the_domain_and_p_is_scipys(tmp_path):
    methods = {"x": drawn(1, shift=0.2), "ERM": drawn(2), "y": drawn(3)}
    table, found = sweep_of(tmp_path, methods), against_erm(tmp_path)
    means = {name: np.mean(list(own.values()), axis=1) for name, own in methods.items()}
    x, y = (stats.ttest_rel(means[name], means["ERM"]).pvalue for name in "xy")
    assert found["x"] == pytest.approx(
        {"against": "ERM", "difference": (means["x"] - means["ERM"]).mean(), "pairs": 12}
        | {"domains": 4, "ahead in": 4, "p": x, "Holm's p": 2 * x}
    )
    assert (found["y"]["p"], found["y"]["Holm's p"]) == pytest.approx((y, y))
    for format in ("text", "markdown", "latex", "html"):
        assert "The unit is the domain" in rendered(replace(table, runs={}), format)
    assert len(rendered(table, "csv").splitlines()) == 4
    assert list(idag_bench.report(tmp_path)) == [*"abcd", "average", "worst"]


def test_only_whole_pairs_count_and_a_lower_error_is_ahead(tmp_path):
    erm = {"a": [5, 50], "b": [None, 7], "c": [9, 9], "d": [1, None]}
    mine = {"a": [4, None], "b": [70, 5], "c": [7, 5], "d": [None, 1]}
    table = sweep_of(tmp_path, {"erm": erm, "x": mine}, "rmse").against_erm
    # The domains give −1, −2 and −3, so t = −2√3; on 2 degrees of freedom, p = 1 − √(12 / 14).
    assert table.rows == [["x", "erm", "-2 ± 0.5774", "4", "3", "3", "0.074", "0.074"]]
    assert "below 0 favours" in table.notes[1]


def test_with_one_held_out_domain_the_unit_is_the_seed(tmp_path):
    methods = {"erm": drawn(0, "a", 5), "x": drawn(1, "a", 5)}
    assert "nothing of other domains" in sweep_of(tmp_path, methods).against_erm.notes[0]
    expected = stats.ttest_rel(methods["x"]["a"], methods["erm"]["a"]).pvalue
    found = against_erm(tmp_path)["x"]
    assert (found["seeds"], found["p"]) == pytest.approx((5, expected))


@pytest.mark.parametrize(
    ("names", "domains", "seeds"),
    [(("x", "y"), "abc", 1), (("erm",), "abc", 1), (("erm", "x"), "ab", 4), (("erm", "x"), "a", 2)],
)
def test_no_test_without_erm_or_enough_units(tmp_path, names, domains, seeds):
    table = sweep_of(tmp_path, {name: drawn(at, domains, seeds) for at, name in enumerate(names)})
    assert against_erm(tmp_path) is None
    assert "ERM" not in rendered(table, "latex")


@pytest.mark.parametrize(
    "expected",
    [
        {"erm+swad": "erm", "erm": None, "x": "erm"},
        {"x+swad": "erm+swad", "erm+swad": None},
        {"erm": None, "erm from z": None, "x from z": "erm from z", "x from w": None},
    ],
)
def test_the_baseline_is_erm_on_the_same_training_domains(tmp_path, expected):
    sweep_of(tmp_path, {name: drawn(at, "abc", 1) for at, name in enumerate(expected)})
    found = {name: row["against"] for name, row in against_erm(tmp_path).items()}
    assert found == {name: baseline for name, baseline in expected.items() if baseline}


def test_differences_with_no_spread_are_never_significant(tmp_path):
    erm = {"a": [0.1, 0.7], "b": [0.3, 0.6], "c": [0.5, 0.8]}
    ahead = {name: [value + 0.1 for value in own] for name, own in erm.items()}
    level = {name: [first + 0.1, second - 0.1] for name, (first, second) in erm.items()}
    table = sweep_of(tmp_path, {"erm": erm, "same": erm, "level": level, "ahead": ahead})
    assert [row[-3:] for row in table.against_erm.rows] == [
        ["0", "1.000", "1.000"],
        ["0", "1.000", "1.000"],
        ["3", "undefined", "undefined"],
    ]


def test_holms_correction_by_hand():
    assert paired.holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert paired.holm([math.nan, 0.6, 0.01]) == pytest.approx([math.nan, 1, 0.03], nan_ok=True)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("/home/me/private/sites.csv", "sites.csv"),
        ("../private/PACS/", "PACS"),
        (r"C:\private\sites.csv", "sites.csv"),
        ("..", "data"),
        ("tfds:set/config", "tfds:set/config"),
    ],
)
def test_a_sweeps_title_has_no_folder(tmp_path, data, name):
    assert sweep_of(tmp_path, {"m": {"a": [1]}}, data=data).title.startswith(f"{name}: ")


def test_a_runs_title_has_no_folder(tmp_path):
    (stored,) = (ROOT / "tests/fixtures/sweep-format-1").glob("runs/*/*/*")
    result = shutil.copytree(stored, tmp_path / "run") / "result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"data": "/private/sites.csv"}))
    assert idag_bench.report(result.parent).attrs["title"].startswith("erm on sites.csv, ")


def test_latex_keeps_a_names_dashes_and_accents():
    assert r"a-{}-b !{}` Zürich \\" in formats.latex(Table("t", ["a--b !` Zu\u0308rich"], []))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(tmp_path, packages):
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs booktabs")
    domains = [NASTY, "a_b 5% R&D \\", "Zu\u0308rich, São Paulo, Łódź"]
    methods = {name: drawn(at, domains, 2) for at, name in enumerate(["[x]", "erm", "*y", NASTY])}
    methods[NASTY][NASTY][0] = None
    table = sweep_of(tmp_path / "sweep", methods, "r2", "/private/my_data #1.csv")
    latex = rendered(replace(table, notes=table.notes + table.notes[1:] * 99), "latex")
    assert [latex.count(rf"\{kind}rule") for kind in ("top", "mid", "bottom")] == [2, 2, 2]
    opening = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{latex}\\end{{document}}\n", "utf-8")
    command = ["pdflatex", "-no-shell-escape", "-interaction=batchmode", "paper.tex"]
    code = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60).returncode
    log = (tmp_path / "paper.log").read_text("latin-1")
    assert code == 0, log
    assert "Missing character" not in log
    assert (r"Overfull \hbox" in log) == ("graphicx" not in packages)


@pytest.mark.slow
def test_a_runs_page_is_self_contained_and_tensorboard_has_its_records(idag, tmp_path):
    frame = pd.read_csv(write_hospitals(tmp_path / "patients.csv"))
    frame["num"] = (frame["num"] > 0).map({True: NASTY, False: "well"})
    frame["dataset"] = frame["dataset"].replace({"Cleveland": NASTY})
    frame.rename(columns={"age": NASTY}).to_csv(tmp_path / "patients.csv", index=False)
    run = tmp_path / "run"
    for steps in (10, 20):
        idag(
            *("train", "--data", tmp_path / "patients.csv", "--label=num", "--domain=dataset"),
            *("--algorithm=idag", "--backbone=linear", "--test-domain=Hungary", "--swad"),
            *("--steps", steps, "--tensorboard", "--out", run),
        )
    page = Page(idag("report", run, "--format=HTML").out)
    assert "script" not in page.tags
    assert page.texts.count(NASTY) == 3
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 2
    result = json.loads((run / "result.json").read_text())
    right = sum(count for true, predicted, count in result["confusion"] if true == predicted)
    assert right == round(100 * result["test_accuracy"])
    assert result["graph"]["h"] != result["last"]["graph"]["h"]
    assert f"h = {result['graph']['h']:.3g}" in idag("report", run).out
    assert "neither a run nor a sweep" in idag("report", tmp_path).err

    (events,) = (run / "tensorboard").iterdir()
    logged = {
        event.step: value.simple_value
        for event in tensorflow().compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "loss"
    }
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert logged == pytest.approx({r["step"]: r["loss"] for r in records if "loss" in r})
