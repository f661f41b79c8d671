"""What users stored with a release opens in every later one. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import pytest

import idag_data
from idag_data.views.stored import with_views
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


def test_a_version_1_run_is_reported(run, idag):
    accuracy = json.loads((run / "result.json").read_text())["test_accuracy"]
    assert f">{100 * accuracy:.1f}<" in idag("report", run, "--format=html").out


def test_a_version_1_sweep_of_a_version_2_run_scores_as_it_did_and_continues(run, idag):
    shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", "sweep")
    (stored,) = Path("sweep").glob("runs/*/*/*/result.json")
    result = json.loads(stored.read_text())
    assert f"{100 * result['test_accuracy']:.1f}" in idag("report", "sweep").out
    idag("evaluate", stored.parent, "--data", "patients.csv", "--json", "again.json")
    again = json.loads(Path("again.json").read_text())["scores"]["Hungary"]
    assert again["loss"] == pytest.approx(result["test_loss"], rel=1e-4)

    outcome = idag(
        *("sweep", "--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset"),
        *("--ignore=id", "--algorithm=erm", "--backbone=linear", "--swad", "--test-domain=Hungary"),
        *("--draws=1", "--seeds=1", "--steps=60", "--out=sweep"),
    )
    assert outcome.code == 0
    assert json.loads(stored.read_text())["swad"] == {"first_step": 1, "last_step": 60}


def test_version_1_views_still_pair_with_their_images():
    dataset = idag_data.load(ROOT / "tests/fixtures/views-format-1/pictures", image_size=8)
    viewed = with_views(dataset, ROOT / "tests/fixtures/views-format-1/views", ["photo"], None)
    (view,) = viewed.domains["photo"].views.values()
    assert view.pixels().shape == (2, 8, 8, 3)


def test_a_version_2_run_with_settings_that_it_never_read_scores_as_it_did_and_continues(run, idag):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-2", Path("second"))
    stored = json.loads((run / "result.json").read_text())
    idag("evaluate", run, "--data", "patients.csv", "--json", "again.json")
    again = json.loads(Path("again.json").read_text())["scores"]["Hungary"]
    assert again["loss"] == pytest.approx(stored["test_loss"], rel=1e-4)
    outcome = idag(
        *("train", "--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset"),
        *("--ignore=id", "--test-domain=Hungary", "--algorithm=idag+rice", "--out", run),
        *("--views=resample:chol", "--set=model.widths=4", "--set=weight_decay=1e-3", "--steps=60"),
    )
    assert (outcome.code, "Resuming at step 50" in outcome.err) == (0, True)


def test_a_version_1_discovery_serves_as_the_truth_of_a_new_one(run, idag):
    stored = ROOT / "tests/fixtures/discovery-format-1"
    outcome = idag(
        *("discover", "patients.csv", "--domain=dataset", "--ignore=id", "--ignore=cp"),
        *("--target=num", "--bootstrap=0", "--truth", stored / "edges.csv", "--out=new"),
    )
    old, new = (json.loads((each / "discovery.json").read_text()) for each in (stored, Path("new")))
    assert (outcome.code, old.keys() - new.keys()) == (0, set())
    assert new["parents"] == old["parents"] == ["age"]
    assert new["comparison"]["hamming_distance"] == 0


CLINICS = ("--label=outcome", "--domain=site")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Copies a fixture, beside the table that it was made from."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/fixtures/clinics.csv", ".")
    return lambda name: Path(shutil.copytree(ROOT / "tests/fixtures" / name, name))


@pytest.mark.parametrize(
    ("name", "options"), [("run-format-3", []), ("run-format-2-cell-errors", ["--ignore=born"])]
)
def test_a_run_on_cells_that_are_now_read_otherwise_scores_as_it_did_and_continues(
    stored, idag, name, options
):
    run = stored(name)
    before, result = (json.loads((run / f).read_text()) for f in ("config.json", "result.json"))
    idag("evaluate", run, "--data=clinics.csv", "--json=again.json")
    again = json.loads(Path("again.json").read_text())["scores"]["c"]
    assert again["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
    outcome = idag(
        *("train", "--data=clinics.csv", *CLINICS, *options, "--algorithm=erm", "--out", run),
        *("--backbone=linear", "--test-domain=c", "--steps=20"),
    )
    assert (outcome.code, "Resuming at step 10" in outcome.err) == (0, True)
    after = json.loads((run / "config.json").read_text())
    assert after["classes"] == before["classes"]
    columns = (each["encoding"]["columns"] for each in (before, after))
    assert all(old.items() <= new.items() for old, new in zip(*columns, strict=True))


def test_a_version_1_fit_is_reported_predicts_and_is_not_fitted_again(stored, idag):
    run = stored("fit-format-1")
    findings = (run / "fit.json").read_text()
    assert "Expect accuracy" in idag("report", run).out
    assert len(idag("predict", run, "clinics.csv").out.splitlines()) == 55
    assert idag("fit", "clinics.csv", *CLINICS, "--out", run).code == 0
    assert (run / "fit.json").read_text() == findings


def test_a_version_2_discovery_serves_as_the_truth_of_a_new_one(stored, idag):
    folder = stored("discovery-format-2")
    ignored = ("id", "smoker", "gene", "stay", "born", "grade", "split", "outcome")
    outcome = idag(
        *("discover", "clinics.csv", "--domain=site", "--target=level", "--bootstrap=0"),
        *(f"--ignore={name}" for name in ignored),
        *("--truth", folder / "edges.csv", "--out=new"),
    )
    old, new = (json.loads((each / "discovery.json").read_text()) for each in (folder, Path("new")))
    assert (outcome.code, old.keys() - new.keys()) == (0, set())
    assert new["comparison"]["hamming_distance"] == 0
