"""What only real processes show: signals, locks, the compile cache and `jax.distributed`."""

import json
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import idag_bench
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.sharding import using_devices
from tests import buckets
from tests.processes import children, coordinator_address, finished, wait_for
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    sets,
    write_hospitals,
    write_pictures,
)
from tests.tiny_backbones import write_tiny_config, write_tiny_weights

pytestmark = pytest.mark.slow

IDAG = ("-m", "idag_bench")
SMALL = {"batch_size": 4, "validate_every": 10, "model.widths": 4, "model.dropout": 0.1}
TRAIN = ("train", "--backbone=mlp", "--test-domain=sketch", "--swad", *sets(**SMALL))


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # As in this process, so that the children find the programs that it has compiled.
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    with children() as start:
        yield start


@pytest.fixture
def hosts():
    """The options that join two processes, for each of them."""
    address = coordinator_address()
    return [(f"--coordinator={address}", f"--process={index}/2") for index in (0, 1)]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with buckets.serving(tmp_path / "buckets", monkeypatch):
        yield "gs://bucket"


def on_one_device(idag, *arguments):
    with using_devices(jax.devices()[:1]):
        assert idag(*arguments).code == 0


def compiled_steps():
    return set(Path(os.environ["IDAG_CACHE"], "compiled").glob("jit_several*"))


def saved(run, folder="checkpoints"):
    checkpoints = Checkpoints(run / folder)
    return checkpoints._read(checkpoints.steps()[-1])


def parameters(run):
    return {name: value for name, value in saved(run).items() if name.startswith("params")}


def test_a_run_that_is_stopped_and_killed_ends_bit_for_bit_the_same(start, idag, tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 6))
    np.savez("rows.npz", x=x, y=x[:, 0] > 0, domain=np.tile(["cartoon", "photo", "sketch"], 30))
    train = (*TRAIN, "--data=rows.npz", "--algorithm=idag", "--steps=300")
    train += (*sets(**{"idag.warmup_steps": 3, "idag.outer_every": 5}),)
    run, child = tmp_path / "run", {"devices": 2, "JAX_COMPILATION_CACHE_DIR": None}
    process = start(*IDAG, *train, "--out=run", **child)
    wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, process
    )
    process.send_signal(signal.SIGSTOP)
    second = idag("train", "--data=rows.npz", "--algorithm=erm", "--out", run)
    assert "Another process is writing" in second.err
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert "Stopped by SIGTERM" in finished(process, 143)[1]
    (stopped,) = Checkpoints(run / "checkpoints").steps()
    assert 0 < stopped < 300
    compiled = compiled_steps()

    process = start(*IDAG, *train, "--out=run", "--checkpoint-every=7", **child)
    wait_for(lambda: list((run / "checkpoints").glob("*tmp*")), process)
    process.kill()
    finished(process, -9)
    assert compiled_steps() == compiled != set()

    assert "Resuming at step" in idag(*train, "--out=run").err
    idag(*train, "--out=straight")
    for folder in ("checkpoints", "checkpoints/average"):
        assert_trees_equal(saved(run, folder), saved(tmp_path / "straight", folder))
    assert saved(run)["extra.lagrangian.multiplier"] > 0


SEVERAL_COMMANDS = """
import contextlib, io, json, sys
from idag_bench.cli import main
from idag_jax.training import hosts

hosts._SECONDS_TO_APPEAR = 0.2
for sys.argv[1:] in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    print(json.dumps([code, err.getvalue()]), file=open(f"host{hosts.jax.process_index()}", "a"))
sys.exit(code)
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """One pair of hosts tries three faulty jobs. Gives their folder, and both hosts' errors."""
    folder, address = tmp_path_factory.mktemp("refusals"), coordinator_address()
    header, *rows = write_hospitals(folder / "0.csv").read_text().splitlines()
    (folder / "1.csv").write_text("\n".join([header, *reversed(rows)]))
    train = ["train", "--label=num", "--domain=dataset", "--algorithm=erm"]

    def jobs(host):
        joining = [f"--coordinator={address}", f"--process={host}/2"]
        return [
            [*train, "--data=0.csv", f"--out=own{host}", *joining],
            [*train, f"--data={host}.csv", "--out=run"],
            [*train, f"--data={('0', 'absent')[host]}.csv", "--out=other"],
        ]

    with pytest.MonkeyPatch.context() as patch, children() as start:
        patch.chdir(folder)
        patch.setenv("IDAG_CACHE", str(folder / "cache"))
        for process in [start("-c", SEVERAL_COMMANDS, json.dumps(jobs(host))) for host in (0, 1)]:
            finished(process, 1)
    logs = [(folder / f"host{host}").read_text().splitlines() for host in (0, 1)]
    outcomes = [list(map(json.loads, pair)) for pair in zip(*logs, strict=True)]
    assert [[code for code, _ in pair] for pair in outcomes] == [[1, 1]] * 3
    return folder, [[err.partition("Error: ")[2] for _, err in pair] for pair in outcomes]


def test_hosts_that_share_no_folder_are_refused_before_training(refusals):
    folder, errors = refusals
    assert all(error.startswith("The hosts do not share") for error in errors[0])
    assert not list(folder.glob("own*"))


def test_hosts_with_other_data_all_stop_before_the_first_step(refusals):
    folder, errors = refusals
    messages = "the digest of the examples and", "absent.csv"
    for (first, second), message in zip(errors[1:], messages, strict=True):
        assert message in first and first.splitlines()[0] == second.splitlines()[0]
    assert not (folder / "run").exists() and not (folder / "other").exists()


def test_a_fit_on_three_devices_equals_one_on_two(start, idag, tmp_path):
    table = write_hospitals(tmp_path / "patients.csv")
    fit = ["fit", str(table), "--label=num", "--domain=dataset"]
    finished(start(*IDAG, *fit, "--out=three", devices=3))
    assert idag(*fit, "--out=two").code == 0
    three, two = (idag_bench.load_run(run)(pd.read_csv(table)) for run in ("three", "two"))
    np.testing.assert_allclose(three, two, atol=1e-3)


def test_two_processes_and_two_devices_equal_one(start, idag, hosts, tmp_path):
    write_pictures(tmp_path / "pictures")
    train = (*TRAIN, "--data=pictures", "--algorithm=idag-drift", "--steps=20")
    train += (*sets(image_size=8, learning_rate=1e-4, **{"drift.bottleneck": 4}),)
    idag(*train, "--out=hosts", "--steps=10")  # So the two processes also resume.
    pair = [start(*IDAG, *train, "--out=hosts", *options) for options in hosts]
    on_one_device(idag, *train, "--out=one")
    idag(*train, "--out=devices")
    first, second = (finished(process)[0] for process in pair)
    assert (first.split()[0], second) == ("idag-drift", "")

    def outcome(name):
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        scores = json.loads((tmp_path / name / "result.json").read_text())["scores"]
        figures = [(score["examples"], score["loss"]) for score in scores.values()]
        return parameters(tmp_path / name), np.array(figures), list(map(json.loads, lines))

    assert_trees_close(outcome("hosts"), outcome("one"), 1e-3)
    assert_trees_close(outcome("devices"), outcome("one"), 1e-3)


def test_two_hosts_split_features_and_state_and_share_only_a_bucket(
    start, idag, hosts, bucket, tmp_path
):
    write_pictures(tmp_path / "pictures")
    weights = write_tiny_weights("dinov2-base", tmp_path / "w.safetensors")
    write_tiny_config("dinov2-base", tmp_path)
    train = ["train", "--data=pictures", "--test-domain=sketch", "--frozen", "--algorithm=erm"]
    train += ["--backbone=dinov2-base", f"--weights={weights}", "--steps=6"]
    train += sets(image_size=28, batch_size=4, shard_state=True, **{"model.widths": 512})
    pair = [
        start(*IDAG, *train, f"--out={bucket}/run", *options, IDAG_CACHE=f"cache{index}")
        for index, options in enumerate(hosts)
    ]
    on_one_device(idag, *train, "--out=one")
    for process in pair:
        finished(process)
    on_hosts, alone = (parameters(tmp_path / run) for run in ("buckets/bucket/run", "one"))
    assert max(array.size for array in on_hosts.values()) >= 2**12  # Large enough to be split.
    assert_trees_close(on_hosts, alone, 1e-3)


SAVING_SHARDS = """
import collections, sys
import jax, numpy as np
from idag_bench.cli.distributed import join
from idag_jax.training import buckets, sharding
from idag_jax.training.checkpoint import Checkpoints, Selection

join(False, sys.argv[1], sys.argv[2])
State = collections.namedtuple("State", "step params")
layout = sharding.Layout(shard_state=True)
advance = jax.jit(lambda state: State(state.step + 1, state.params + 1), donate_argnums=0)
for out in sys.argv[3:]:
    state = layout.spread(layout.replicate(State(np.int32(0), np.arange(2.0**13, dtype="f"))))
    with buckets.local_copy(out, writing=True) as folder:
        checkpoints = Checkpoints(folder)
        for _ in range(3):
            state = advance(state)
            checkpoints.save(state, Selection(), keep=[1])
        advance(state)
        checkpoints.wait()
"""


def test_each_host_writes_its_own_shards_unless_they_share_only_a_bucket(start, bucket, tmp_path):
    address, outs = coordinator_address(), ("shared", f"{bucket}/run")
    for process in [start("-c", SAVING_SHARDS, address, f"{i}/2", *outs) for i in (0, 1)]:
        finished(process)
    for folder, writers in ("shared", 2), ("buckets/bucket/run", 1):
        assert sorted(path.name for path in Path(folder).iterdir()) == ["1", "3"]
        assert len(list(Path(folder).glob("3/default/ocdbt.process_*"))) == writers
        np.testing.assert_array_equal(saved(tmp_path, folder)["params"], np.arange(2**13) + 3)
