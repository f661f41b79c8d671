import functools
import json
import math
import pkgutil
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from idag_bench.speed import commands, discovery_peers
from idag_bench.speed.pod import Hardware, roofline, traffic
from idag_bench.speed.step_cases import Measured


@pytest.fixture
def bench(idag, tmp_path):
    """Runs a benchmark, checks that it succeeds, and returns its rows and what it printed."""

    def run(*arguments):
        outcome = idag("bench", *arguments, "--json", tmp_path / "out.json")
        assert outcome.code == 0, outcome.err
        return json.loads((tmp_path / "out.json").read_text())["results"], outcome.out

    return run


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves the child processes' start, and lets the benchmarks use cached programs."""

    def call(function, *arguments):
        is_name = isinstance(function, str)
        return (pkgutil.resolve_name(function) if is_name else function)(*arguments)

    for module in ("dag", "discovery", "features", "step", "timing"):
        monkeypatch.setattr(f"idag_bench.speed.{module}.in_own_process", call)


@pytest.fixture
def without_torch(monkeypatch):
    for module in ("dag", "features", "step", "timing"):
        monkeypatch.setattr(f"idag_bench.speed.{module}.has_torch", lambda: False)


@pytest.fixture
def with_torch():
    pytest.importorskip("torch", reason="needs PyTorch, from the `peers` extra")


@pytest.mark.slow
def test_bench_dag_reports_every_case_with_its_error(bench, in_this_process):
    rows, printed = bench("dag", "--constraint=exponential", "--nodes=17", "--repeats=2")
    ours = [row for row in rows if row["method"] == "idag_jax"]
    assert [row["matrix"] for row in ours] == ["initial", "mid-training", "dense"]
    assert all(max(row["h_error"], row["gradient_error"]) < 1e-4 for row in ours)
    assert all(row["h_error"] < 0.05 for row in rows)
    assert "jax.scipy expm, autodiff" in printed


@pytest.mark.slow
def test_bench_dag_times_and_draws_every_constraint(bench, in_this_process, idag, tmp_path):
    (tmp_path / "mine.py").write_text("def pairs(A):\n    return (A**2 * A.T**2).sum()\n")
    names = ["log_det", "polynomial", "spectral", "sparse", "low_rank", f"{tmp_path}/mine.py:pairs"]
    chosen, plot = [f"--constraint={name}" for name in names], tmp_path / "dag.png"
    rows, _ = bench("dag", *chosen, "--nodes=17", "--repeats=3", "--plot", plot)
    ours = [row for row in rows if row["method"].startswith("idag_jax")]
    assert list(dict.fromkeys(row["constraint"] for row in ours)) == names
    assert all(row["h_error"] < 1e-4 and row["gradient_error"] < 1e-2 for row in ours)
    assert all(row["quartiles_ms"][0] <= row["median_ms"] <= row["quartiles_ms"][1] for row in rows)
    assert min(row["true_h"] for row in ours if row["true_h"]) < 1e-8
    assert imread(plot).std() > 0.05

    bench("dag", "--constraint=log_det", "--nodes=17", "--repeats=1", "--plot", plot)
    plot.write_bytes(b"A user's own picture.")
    assert idag("bench", "dag", "--plot", plot).code == 1
    assert plot.read_bytes() == b"A user's own picture."


def test_a_json_path_that_cannot_be_written_is_refused_before_timing(idag, tmp_path):
    outcome = idag("bench", "dag", "--json", tmp_path / "absent" / "dag.json")
    assert outcome.code == 1
    assert "Timing" not in outcome.err


@pytest.mark.slow
def test_bench_discovery_scores_raw_and_standardised_graphs(bench, in_this_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "dagma", None)
    rows, _ = bench("discovery", "--nodes=8")
    distance = {(r["graph"], r["data"], r["method"]): r["hamming_distance"] for r in rows}
    assert distance["random", "raw", "least-squares"] == 0
    assert (
        distance["scale-free", "raw", "likelihood"]
        == distance["scale-free", "standardised", "likelihood"]
    )


@pytest.mark.slow
def test_bench_discovery_scores_every_kind_of_table(bench, monkeypatch):
    for name, value in {"_NODES": 5, "_ROWS": 400, "_RESAMPLES": 2}.items():
        monkeypatch.setattr(f"idag_bench.speed.discovery.{name}", value)
    parts = ("--part=tables", "--part=confidence", "--part=empty", "--seeds=1", "--peer=none")
    rows, _ = bench("discovery", *parts)
    assert [row["part"] for row in rows] == ["tables"] * 4 + ["confidence"] * 11 + ["empty"] * 2
    assert all(0.5 < row["skeleton_F1"] <= 1 for row in rows[:4])
    assert all(row["real_at_0.9"] <= row["real"] <= row["edges"] for row in rows[4:15])


def test_a_peers_undirected_edge_counts_once_and_in_its_favour():
    truth = np.array([[0, 1, 0], [0, 0, 0], [0, 0, 0]], bool)
    marks = np.array([[0, -1, -1], [-1, 0, -1], [1, -1, 0]])  # 0 – 1, 1 – 2 and 0 → 2
    found = discovery_peers.orient_by_truth(discovery_peers._from_marks(marks), truth)
    assert np.argwhere(found).tolist() == [[0, 1], [2, 0], [2, 1]]


@pytest.mark.slow
def test_bench_step_reports_its_time_and_loss(bench, in_this_process, without_torch):
    (ours,), _ = bench("step", "--case=mlp", "--repeats=1")
    assert ours["median_ms"] > 0
    assert ours["loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mlp", "baselines", "convnet"])
def test_bench_step_has_pytorchs_first_loss(with_torch, bench, in_this_process, case):
    rows, _ = bench("step", f"--case={case}", "--repeats=1")
    assert [row["library"] for row in rows[:2]] == ["idag_jax", "PyTorch"]
    losses = [row["loss"] for row in rows]
    assert losses[1::2] == pytest.approx(losses[::2], rel=1e-4)


@pytest.mark.parametrize(("peers_loss", "code"), [(2.0001, 0), (2.001, 1), (math.nan, 1)])
def test_bench_step_refuses_a_peer_with_a_different_loss(idag, monkeypatch, peers_loss, code):
    ours = Measured(**dict.fromkeys(Measured._fields, 2.0) | {"device": "cpu"})
    answers = iter([(ours, None), ours._replace(loss=peers_loss)])
    monkeypatch.setattr("idag_bench.speed.step.has_torch", lambda: True)
    monkeypatch.setattr("idag_bench.speed.step.in_own_process", lambda *_: next(answers))
    outcome = idag("bench", "step", "--case=mlp")
    assert (outcome.code, "the same step" in outcome.err) == (code, bool(code))


@pytest.mark.slow
def test_bench_input_counts_images(bench, in_this_process, without_torch, monkeypatch):
    monkeypatch.setattr("idag_bench.speed.input._BATCH", 2)
    rows, _ = bench("input", "--batches=1")
    assert [row["examples"] for row in rows] == [96, 960, 586_656]
    assert min(row["rate"] for row in rows) > 0


@pytest.mark.slow
def test_bench_dag_takes_a_stack_of_graphs(idag, bench, in_this_process):
    rows, _ = bench("dag", "--nodes=5", "--graphs=3", "--repeats=1")
    assert len(rows) >= 3
    assert all(row["h_error"] < 0.05 and (row["gradient_error"] or 0) < 0.05 for row in rows)
    assert "over the limit" in idag("bench", "dag", "--nodes=4097", "--graphs=9").err


@pytest.mark.slow
def test_bench_features_counts_images(bench, in_this_process, without_torch, tiny_backbones):
    (row,), _ = bench("features", "--backbone=resnet18", "--repeats=1")
    assert row["rate"] > 0 and row["peer_rate"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet50", "convnext-tiny", "dinov2-small", "clip-base", "siglip-base"]
)
def test_bench_features_has_pytorchs_features(
    with_torch, bench, in_this_process, tiny_backbones, name
):
    (row,), _ = bench("features", f"--backbone={name}", "--repeats=1")
    assert row["peer_rate"] > 0 and row["error"] < 1e-3


@pytest.mark.slow
def test_bench_commands_runs_each_command(bench, monkeypatch):
    once = functools.cache(commands._run)  # The untimed run serves as the timed one too.
    monkeypatch.setattr(
        commands, "_run", lambda line, folder: once(line.replace("run1", "run0"), folder)
    )
    rows, _ = bench("commands", "--rows=20", "--repeats=1")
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


@pytest.mark.slow
def test_bench_pod_sends_gradients_and_never_images(bench):
    (row,), printed = bench("pod", "--backbone=convnet", "--devices=8", "--batch=8")
    images_mb = row["images"] * 224 * 224 * 3 * 4 / 1e6
    assert "all-reduce" in row["collectives"] and 0 < row["sent_mb"] < images_mb / 10
    assert "not measurements" in printed and list(row["estimates"]) == ["8 H100 SXM"]
