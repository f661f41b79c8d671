import json

import jax
import numpy as np
import pandas as pd
import pytest

import idag_bench
from idag_bench.runs.folder import RunFolder
from idag_bench.studies.sweeps.diwa import sum_draws
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_data import InputError
from idag_jax import State
from tests.support import assert_trees_close, write_hospitals

DATA = ("--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset", "--ignore=id")
SMALL = (*DATA, "--algorithm=erm", "--test-domain=Hungary", "--set=validate_every=10")
SWEEP = ("sweep", *SMALL, "--backbone=linear", "--steps=20", "--seeds=1", "--out=sweep")


@pytest.fixture(autouse=True)
def patients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(tmp_path / "patients.csv")


def weights(run):
    return idag_bench.load_run(run).state.params


def mean_of(trees):
    return jax.tree.map(lambda *each: np.mean(each, axis=0, dtype=np.float64), *trees)


def test_average_from_gives_the_steps_mean_and_head_first_delays_the_backbone(idag, tmp_path):
    command = ("train", *SMALL, "--head-first=2", "--average-from=2", "--steps=3", "--out=run")
    outcome = idag(*command, "--checkpoint-every=1", "--set=selection=last")
    assert "over steps 2 to 3" in outcome.out
    model, run = idag_bench.load_run("run").state, RunFolder("run")
    second, third = (run.checkpoints.restore(step, model).params for step in (2, 3))
    assert_trees_close(model.params, mean_of([second, third]), 1e-6)
    biases = [each["network"]["backbone"]["Dense_0"]["bias"] for each in (second, third)]
    assert [bias.any() for bias in biases] == [False, True]  # They start at zero.

    idag("evaluate", "run", "--data=patients.csv", "--json=scores.json")
    scored = json.loads((tmp_path / "scores.json").read_text())["scores"]["Hungary"]["loss"]
    result = run.result()
    assert [result["test_loss"], result["last"]["test_loss"]] == pytest.approx([scored] * 2)


@pytest.mark.slow
def test_diwa_is_the_mean_of_the_draws_and_follows_the_sweep_as_it_grows(idag):
    batched = (*SWEEP, "--average-from=5", "--batching=on")
    outcome = idag(*batched, "--draws=2", "--diwa=uniform", "--diwa=greedy")
    assert "erm+average+diwa-uniform" in outcome.out and "Missing" not in outcome.out
    folder = SweepFolder("sweep")
    assert sum(map(folder.has_weights, folder.trained())) == 1
    assert "Averaging" not in idag(*batched, "--draws=2").err

    together = [folder.result(trial)["test_loss"] for trial in folder.trained()]
    assert "1 runs to train again" in idag(*batched, "--draws=3", "--keep-weights=all").err
    alone = [folder.result(trial)["test_loss"] for trial in folder.trained()[:2]]
    assert alone == pytest.approx(together, rel=1e-5)
    draws = [folder.run(trial).path for trial in folder.trained()]
    uniform, greedy = (folder.run(each) for each in folder.averages())
    assert_trees_close(weights(uniform.path), mean_of(map(weights, draws)), 1e-6)
    kept = [draws[draw] for draw in greedy.result()["diwa"]["draws"]]
    assert_trees_close(weights(greedy.path), mean_of(map(weights, kept)), 1e-6)

    def validation_loss(result):
        return np.mean([result["scores"][name]["loss"] for name in result["train_domains"]])

    best = min(validation_loss(folder.result(trial)) for trial in folder.trained())
    assert validation_loss(greedy.result()) <= best + 1e-6

    table = pd.read_csv("patients.csv").query("dataset == 'Hungary'")
    right = idag_bench.load_run(uniform.path)(table).argmax(1) == (table["num"] > 0)
    shown = idag_bench.report("sweep").loc["erm+average+diwa-uniform", "Hungary"]
    assert shown == pytest.approx(right.mean())
    assert idag("predict", uniform.path, "patients.csv").code == 0
    assert "cannot train further" in idag("train", *SMALL, f"--out={uniform.path}").err


def test_greedy_diwa_keeps_a_draw_only_if_the_mean_is_no_worse():
    values = [1.0, 9.0, -2.0, 4.0, -0.5]

    def load(draw):
        return State(np.float32(values[draw]), {}, None, {}, 0, None, {"count": np.int32(draw + 7)})

    total = sum_draws(range(5), load, lambda total: -abs(total.mean(load(0)).params))
    mean = total.mean(load(0))
    assert (total.draws, mean.params, mean.extra) == ((0, 2, 4), -0.5, {"count": 7})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": {"model.widths": [[8]]}}, r"differ in shape.*model\.widths"),
        ({"search": {"validation_share": [0.3]}}, "differ in their data.*validation_share"),
        ({"diwa": "gredy"}, "greedy"),
        ({"validation_share": 0, "selection": "leave-one-domain-out"}, "needs validation"),
        ({"swad": True, "average_from": 3}, "Choose one"),
        ({"backbone": "linear", "head_first": 3}, "needs a backbone that trains"),
    ],
)
def test_what_cannot_be_averaged_is_refused_before_anything_trains(tmp_path, options, message):
    usual = {"label": "num", "domain": "dataset", "ignore": "id", "test_domain": "Hungary"}
    usual |= {"algorithm": "erm", "draws": 2, "seeds": 1, "steps": 2, "diwa": "greedy"}
    with pytest.raises(InputError, match=message):
        idag_bench.sweep("patients.csv", out="sweep", **usual | options)
    assert not (tmp_path / "sweep").exists()
