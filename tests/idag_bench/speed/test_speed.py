import importlib.util
import json
import math
import sys

import numpy as np
import pytest

from idag_bench.speed import discovery_peers
from idag_bench.speed.pod import Hardware, roofline, traffic
from idag_bench.speed.step_cases import Measured

pytestmark = pytest.mark.slow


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


def test_bench_discovery_scores_raw_and_standardised_graphs(idag, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "idag_bench.speed.discovery.in_own_process", lambda fit, *given: fit(*given)
    )
    monkeypatch.setitem(sys.modules, "dagma", None)
    assert idag("bench", "discovery", "--nodes", 8, "--json", tmp_path / "out.json").code == 0
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    distance = {(r["graph"], r["data"], r["method"]): r["hamming_distance"] for r in rows}
    assert distance["random", "raw", "least-squares"] == 0
    assert (
        distance["scale-free", "raw", "likelihood"]
        == distance["scale-free", "standardised", "likelihood"]
    )


def test_bench_discovery_scores_every_kind_of_table(idag, tmp_path, monkeypatch):
    for name, value in {"_NODES": 5, "_ROWS": 400, "_RESAMPLES": 2}.items():
        monkeypatch.setattr(f"idag_bench.speed.discovery.{name}", value)
    parts = ("--part=tables", "--part=confidence", "--part=empty", "--seeds=1", "--peer=none")
    assert idag("bench", "discovery", *parts, "--json", tmp_path / "out.json").code == 0
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["part"] for row in rows] == ["tables"] * 4 + ["confidence"] * 11 + ["empty"] * 2
    assert all(0.5 < row["skeleton_F1"] <= 1 for row in rows[:4])
    assert all(row["real_at_0.9"] <= row["real"] <= row["edges"] for row in rows[4:15])


def test_a_peers_undirected_edge_counts_once_and_in_its_favour():
    truth = np.array([[0, 1, 0], [0, 0, 0], [0, 0, 0]], bool)
    marks = np.array([[0, -1, -1], [-1, 0, -1], [1, -1, 0]])  # 0 – 1, 1 – 2 and 0 → 2
    found = discovery_peers.oriented_kindly(discovery_peers._from_marks(marks), truth)
    assert np.argwhere(found).tolist() == [[0, 1], [2, 0], [2, 1]]


def test_the_step_benchmark_reports_its_loss_and_any_peers(idag, tmp_path):
    outcome = idag("bench", "step", "--case=mlp", "--repeats=1", "--json", tmp_path / "step.json")
    assert outcome.code == 0, outcome.err
    ours, *peers = json.loads((tmp_path / "step.json").read_text())["results"]
    assert ours["median_ms"] > 0
    assert ours["loss"] > 0
    expected = [pytest.approx(ours["loss"], rel=1e-4)] if importlib.util.find_spec("torch") else []
    assert [peer["loss"] for peer in peers] == expected


@pytest.mark.parametrize(("peers_loss", "code"), [(2.0001, 0), (2.001, 1), (math.nan, 1)])
def test_the_step_benchmark_refuses_a_peer_with_another_loss(idag, monkeypatch, peers_loss, code):
    ours = Measured(**dict.fromkeys(Measured._fields, 2.0) | {"device": "cpu"})
    answers = iter([(ours, None, 0.1), ours._replace(loss=peers_loss)])
    monkeypatch.setattr("idag_bench.speed.step.has_torch", lambda: True)
    monkeypatch.setattr("idag_bench.speed.step.in_own_process", lambda *_: next(answers))
    outcome = idag("bench", "step", "--case=mlp")
    assert (outcome.code, "not one step" in outcome.err) == (code, bool(code))


def test_the_input_benchmark_counts_images(idag, tmp_path, monkeypatch):
    monkeypatch.setattr("idag_bench.speed.input.in_own_process", lambda call, *rest: call(*rest))
    monkeypatch.setattr("idag_bench.speed.input.has_torch", lambda: False)
    monkeypatch.setattr("idag_bench.speed.input._BATCH", 2)
    assert idag("bench", "input", "--batches=1", "--json", tmp_path / "input.json").code == 0
    rows = json.loads((tmp_path / "input.json").read_text())["results"]
    assert [row["examples"] for row in rows] == [96, 960, 586_656]
    assert min(row["rate"] for row in rows) > 0


def test_bench_dag_takes_a_stack_of_graphs(idag, tmp_path):
    flags = ["--nodes=5", "--graphs=3", "--repeats=1", "--json", tmp_path / "dag.json"]
    assert idag("bench", "dag", *flags).code == 0
    rows = json.loads((tmp_path / "dag.json").read_text())["results"]
    assert all(row["h_error"] < 0.05 and (row["gradient_error"] or 0) < 0.05 for row in rows)
    assert "over the limit" in idag("bench", "dag", "--nodes=4097", "--graphs=9").err


def test_the_features_benchmark_counts_images(idag, tmp_path, monkeypatch, tiny_backbones):
    monkeypatch.setattr("idag_bench.speed.features.in_own_process", lambda f, *rest: f(*rest))
    monkeypatch.setattr("idag_bench.speed.features.has_torch", lambda: False)
    flags = ["--backbone=resnet18", "--repeats=1", "--json", tmp_path / "out.json"]
    assert idag("bench", "features", *flags).code == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert row["rate"] > 0 and row["peer_rate"] is None


def test_the_commands_benchmark_runs_each_command(idag, tmp_path):
    outcome = idag("bench", "commands", "--rows=20", "--repeats=1", "--json", tmp_path / "out.json")
    assert outcome.code == 0, outcome.err
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["command"].split(",")[0] for row in rows] == ["--help", "train", *["predict"] * 2]
    assert all(min(row["seconds"], row["cpu_seconds"], row["peak_mb"]) > 0 for row in rows)


def test_traffic_and_the_roofline_by_hand():
    counts, sent = traffic(
        """%a = (f32[10,2]{1,0}, /*index=1*/f32[]) all-reduce(%x, %y), to_apply=%add
        %b = bf16[8]{0} all-gather(%z), dimensions={0}
        %c = f32[10,2]{1,0} get-tuple-element(%all-reduce.1), index=0""",
        devices=4,
    )
    assert (counts, sent) == ({"all-reduce": 1, "all-gather": 1}, 84 * 2 * 3 / 4 + 16 * 3 / 4)
    row = {"gflop": 2, "accessed_mb": 3, "sent_mb": 5, "images": 16}
    estimate = roofline(row, Hardware("", 4, 1e12, 1e9, 1e9))
    assert list(estimate.values()) == pytest.approx([2, 3, 5, 8, 2000])


def test_a_pod_sends_gradients_and_never_images(idag, tmp_path):
    flags = ["--backbone=convnet", "--devices=8", "--batch=8", "--json", tmp_path / "out.json"]
    outcome = idag("bench", "pod", *flags)
    assert outcome.code == 0, outcome.err
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    images_mb = row["images"] * 224 * 224 * 3 * 4 / 1e6
    assert "all-reduce" in row["collectives"] and 0 < row["sent_mb"] < images_mb / 10
    assert "not measurements" in outcome.out and list(row["estimates"]) == ["8 H100 SXM"]
