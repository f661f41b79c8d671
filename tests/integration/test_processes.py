"""What only real processes show: signals, locks, the compile cache and `jax.distributed`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import idag_bench
from idag_jax.training.checkpoint import Checkpoints
from tests import buckets
from tests.support import (
    ROOT,
    assert_trees_close,
    assert_trees_equal,
    sets,
    write_hospitals,
    write_pictures,
)
from tests.tiny_backbones import write_tiny_config, write_tiny_weights

pytestmark = pytest.mark.slow

SMALL = {"image_size": 8, "batch_size": 4, "validate_every": 10, "model.widths": 4}
SMALL |= {"model.dropout": 0.1}
IDAG = ("--algorithm=idag", *sets(**{"idag.warmup_steps": 3, "idag.outer_every": 5}))


TRAIN = [
    "train",
    "--data=pictures",
    "--backbone=mlp",
    "--test-domain=sketch",
    "--swad",
    *sets(**SMALL),
]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts `idag train` in a process of its own. The tests' process has two devices."""
    monkeypatch.chdir(write_pictures(tmp_path / "pictures").parent)
    started = []

    def run(out, *arguments, devices=1, train=TRAIN, **variables):
        command = [sys.executable, "-m", "idag_bench", *train, f"--out={out}", *arguments]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        environment |= {"PYTHONPATH": str(ROOT)} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def finished(process, code=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == code, err
    return out, err


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


def compiled_steps():
    return set(Path(os.environ["IDAG_CACHE"], "compiled").glob("jit_several*"))


def saved(run, folder="checkpoints"):
    checkpoints = Checkpoints(run / folder)
    return checkpoints._read(checkpoints.steps()[-1])


def test_a_run_that_is_stopped_and_killed_ends_bit_for_bit_the_same(start, idag, tmp_path):
    arguments, run = (*IDAG, "--steps=300"), tmp_path / "run"
    process = start("run", *arguments, devices=2)
    wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, process
    )
    process.send_signal(signal.SIGSTOP)
    second = idag("train", "--data", tmp_path / "pictures", "--algorithm=erm", "--out", run)
    assert "Another process is writing" in second.err
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert "Stopped by SIGTERM" in finished(process, 143)[1]
    (stopped,) = Checkpoints(run / "checkpoints").steps()
    assert 0 < stopped < 300
    compiled = compiled_steps()

    process = start("run", *arguments, "--checkpoint-every=7", devices=2)
    wait_for(lambda: list((run / "checkpoints").glob("*tmp*")), process)
    process.kill()
    finished(process, -9)
    assert compiled_steps() == compiled != set()

    assert "Resuming at step" in idag(*TRAIN, "--out=run", *arguments).err
    idag(*TRAIN, "--out=straight", *arguments)
    for folder in ("checkpoints", "checkpoints/average"):
        assert_trees_equal(saved(run, folder), saved(tmp_path / "straight", folder))
    assert saved(run)["extra.lagrangian.multiplier"] > 0


@pytest.fixture
def coordinator():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo would listen on this machine's own address, which is not loopback")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with buckets.serving(tmp_path / "buckets", monkeypatch):
        yield "gs://bucket"


def test_hosts_that_share_no_folder_are_refused_before_training(start, coordinator, tmp_path):
    pair = [start(f"own{i}", "--algorithm=erm", coordinator, f"--process={i}/2") for i in (0, 1)]
    for process in pair:
        assert "Error: The hosts do not share" in finished(process, 1)[1]
    assert not list(tmp_path.glob("own*"))


def test_hosts_with_other_data_all_stop_before_the_first_step(start, coordinator, tmp_path):
    header, *rows = write_hospitals(tmp_path / "0.csv").read_text().splitlines()
    (tmp_path / "1.csv").write_text("\n".join([header, *reversed(rows)]))
    train = ["train", "--label=num", "--domain=dataset", "--algorithm=erm", coordinator]
    for other, message in ("1.csv", "the digest of the examples and"), ("absent.csv", "absent.csv"):
        pair = [
            start("run", f"--data={data}", f"--process={i}/2", train=train)
            for i, data in enumerate(("0.csv", other))
        ]
        first, second = (finished(each, 1)[1].partition("Error: ")[2] for each in pair)
        assert message in first and first.splitlines()[0] == second.splitlines()[0]
        assert not (tmp_path / "run").exists()


def test_a_fit_on_three_devices_equals_one_on_two(start, idag, tmp_path):
    table = write_hospitals(tmp_path / "patients.csv")
    fit = ["fit", str(table), "--label=num", "--domain=dataset"]
    finished(start("three", devices=3, train=fit))
    assert idag(*fit, "--out=two").code == 0
    three, two = (idag_bench.load_run(run)(pd.read_csv(table)) for run in ("three", "two"))
    np.testing.assert_allclose(three, two, atol=1e-3)


def test_two_processes_and_two_devices_equal_one(start, idag, coordinator, tmp_path):
    arguments = ("--algorithm=idag-drift", "--set=drift.bottleneck=4", "--set=learning_rate=1e-4")
    arguments += ("--steps=20",)
    finished(start("one", *arguments))
    idag(*TRAIN, "--out=devices", *arguments)
    idag(*TRAIN, "--out=hosts", *arguments, "--steps=10")  # So the two processes also resume.
    pair = [start("hosts", *arguments, coordinator, f"--process={i}/2") for i in (0, 1)]
    first, second = (finished(process)[0] for process in pair)
    assert (first.split()[0], second) == ("idag-drift", "")

    def outcome(name):
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        scores = json.loads((tmp_path / name / "result.json").read_text())["scores"]
        state = {k: v for k, v in saved(tmp_path / name).items() if k.startswith("params")}
        figures = [(each["examples"], each["loss"]) for each in scores.values()]
        return state, np.array(figures), list(map(json.loads, lines))

    assert_trees_close(outcome("hosts"), outcome("one"), 1e-3)
    assert_trees_close(outcome("devices"), outcome("one"), 1e-3)


def test_two_hosts_split_features_and_state_and_share_only_a_bucket(
    start, coordinator, bucket, tmp_path
):
    weights = write_tiny_weights("dinov2-base", tmp_path / "w.safetensors")
    write_tiny_config("dinov2-base", tmp_path)
    train = ["train", "--data=pictures", "--test-domain=sketch", "--frozen", "--algorithm=erm"]
    train += ["--backbone=dinov2-base", f"--weights={weights}", "--steps=6"]
    train += sets(image_size=28, batch_size=4, shard_state=True, **{"model.widths": 512})
    pair = [
        start(f"{bucket}/run", coordinator, f"--process={i}/2", IDAG_CACHE=f"cache{i}", train=train)
        for i in (0, 1)
    ]
    for process in pair:
        finished(process)
    finished(start("one", train=train))
    ours, alone = (
        {k: v for k, v in saved(tmp_path / run).items() if k.startswith("params")}
        for run in ("buckets/bucket/run", "one")
    )
    assert max(each.size for each in ours.values()) >= 2**12  # Large enough to be split.
    assert_trees_close(ours, alone, 1e-3)
