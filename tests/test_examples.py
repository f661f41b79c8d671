"""The scripts in docs/examples run, and give sound results."""

import re
import runpy
import shutil
import sys

import pytest

from tests.processes import children, coordinator_address, finished
from tests.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in this process, which has two devices, and returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run_script(name):
        monkeypatch.setattr(sys, "argv", [script := str(EXAMPLES / f"{name}.py")])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run_script


def figures(name, text):
    return [float(number) for number in re.findall(rf"\b{name} ([\d.e+-]+)", text)]


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_is_short_and_in_the_manual(script):
    assert len(script.read_text().splitlines()) < 80
    assert f'--8<-- "docs/examples/{script.name}"' in (ROOT / "docs" / "examples.md").read_text()


@pytest.mark.slow
def test_the_pmap_loop_learns_and_resumes(run, tmp_path):
    whole = run("own_loop_pmap")
    assert figures("accuracy", whole)[0] > 0.8
    shutil.rmtree(tmp_path / "checkpoints" / "600")
    assert run("own_loop_pmap").splitlines() == whole.splitlines()[-2:]


@pytest.mark.slow
def test_the_mesh_loop_gives_on_two_processes_what_it_gives_on_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, address = EXAMPLES / "own_loop_mesh.py", coordinator_address()
    with children() as start:
        pair = [start(script, address, rank, 2) for rank in range(2)]
        first, second = (finished(process)[0] for process in pair)
        shutil.rmtree(tmp_path / "checkpoints" / "600")
        alone = finished(start(script))[0]
    assert figures("loss", first) == figures("loss", second)
    assert figures("accuracy", first)[0] > 0.95
    assert figures("loss", alone) == pytest.approx(figures("loss", first)[-1:], rel=0.05)


@pytest.mark.slow
def test_the_nnx_model_learns_and_nears_a_dag(run):
    out = run("nnx_model")
    assert figures("accuracy", out)[0] > 0.95
    assert figures("h", out)[-1] < figures("h", out)[0] / 50


@pytest.mark.slow
def test_the_timed_layer_is_exact(run):
    errors = re.findall(r"idag_jax +\S+ +(\S+)", run("time_dag_layer"))
    assert len(errors) == 3 and max(map(float, errors)) < 1e-4


@pytest.mark.slow
def test_rice_reads_the_unseen_dialect(run):
    erm, rice = figures("accuracy", run("rice_on_tokens"))
    assert rice > 0.99 and erm < 0.9
