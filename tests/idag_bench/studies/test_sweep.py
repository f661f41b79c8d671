import functools
import json
import os
import shutil
import signal
import threading
import time

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idag_bench.settings.components import components_of
from idag_bench.studies.sweeps import runner
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.parallel import device_groups, run_on_groups
from idag_bench.studies.sweeps.search import default_space, draw
from idag_bench.studies.sweeps.selection import select_runs
from idag_bench.studies.sweeps.trials import SweepTrial, slug
from idag_jax.training import signals
from tests.support import write_hospitals

DATA = ("--data=patients.csv", "--label=num", "--positive=>0", "--domain=dataset", "--ignore=id")
SMALL = (*DATA, "--backbone=linear", "--steps=20", "--test-domain=Hungary")


@pytest.fixture
def sweep(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(tmp_path / "patients.csv")
    return functools.partial(idag, "sweep", *SMALL, "--seeds=1", "--batching=off", "--out=sweep")


def results():
    folder = SweepFolder("sweep")
    return [(trial, folder.result(trial)) for trial in folder.trials()]


@pytest.mark.slow
def test_a_batched_trial_is_the_run_that_train_gives(sweep, idag, tmp_path):
    outcome = sweep(
        "--algorithm=vrex", "--draws=3", "--batching=on", "--swad", "--keep-weights=all"
    )
    assert outcome.code == 0
    trial, batched = results()[2]
    drawn = [f"--set={key}={value}" for key, value in trial.drawn.items()]
    idag("train", *SMALL, "--algorithm=vrex", "--swad", "--out=alone", *drawn)
    alone = json.loads((tmp_path / "alone/result.json").read_text())
    assert batched["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-4)
    assert batched["test_loss"] != pytest.approx(results()[1][1]["test_loss"], rel=1e-4)
    assert idag("predict", f"sweep/{trial.folder}", "patients.csv").code == 0


@pytest.mark.slow
def test_shards_share_the_work_and_only_what_is_missing_is_done(sweep, tmp_path):
    def run(*arguments):
        return sweep("--algorithm=erm", "--seeds=2", "--draws=2", *arguments)

    assert "Missing: erm, Hungary, seed 1 draw 0, 1" in run("--shard=0/2", "--batching=auto").out
    assert "2 runs to train" in (outcome := run("--shard=1/2")).err
    assert "±" in outcome.out
    assert "Missing" not in outcome.out
    assert "0 runs to train; 4 are done" in run().err
    shutil.rmtree(tmp_path / "sweep" / results()[0][0].folder)
    assert "3 runs to train; 3 are done" in run("--draws=3").err
    assert run("--steps=30", "--draws=3").code == 0
    assert {result["last"]["step"] for _, result in results()} == {30}

    before = (tmp_path / "sweep/sweep.json").read_text()
    assert "batch_size was 32 and is now 8" in run("--steps=30", "--set=batch_size=8").err
    write_hospitals(tmp_path / "patients.csv", 200)
    assert "on other data" in run("--steps=30").err
    assert (tmp_path / "sweep/sweep.json").read_text() == before


def with_weights():
    folder = SweepFolder("sweep")
    return [trial for trial in folder.trials() if folder.run(trial).checkpoints.steps()]


def test_only_the_selected_keep_their_weights_and_the_rest_are_retrained_on_request(sweep, idag):
    arguments = ("--algorithm=erm", "--draws=3")
    table, before = sweep(*arguments).out, results()
    assert with_weights() == [select_runs("validation", before)["erm", "Hungary", 0].trial]
    dropped = next(trial for trial, _ in before if trial not in with_weights())
    predict = ("predict", f"sweep/{dropped.folder}", "patients.csv")
    assert "--keep-weights all" in idag(*predict).err
    assert "past --steps 10" in sweep(*arguments, "--steps=10").err

    outcome = sweep(*arguments, "--keep-weights=all")
    assert "2 runs to train again" in outcome.err
    assert (outcome.out, results(), idag(*predict).code) == (table, before, 0)
    assert sweep(*arguments).code == 0 and len(with_weights()) == 3


def test_a_sweep_stored_without_keep_weights_keeps_every_weight(sweep, tmp_path):
    sweep("--algorithm=erm", "--draws=1")
    described = json.loads((path := tmp_path / "sweep/sweep.json").read_text())
    del described["keep_weights"]
    path.write_text(json.dumps(described))
    assert sweep("--algorithm=erm", "--draws=2").code == 0 and len(with_weights()) == 2


def test_trials_are_spread_over_the_devices_and_score_as_on_all_of_them(sweep, monkeypatch):
    train, used, both = runner.fit_runs, set(), threading.Barrier(2, timeout=120)

    def watched(*arguments, **options):
        both.wait()
        outcomes = train(*arguments, **options)
        used.add(tuple(outcomes[0].fitted.state.step.devices()))
        return outcomes

    arguments = ("--algorithm=erm", "--draws=1", "--seeds=2")
    with monkeypatch.context() as patch:
        patch.setattr(runner, "fit_runs", watched)
        assert sweep(*arguments).code == 0
    assert used == {(device,) for device in jax.devices()}
    apart = [result["test_loss"] for _, result in results()]
    shutil.rmtree("sweep")
    sweep(*arguments, "--devices-per-trial=2")
    assert [result["test_loss"] for _, result in results()] == pytest.approx(apart, rel=1e-4)


@pytest.mark.parametrize("cause", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_on_one_device_stops_the_others(cause, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs lack it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def work(index):
        if index and cause is ZeroDivisionError:
            raise cause
        if index:
            os.kill(os.getpid(), signal.SIGINT)
        for _ in range(6000):
            signals.stop_if_interrupted()
            time.sleep(0.01)
        ended.append(index)

    ended = []
    with pytest.raises(cause):
        run_on_groups(device_groups(1), work)
    assert not ended


def test_a_diverged_trial_is_named_and_not_tried_again(sweep, tmp_path):
    (tmp_path / "study.toml").write_text(
        '[search]\nlearning_rate = [3e38]\n[methods."my <b>|"]\nalgorithm = "erm"\n'
    )
    outcome = sweep("--config=study.toml", "--draws=2", "--batching=on")
    assert "Diverged: my <b>|, Hungary, seed 0 draw 1" in outcome.out
    assert [bool(result) for _, result in results()] == [True, False]
    assert "0 runs to train" in sweep("--config=study.toml", "--draws=2").err


def test_leaving_a_domain_out_never_touches_the_test_domain(sweep, idag):
    outcome = sweep("--algorithm=erm", "--draws=1", "--selection=leave-one-domain-out")
    assert "Selection: leave-one-domain-out" in outcome.out
    inner = [result for trial, result in results() if trial.left_out]
    assert [len(result["scores"]) for result in inner] == [3, 3, 3]
    assert not any("Hungary" in result["scores"] for result in inner)
    assert "ORACLE" in idag("report", "sweep", "--selection=oracle").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label="], "Give --algorithm"),
        (["--algorithm=erm", "--shard=2/2"], "I from 0 to N−1"),
        (["--algorithm=erm", "--devices-per-trial=3"], "must divide the 2 devices"),
        (["--algorithm=erm", "--keep-weights=best"], "selected"),
        (["--algorithm=erm", "--draws=0"], "at least 1"),
        (["--algorithm=erm", "--draws=1000000"], "at most 100,000 runs"),
        (["--algorithm=erm", "--algorithm=rice"], "rice needs views"),
        (["--algorithm=erm", "--set=irm.anneal_steps=1"], "No method here reads irm.anneal_steps"),
        (["--algorithm=erm", "--set=validation_share=0"], "--selection leave-one-domain-out"),
        (["--algorithm=erm", "--config=bad.toml"], "To search learning_rate"),
    ],
)
def test_a_mistake_shows_before_anything_is_written(sweep, tmp_path, arguments, message):
    (tmp_path / "bad.toml").write_text('[search]\nlearning_rate = "1e-3 to 1"\n')
    outcome = sweep(*arguments)
    assert (outcome.code, message in outcome.err.splitlines()[-1]) == (1, True)
    assert not (tmp_path / "sweep").exists()


@given(st.integers(0, 99), st.integers(1, 99))
def test_draws_are_seeded_and_within_table_e2(seed, number):
    def space(algorithm):
        settings = {"algorithm": algorithm, "backbone": "resnet50"}
        return default_space(components_of(settings).configured(settings), "fine-tuned")

    drawn = draw(space("idag"), seed, number)
    assert len(drawn) == 9
    assert 1e-5 <= drawn["learning_rate"] <= 3.163e-4
    assert 0.99 <= drawn["idag.prototype_momentum"] <= 0.999
    assert 1e5 <= drawn["idag.max_penalty"] <= 1e8
    assert draw(space("erm"), seed, number).items() < drawn.items()
    assert draw(space("idag"), seed + 1, number) != drawn
    assert draw(space("idag"), seed, 0) == {}


@given(st.text(), st.text())
def test_slugs_are_safe_and_distinct(name, other):
    assert not set(slug(name)) & set("/\\. ")
    assert slug(name)
    assert (slug(name) == slug(other)) == (name == other)


def test_each_rule_chooses_by_its_own_score():
    def run(number, selected, last, held_out, left_out):
        def model(seen, tag):
            scores = {"a": {"accuracy": seen}, "t": {"accuracy": 1 - seen, "tag": tag}}
            parts = {"held_out": {"accuracy": held_out}, "rest": {"tag": "rest"}}
            return {"scores": scores, "test_parts": parts}

        result = model(selected, "selected") | {"last": model(last, "last")}
        result |= {"selection": "validation", "select_by": "accuracy", "train_domains": ["a"]}
        helper = {"test_domain": "a", "scores": {"a": {"accuracy": left_out}}}
        return [
            (SweepTrial("m", "t", 0, number, left, {}, 1), r)
            for left, r in ((None, result), ("a", helper))
        ]

    runs = [each for n in range(4) for each in run(n, *(0.9 if n == i else 0.5 for i in range(4)))]
    rules = ("validation", "last", "oracle", "leave-one-domain-out")
    chosen = [select_runs(rule, runs)["m", "t", 0] for rule in rules]
    assert [choice.trial.draw for choice in chosen] == [0, 1, 2, 3]
    assert [choice.scores["tag"] for choice in chosen] == ["selected", "last", "rest", "selected"]


@pytest.mark.parametrize(("draws", "selected"), [(1, 1), (2, 0)])
def test_a_draw_without_validation_is_selected_only_if_it_has_no_rival(draws, selected):
    result = {"scores": {"t": {"accuracy": 0.5}}, "train_domains": ["a"], "solved": True}
    result |= {"selection": "last", "select_by": "accuracy"}
    runs = [(SweepTrial("m", "t", 0, number, None, {}, 1), result) for number in range(draws)]
    assert len(select_runs("validation", runs)) == selected
