import json


def test_bench_dag_reports_every_case_with_its_error(idag, tmp_path):
    outcome = idag("bench", "dag", "--nodes", 17, "--repeats", 2, "--json", tmp_path / "dag.json")
    assert outcome.code == 0
    rows = json.loads((tmp_path / "dag.json").read_text())["results"]
    ours = [row for row in rows if row["method"] == "idag_jax"]
    assert [row["matrix"] for row in ours] == ["initial", "mid-training", "dense"]
    assert all(max(row["h_error"], row["gradient_error"]) < 1e-4 for row in ours)
    assert all(row["h_error"] < 0.05 for row in rows)
    assert "jax.scipy expm, autodiff" in outcome.out


def test_a_json_path_that_cannot_be_written_is_refused_before_timing(idag, tmp_path):
    outcome = idag("bench", "dag", "--json", tmp_path / "absent" / "dag.json")
    assert outcome.code == 1
    assert "Timing" not in outcome.err
