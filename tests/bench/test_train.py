import json

import pytest


@pytest.fixture
def train(idag, mnist_dir, tmp_path):
    def run(*arguments, out="run", data="colored-mnist", algorithm="idag", steps=20):
        small = ["model.widths=8,8", "batch_size=8", "idag.warmup_steps=4", "idag.outer_every=3"]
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
    assert description["format_version"] == 2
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
    outcome = train(*arguments)
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
