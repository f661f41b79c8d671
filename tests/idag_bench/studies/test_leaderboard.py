import json

import jax
import numpy as np
import pandas as pd
import pytest

from idag_bench.settings.parsing import read_toml
from idag_bench.settings.registry import ALGORITHMS
from idag_bench.studies.reproduce import leaderboard
from idag_bench.studies.reproduce.experiment import Overrides
from idag_bench.studies.reproduce.leaderboard import read_benchmarks, study_of
from idag_bench.studies.reproduce.preset import PRESETS
from tests.support import write_hospitals

PRESET = """
[experiment]
kind = "leaderboard"

[tables]
steps = 3
model.widths = [4]
sweep = { seeds = 1, test_domains = ["group 1", "group 2"] }

[files]
"h.csv" = { label = "age", task = "regression", domain = "ward", ignore = "id" }
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "tables").mkdir()
    frame = pd.read_csv(write_hospitals(path := tmp_path / "tables" / "h.csv"))
    frame.assign(ward=frame["id"] % 7).to_csv(path, index=False)
    (tmp_path / "mine.toml").write_text(PRESET)
    return tmp_path


@pytest.mark.slow
def test_a_tables_column_is_the_error_over_erms(idag, root, monkeypatch):
    monkeypatch.setattr(leaderboard, "_TIMED_STEPS", 2)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Later tests reuse the programs.
    flags = ["--data-dir", root, "--out", root / "out", "--method=sd", "--method=rsc"]
    outcome = idag("reproduce", root / "mine.toml", *flags, "--set=sd.penalty_weight=100")
    assert outcome.code == 0, outcome.err
    rows = {line.split()[0]: line.split()[1:] for line in outcome.out.splitlines() if line.strip()}

    def error(method):
        paths = (root / "out/h/runs" / method).glob("*/*/result.json")
        results = [json.loads(path.read_text()) for path in paths]
        assert len(results) == 2
        return np.mean([each["scores"][each["test_domain"]]["rmse"] for each in results])

    assert [rows["erm"][0], rows["sd"][0]] == ["1.000", f"{error('sd') / error('erm'):.3f}"]
    assert float(rows["sd"][1]) > 0 and "rsc" not in rows
    copy = pd.read_csv(root / "out/tables/h.csv")
    assert copy["ward"].nunique() == 4 and copy.groupby(copy["id"] % 7)["ward"].nunique().max() == 1


def test_the_preset_leaves_out_only_what_needs_class_names(tmp_path):
    tables = read_toml(PRESETS["leaderboard"], dict) | {"files": {}}
    benchmarks = read_benchmarks(
        tables, Overrides({"data_dir": tmp_path}, {}, [], [], (0, 1)), tmp_path
    )
    named = {name for each in benchmarks for name in study_of(each, [*ALGORITHMS]).methods}
    assert set(ALGORITHMS) - named == {"zero-shot"}


def test_missing_data_is_named(idag, tmp_path):
    assert "Give --data-dir" in idag("reproduce", "leaderboard", "--out", tmp_path).err
    outcome = idag("reproduce", "leaderboard", "--data-dir", tmp_path, "--out", tmp_path / "out")
    assert outcome.code == 1 and "heart-disease.csv" in outcome.err
