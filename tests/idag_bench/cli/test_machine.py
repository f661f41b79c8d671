"""`idag doctor`, and how the command fits itself to a machine."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import idag_jax
from idag_bench.cli import distributed, process
from idag_bench.cli.gpus import local_gpu_ids
from idag_bench.cli.process import trim
from idag_bench.runs.frozen import precision_suffix
from idag_bench.speed import device_checks, machine
from idag_data import InputError
from idag_data.cores import usable_cores


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(process, "_NVIDIA_DEVICES", ())
    monkeypatch.setattr(machine, "_PLUGINS", ())


def test_the_doctor_lists_what_it_finds_and_passes_on_two_devices(idag):
    outcome = idag("doctor")
    assert outcome.code == 0 and outcome.out.count(" ok ") == 4
    assert "full float32, with 23 of 23 bits" in outcome.out
    assert all(
        part in outcome.out for part in ("2 × cpu", jax.__version__, os.environ["IDAG_CACHE"])
    )


def test_the_doctor_notices_half_precision(idag, monkeypatch):
    exact = idag_jax.acyclicity
    monkeypatch.setattr(idag_jax, "acyclicity", lambda A: exact(A.astype("bfloat16")))
    monkeypatch.setattr(device_checks, "CHECKS", dict(list(device_checks.CHECKS.items())[:1]))
    outcome = idag("doctor")
    assert outcome.code == 1 and "DIFFERS" in outcome.out and "the DAG layer" in outcome.err


def test_the_doctor_takes_a_step_at_the_precision_that_training_uses(monkeypatch):
    monkeypatch.setattr(device_checks, "training_step", lambda precision: precision)
    for precision in (None, "bfloat16"):
        with jax.default_matmul_precision(precision):
            assert device_checks.CHECKS["that step, at the precision that training uses"][0]() == (
                precision
            )


@pytest.mark.parametrize(
    ("platforms", "gpus", "plugins", "cause"),
    [
        (None, (os.curdir,), (), "has an NVIDIA GPU"),
        (None, (), ("jax",), "jax is installed"),
        ("cuda,cpu", (), (), "asks for cuda"),
        ("cpu", (os.curdir,), ("jax",), None),
    ],
)
def test_the_doctor_fails_when_jax_has_fallen_back_to_the_cpu(
    idag, monkeypatch, platforms, gpus, plugins, cause
):
    jax.devices()
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    monkeypatch.setattr(process, "_NVIDIA_DEVICES", gpus)
    monkeypatch.setattr(machine, "_PLUGINS", plugins)
    monkeypatch.setattr(device_checks, "CHECKS", {"nothing": (lambda: 0.0, 1.0)})
    outcome = idag("doctor")
    assert outcome.code == bool(cause)
    assert not cause or ("fallen back to the CPU" in outcome.err and cause in outcome.err)


def test_features_are_cached_by_precision_except_on_a_cpu():
    cards = [SimpleNamespace(platform="gpu", device_kind=kind) for kind in ("V100", "NVIDIA H100")]
    suffixes = set()
    for precision in (None, "highest", "bfloat16"):
        with jax.default_matmul_precision(precision):
            assert precision_suffix(jax.devices("cpu")[0]) == ""
            suffixes |= set(map(precision_suffix, cards))
    assert len(suffixes) == 6 and "-nvidia-h100-default" in suffixes


def test_naming_an_accelerator_keeps_the_cpu_but_never_trains_on_it_unasked(monkeypatch):
    def platforms(value, command):
        monkeypatch.setenv("JAX_PLATFORMS", value)
        process.add_cpu_platform(command)
        return os.environ["JAX_PLATFORMS"]

    assert [platforms("cuda", name) for name in ("discover", "predict")] == ["cpu", "cuda,cpu"]
    assert [platforms(value, "train") for value in ("tpu", "cpu", "")] == ["tpu,cpu", "cpu", ""]
    with pytest.raises(InputError, match="no NVIDIA GPU"):
        platforms("cuda", "train")


def test_discovery_from_python_needs_no_cpu_backend(monkeypatch):
    devices = jax.local_devices()

    def without_cpu(backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return devices

    cause, noise = np.random.default_rng(0).normal(size=(2, 200))
    table = np.stack([cause, 2 * cause + noise], 1)
    expected = idag_jax.learn_dag(table).adjacency
    monkeypatch.setattr(jax, "local_devices", without_cpu)
    np.testing.assert_array_equal(idag_jax.learn_dag(table).adjacency, expected)


DAMAGING_A_PROGRAM = """
import os, pathlib, warnings
from idag_bench.cli.process import enable_compile_cache
enable_compile_cache()
import jax

def run():
    def doubled(x):
        return 2 * x
    assert jax.jit(doubled)(3.0) == 6
    (entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_doubled-*")
    return entry

with warnings.catch_warnings(record=True) as caught:  # As a command that stores its warnings does.
    entry = run()
    for damaged in (entry.read_bytes()[:40], b""):
        entry.write_bytes(damaged)
        assert run().read_bytes() != damaged
    written = entry.stat().st_mtime_ns
    assert run().stat().st_mtime_ns == written and not caught
"""


def test_a_damaged_program_in_the_cache_is_replaced():
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", DAMAGING_A_PROGRAM], env=environment, check=True)


def test_trimming_keeps_the_files_used_last(tmp_path):
    for name, (used, written) in {"old": (1, 1), "read": (9, 0), "new": (5, 5)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, written))
    trim(tmp_path, 25), trim(tmp_path / "absent", 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "read"]


@pytest.fixture
def joined(monkeypatch):
    """Gives what `join` would start JAX with, in a Slurm job. Nothing listens or is looked up."""
    from jax._src import clusters

    started, names = {}, {"node7": ["127.0.1.1", "10.0.0.7"], "debian": ["127.0.1.1"]}
    job = {"JOB_ID": "1", "STEP_NODELIST": "node[7-8]", "NTASKS": "2", "STEP_NUM_NODES": "2"}
    job |= {"PROCID": "0", "LOCALID": "0", "STEP_TASKS_PER_NODE": "1(x2)"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{key}": value for key, value in job.items()})
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [clusters.SlurmCluster])
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *_, **__: [(0, 0, 0, "", (a, 0)) for a in names[name]]
    )
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: started.update(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(distributed, "_keep_stdout_for_results", lambda: None)
    return lambda *arguments: distributed.join(*arguments) or started


@pytest.mark.parametrize("way", [(True, None), (False, "0/2")], ids=["detected", "given"])
def test_the_coordinator_listens_on_one_address(joined, way):
    def address(coordinator):
        return joined(way[0], coordinator, way[1])["coordinator_bind_address"]

    literal = ["127.0.0.1:9", "localhost:9", "[::1]:9", "10.0.0.7:9"]
    assert [address(value) for value in (*literal, "node7:9")] == [*literal, "10.0.0.7:9"]
    with pytest.raises(InputError, match="which no other host can reach"):
        address("debian:9")


def test_a_slurm_job_needs_no_options_and_its_hosts_compile_independently(joined):
    os.environ["XLA_FLAGS"] = "--mine"
    options = joined(True, None, None)
    assert options["coordinator_bind_address"] == "10.0.0.7:61441"
    assert (options["process_id"], options["num_processes"]) == (0, 2)
    assert (options["local_device_ids"], options["cluster_detection_method"]) == (
        None,
        "deactivate",
    )
    assert os.environ["XLA_FLAGS"] == "--mine --xla_gpu_shard_autotuning=false"


@pytest.mark.parametrize(
    ("tasks", "rank", "more", "gpus"),
    [
        ("1(x2)", 0, {}, [0, 1, 2, 3]),
        ("4(x2),1", 0, {"SLURM_NODEID": "2"}, [0, 1, 2, 3]),
        ("4(x2),1", 3, {"SLURM_NODEID": "1"}, [3]),
        ("2", 1, {}, [2, 3]),
        ("2", 1, {"SLURM_GPUS_PER_TASK": "4"}, [0, 1, 2, 3]),
        ("1", 0, {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, [1]),
    ],
)
def test_the_tasks_on_a_node_divide_all_its_gpus(tasks, rank, more, gpus):
    job = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(rank)}
    assert local_gpu_ids(job | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"} | more) == gpus


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_workers_are_counted_from_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7})
    assert usable_cores() == 3


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        ({}, None),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, [2]),
        ({"SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "0,1"}, None),
    ],
)
def test_each_process_of_a_job_takes_one_gpu_of_its_own(environment, gpus):
    assert local_gpu_ids(environment) == gpus
