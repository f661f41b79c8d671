"""What users stored with a release opens in every later one. Never regenerate these fixtures."""

import json
import shutil

import pytest

from tests.support import ROOT, write_hospitals


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(tmp_path / "patients.csv")
    return shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")


def test_a_version_1_run_scores_as_it_did_and_continues(run, idag):
    stored = json.loads((run / "result.json").read_text())
    idag("evaluate", run, "--data", "patients.csv", "--json", run / "again.json")
    again = json.loads((run / "again.json").read_text())["scores"]["Hungary"]
    assert again["loss"] == pytest.approx(stored["test_loss"], rel=1e-4)

    outcome = idag(
        *("train", "--data", "patients.csv", "--label", "num", "--positive", ">0", "--out", run),
        *("--domain", "dataset", "--ignore", "id", "--missing", "chol=0", "--algorithm", "idag"),
        *("--test-domain", "Hungary", "--set", "model.widths=4", "--steps", 60),
    )
    assert outcome.code == 0
    assert "Resuming at step 50" in outcome.err


def test_a_newer_version_is_refused(run, idag):
    description = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(description | {"format_version": 99}))
    assert "needs a newer release" in idag("predict", run, "patients.csv").err
