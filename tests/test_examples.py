"""The scripts in docs/examples run as a user would run them, and give sound results."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def start(tmp_path):
    started = []

    def run(name, *arguments, devices=1):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def output(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def figures(name, text):
    return [float(each) for each in re.findall(rf"\b{name} ([\d.e+-]+)", text)]


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_is_short_and_in_the_manual(script):
    assert len(script.read_text().splitlines()) < 80
    assert f'--8<-- "docs/examples/{script.name}"' in (ROOT / "docs" / "examples.md").read_text()


@pytest.mark.slow
def test_the_pmap_loop_learns_and_resumes(start, tmp_path):
    whole = output(start("own_loop_pmap", devices=2))
    assert figures("accuracy", whole)[0] > 0.8
    shutil.rmtree(tmp_path / "checkpoints" / "600")
    assert output(start("own_loop_pmap", devices=2)).splitlines() == whole.splitlines()[-2:]


@pytest.mark.slow
def test_the_mesh_loop_gives_on_two_processes_what_it_gives_on_one(start, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = map(output, [start("own_loop_mesh", address, rank, 2) for rank in range(2)])
    assert figures("loss", first) == figures("loss", second)
    assert figures("accuracy", first)[0] > 0.95
    shutil.rmtree(tmp_path / "checkpoints" / "600")
    alone = output(start("own_loop_mesh"))
    assert figures("loss", alone) == pytest.approx(figures("loss", first)[-1:], rel=0.05)


@pytest.mark.slow
def test_the_nnx_model_learns_and_nears_a_dag(start):
    out = output(start("nnx_model"))
    assert figures("accuracy", out)[0] > 0.95
    assert figures("h", out)[-1] < figures("h", out)[0] / 50


@pytest.mark.slow
def test_the_timed_layer_is_exact(start):
    errors = re.findall(r"idag_jax +\S+ +(\S+)", output(start("time_dag_layer")))
    assert len(errors) == 3 and max(map(float, errors)) < 1e-4


@pytest.mark.slow
def test_rice_reads_the_unseen_dialect(start):
    erm, rice = figures("accuracy", output(start("rice_on_tokens")))
    assert rice > 0.99 and erm < 0.9
