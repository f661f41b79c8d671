"""Other people's methods, networks and views, from files outside the packages."""

import hashlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import idag_bench
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_data import InputError
from tests.support import ROOT, write_hospitals

DATA = ("--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset", "--ignore=id")
OWN = ("--algorithm=method.py:small_logits", "--backbone=network.py:Net", "--test-domain=Hungary")
BOTH = ("--plugin=method.py", "--plugin=network.py")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/plugins", tmp_path, dirs_exist_ok=True)
    write_hospitals(tmp_path / "patients.csv")


def stored(run, name="config.json"):
    return json.loads(Path(run, name).read_text())


@pytest.mark.slow
def test_a_sweep_runs_batched_is_killed_resumes_reports_and_predicts(idag):
    sweep = ("sweep", *DATA, *OWN, "--algorithm=erm", "--draws=2", "--seeds=1", "--batching=on")
    sweep += ("--steps=400", "--checkpoint-every=50", "--set=model.width=4", "--keep-weights=all")
    command = [sys.executable, "-m", "idag_bench"]
    with subprocess.Popen([*command, *sweep, "--out=killed"], stderr=subprocess.DEVNULL) as process:
        while len(list(Path("killed").glob("runs/*/*/*/checkpoints/50"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not list(Path("killed").glob("runs/erm/*/*/result.json"))
    outcome = idag(*sweep, "--out=killed")
    assert (outcome.code, "Missing" in outcome.out) == (0, False)

    first, second, *_ = trials = SweepFolder("killed").trials()
    assert [trial.method for trial in trials] == ["small-logits"] * 2 + ["erm"] * 2
    assert second.drawn.keys() == {"learning_rate", "weight_decay", "small_logits.weight"}
    settings = [f"--set={key}={value}" for key, value in second.drawn.items()]
    idag("train", *DATA, *OWN, *settings, "--steps=400", "--set=model.width=4", "--out=alone")
    loss = stored(f"killed/{second.folder}", "result.json")["test_loss"]
    assert loss == pytest.approx(stored("alone", "result.json")["test_loss"], rel=1e-3)

    predict = [*command, "predict", f"killed/{first.folder}", "patients.csv", *BOTH]
    assert len(subprocess.check_output(predict).splitlines()) == 401
    Path("method.py").unlink()
    assert list(idag_bench.report("killed").index) == ["small-logits", "erm"]
    assert "small-logits" in idag("report", "killed", "--format=html").out


def test_a_run_records_its_plugins_and_executes_none_unasked(idag, monkeypatch):
    Path("run.toml").write_text("[small-logits]\nweight = 0.5\n")
    train = ("train", *DATA, *OWN, "--steps=10", "--config=run.toml", "--out=run")
    assert idag(*train, "--views=method.py:jitter", "--set=jitter.scale=2").code == 0
    config, record = stored("run")["config"], stored("run")["plugins"]["algorithm"]
    assert (config["small_logits"]["weight"], config["jitter"]) == (0.5, {"scale": 2})
    digest = hashlib.sha256(Path("method.py").read_bytes()).hexdigest()
    assert (record["source"], record["digest"]) == ("method.py", digest)

    with Path("method.py").open("a") as file:
        file.write("open('executed', 'w').close()\n")
    assert "--plugin method.py" in idag("predict", "run", "patients.csv").err
    assert "--plugin method.py" in idag("evaluate", "run", DATA[0], BOTH[1]).err
    monkeypatch.syspath_prepend(Path.cwd())
    for source in ("method", "antigravity"):
        tampered = stored("run")
        tampered["plugins"]["algorithm"]["source"] = source
        shutil.copytree("run", source + "-run")
        Path(source + "-run/config.json").write_text(json.dumps(tampered))
        with pytest.raises(InputError, match="needs the algorithm small_logits"):
            idag_bench.load_run(source + "-run")
    assert not Path("executed").exists()

    outcome = idag("evaluate", "run", DATA[0], *BOTH)
    assert (outcome.code, "has changed since training" in outcome.err) == (1, True)
    assert "small_logits has changed" in idag(*train, "--views=method.py:jitter").err


def test_an_installed_package_registers_names(idag, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "theirs-1.dist-info").mkdir(parents=True)
    shutil.move("method.py", site / "their_method.py")
    shutil.move("network.py", site / "their_network.py")
    (site / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (site / "theirs-1.dist-info/entry_points.txt").write_text(
        "[idag_jax.algorithms]\nsmall-logits = their_method:small_logits\n"
        "[idag_jax.views]\njitter = their_method:jitter\n"
    )
    monkeypatch.syspath_prepend(site)
    train = ("train", *DATA, "--backbone=their_network:Net", "--steps=10", "--out=run")
    assert "Did you mean small-logits" in idag(*train, "--algorithm=small-logit").err
    assert idag(*train, "--algorithm=small-logits", "--views=jitter").code == 0
    assert idag("predict", "run", "patients.csv").code == 0


def test_a_report_of_a_graph_on_a_plugin_network_needs_no_plugin(idag):
    assert idag("train", *DATA, "--algorithm=idag", OWN[1], "--steps=10", "--out=run").code == 0
    assert "The learned graph" in idag("report", "run", "--format=html").out


def test_of_two_linen_instances_in_a_file_the_named_one_opens(idag):
    Path("two.py").write_text("from idag_jax.backbones import MLP\na, b = MLP((3,)), MLP((5,))\n")
    idag("train", *DATA, "--algorithm=erm", "--backbone=two.py:b", "--steps=10", "--out=run")
    assert idag_bench.load_run("run", "two.py").state.params["classifier"].kernel.shape == (5, 2)


def test_a_method_that_reads_its_config_directly_gets_each_trials_own(idag):
    Path("direct.py").write_text(
        "import dataclasses, idag_jax\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Config(idag_jax.ErmConfig):\n"
        "    weight: float = 1.0\n"
        "class Direct(idag_jax.Method):\n"
        "    def objective(self, state, features, batch):\n"
        "        return idag_jax.Outcome(self.head(state), 0.0, {}, {'w': self.config.weight})\n"
        "spec = idag_jax.AlgorithmSpec(name='direct', factory=Direct.build, config=Config,\n"
        "    search={'weight': [7]}, report=lambda state, columns: {'summary': columns[0]})\n"
    )
    arguments = (*DATA, "--algorithm=direct.py:spec", OWN[2], "--steps=10")
    assert idag("sweep", *arguments, "--draws=2", "--seeds=1", "--batching=on", "--out=s").code == 0
    folder = SweepFolder("s")
    assert [folder.run(trial).records()[0]["w"] for trial in folder.trials()] == [1, 7]
    assert idag("train", *arguments, "--out=run").out.endswith("\nage\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algorithm=method.py"], "method.py:NAME"),
        (["--algorithm=absent.py:spec"], "could not be loaded"),
        (["--algorithm=method.py:small_logit"], "Did you mean small_logits"),
        (["--algorithm=method.py:jitter"], "must be an idag_jax.AlgorithmSpec"),
        (["--backbone=method.py:jitter"], "must be a Flax module"),
        (["--algorithm=bad.py:spec"], "bad.py, line 2"),
        (["--set=small_logits.wieght=1"], "Did you mean small_logits.weight"),
        (["--set=model.dropout=0.1"], "Unknown key 'model.dropout'"),
        (["--frozen"], "no --frozen"),
    ],
)
def test_a_mistake_is_one_sentence(idag, arguments, message):
    Path("bad.py").write_text(
        "import idag_jax\nspec = idag_jax.penalized('bad', lambda z, y, batch, hyper: hyper['w'])\n"
    )
    outcome = idag("train", *DATA, *OWN, *arguments, "--out=run")
    assert (outcome.code, message in outcome.err.splitlines()[-1]) == (1, True), outcome.err
    assert not Path("run").exists()
