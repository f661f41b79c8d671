import json

import numpy as np
import pytest

import idag_jax
from idag_bench import load_run
from idag_bench.output import diagram, figures
from idag_data import InputError
from tests.support import assert_trees_equal, stream, write_hospitals


@pytest.fixture
def train(idag, mnist_dir, tmp_path):
    def run(*arguments, out="run", data="colored-mnist", algorithm="idag", steps=20):
        small = ["model.widths=8,8", "batch_size=8"]
        small += ["idag.warmup_steps=4", "idag.outer_every=3"] * algorithm.startswith("idag")
        return idag(
            *("train", "--data", data, "--data-dir", mnist_dir, "--algorithm", algorithm),
            *("--steps", steps, "--out", tmp_path / out, "--set", "validate_every=10"),
            *(word for setting in small for word in ("--set", setting)),
            *arguments,
        )

    return run


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("algorithm", "data", "test_domain"),
    [
        ("erm", "colored-mnist", "minus90"),
        ("idag", "colored-mnist", "plus80"),
        ("rice", "palette-mnist", "test"),
        ("idag+rice", "rotated-mnist", "30"),
    ],
)
@pytest.mark.slow
def test_a_run_leaves_a_whole_folder(train, tmp_path, algorithm, data, test_domain):
    outcome = train("--test-domain", test_domain, algorithm=algorithm, data=data)
    assert outcome.code == 0
    result, description = (read(tmp_path / "run" / name) for name in ("result.json", "config.json"))
    assert (result["algorithm"], result["test_domain"]) == (algorithm, test_domain)
    assert result["accuracy"][test_domain] == result["test_accuracy"]
    assert result["test_loss"] > 0
    assert f"{result['test_accuracy']:.1%}" in outcome.out
    assert "step 20/20  loss" in outcome.err
    assert (result["graph"] is not None) == algorithm.startswith("idag")
    assert description["format_version"] == 4
    assert description["versions"]["jax"]
    assert set(result["accuracy"]) == {*description["train_domains"], test_domain}

    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    validations = [record for record in map(json.loads, lines) if "validation" in record]
    assert test_domain not in validations[0]["validation"]
    best = max(
        (sum(domain["accuracy"] for domain in record["validation"].values()), record["step"])
        for record in validations
    )
    assert result["step"] == best[1]
    assert (tmp_path / "run" / "checkpoints" / str(result["step"])).is_dir()


def test_the_same_command_resumes_to_the_same_files(train, tmp_path):
    train(steps=10)
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 20, "loss": 99}\n{"step": 3')
    assert "Resuming at step 10" in train().err
    train(out="straight")
    for name in ("result.json", "metrics.jsonl"):
        assert (tmp_path / "run" / name).read_text() == (tmp_path / "straight" / name).read_text()
    assert read(tmp_path / "run" / "result.json")["test_accuracy"] is None

    before = (tmp_path / "run" / "config.json").read_text()
    assert "seed was 0 and is now 1" in train("--seed", 1).err
    assert "past --steps 5" in train(steps=5).err
    assert (tmp_path / "run" / "config.json").read_text() == before


def test_set_overrides_flags_and_flags_override_the_file(train, tmp_path):
    (tmp_path / "run.toml").write_text('seed = 1\nsteps = 9\nselection = "last"\nlog_every = 2\n')
    train("--config", tmp_path / "run.toml", "--seed", 2, "--set", "steps=3", algorithm="erm")
    config = read(tmp_path / "run" / "config.json")["config"]
    assert (config["seed"], config["steps"], config["log_every"]) == (2, 3, 2)


def test_divergence_names_a_term_and_can_be_retried(train):
    outcome = train("--set", "learning_rate=1e30", algorithm="erm")
    assert outcome.code == 1
    assert "supervised = nan" in outcome.err
    assert train(algorithm="erm").code == 0


def test_another_programs_files_are_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text("[1]")
    assert "is not a run" in train().err
    assert (tmp_path / "run" / "config.json").read_text() == "[1]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--test-domain", "minus9"], "Did you mean minus90"),
        (["--test-domain", "[red]x[/blue]"], "'[red]x[/blue]'"),
        (["--data-dir", "nowhere"], "There is no folder nowhere"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--algorithm=irm", "--set", "batch_size=1"], "batch_size of at least 2"),
        (["--set", "idag.temperature=1"], "erm does not read idag.temperature"),
        (["--algorithm=idag-features", "--set", "idag.max_penalty=1"], "does not read"),
        (["--set", "batch_size=100000000"], "batch_size is at most 500,000"),
        (["--data=rotated-mnist", "--set", "batch_size=500000"], "over 8 GiB"),
        (["--process", "2/2", "--coordinator", "127.0.0.1:1"], "I from 0 to N−1"),
        (
            ["--data=palette-mnist", "--set", "model.widths=2,2,2,2,2"],
            "too small",
        ),
        (
            ["--data=palette-mnist", "--algorithm=rice", "--test-domain=original"],
            "rice needs views",
        ),
    ],
)
def test_a_mistake_is_one_sentence_and_leaves_nothing(train, tmp_path, arguments, message):
    outcome = train(*arguments, algorithm="erm")
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_validation_share_of_0_trains_on_every_row(train, idag, tmp_path):
    outcome = train("--set", "validation_share=0", "--test-domain=minus90")
    result = read(tmp_path / "run" / "result.json")
    assert (outcome.code, result["selection"], result["step"]) == (0, "last", 20)
    assert list(result["scores"]) == ["minus90"]
    assert idag("report", tmp_path / "run", "--format=html").code == 0
    assert train("--set", "validation_share=0", out="whole").code == 0
    assert "has no scores" in idag("report", tmp_path / "whole").err
    assert "needs validation" in train("--set", "validation_share=0", "--swad", out="swad").err


def test_a_domain_of_one_row_trains_with_a_notice(idag, tmp_path):
    table = write_hospitals(tmp_path / "patients.csv")
    table.write_text(table.read_text() + "401,50,Oslo,none,200,0.5,1\n")
    options = ("--data", table, "--label=num", "--positive=>0", "--domain=dataset", "--ignore=id")
    options += ("--algorithm=erm", "--backbone=linear", "--steps=20", "--test-domain=Hungary")
    assert "is not validated: Oslo" in idag("train", *options, "--out", tmp_path / "run").err
    assert "Oslo" in read(tmp_path / "run" / "result.json")["train_domains"]
    outcome = idag("sweep", *options, "--draws=1", "--seeds=1", "--out", tmp_path / "sweep")
    assert (outcome.code, "missing" in outcome.out.replace("--missing", "")) == (0, False)


def test_the_folder_that_fit_wrote_says_how_to_open_it(tmp_path):
    algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(3))
    trained = idag_jax.fit(algorithm, stream(), steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(InputError, match="Give it to `fit` as checkpoint_dir"):
        load_run(tmp_path)
    again = idag_jax.fit(algorithm, stream(), steps=2, checkpoint_dir=tmp_path)
    assert_trees_equal(again.state, trained.state)


def test_the_plot_of_a_graph_names_its_nodes():
    names, mask = ["age", "$cost$"], np.ones(2)
    graph = diagram.around_label(np.eye(3, k=-1), mask, names, "label")
    drawn, bars = figures.learned_graph(graph, mask, names, []).axes
    assert {*names, "label"} <= {text.get_text() for text in drawn.texts}
    assert [label.get_text() for label in bars.get_yticklabels()] == names
