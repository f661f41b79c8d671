"""`train` and `sweep` with a user's optimiser, log, token ids and nested inputs."""

import functools
import json

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import idag_bench
from idag_bench.applied.export.writing import write
from idag_bench.settings.optimizers import optimizer_reference
from idag_data import InputError
from tests.plugins.network import Net
from tests.support import assert_trees_equal

_rng = np.random.default_rng(0)
IDS = _rng.integers(1, 6, size=(90, 4)) * (np.arange(4) < _rng.integers(1, 5, size=(90, 1)))
LABELS = {"y": IDS[:, 0] > 3, "domain": np.arange(90) % 3}
TEXT = {"ids": IDS, "attention": IDS > 0}
NUMBERS = {"x": IDS / 2} | LABELS
SHORT = {"algorithm": "erm", "test_domain": 2, "steps": 4, "batch_size": 8}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, x):
        if isinstance(x, dict):
            return nn.Embed(6, 2)(x["ids"]) * x["attention"][..., None]
        return nn.Embed(6, 2)(x[0] if isinstance(x, tuple) else x)


def swap_tokens(key, x):
    return x | {"ids": x["ids"].at[..., -1].set(jax.random.randint(key, x["ids"].shape[:2], 0, 6))}


def test_nested_inputs_train_resume_predict_and_export(tmp_path):
    options = SHORT | {"algorithm": "rice", "views": swap_tokens, "backbone": Embedding}
    train = functools.partial(idag_bench.train, out="run", learning_rate=0.05, **options)
    train({"x": TEXT} | LABELS)
    result = train({"x": TEXT} | LABELS, steps=60)
    assert result["test_accuracy"] == 1
    model = idag_bench.load_run("run", [Embedding])
    as_lists = {name: array.tolist() for name, array in TEXT.items()}
    np.testing.assert_array_equal(model(as_lists), result.model(TEXT))
    logits = model.state.params["classifier"](model.features(TEXT))
    np.testing.assert_allclose(model.apply(model.encode(TEXT)), logits, atol=1e-5)
    write(model, tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(model.encode(TEXT)), logits, atol=1e-5)
    for wrong in (IDS, {"ids": IDS}, TEXT | {"ids": IDS / 2}, TEXT | {"ids": IDS[:, :2]}):
        with pytest.raises(InputError, match="takes inputs like"):
            model(wrong)
    with pytest.raises(InputError, match="on other data"):
        train({"x": TEXT | {"attention": IDS > 1}} | LABELS, steps=70)


@pytest.mark.parametrize("x", [IDS.astype(np.uint8), (IDS, IDS > 0)], ids=["bytes", "tuple"])
def test_token_ids_reach_ones_own_backbone(x):
    result = idag_bench.train({"x": x} | LABELS, backbone=Embedding, out="run", **SHORT)
    (table,) = jax.tree.leaves(result.model.state.params["network"])
    features = idag_bench.load_run("run", [Embedding]).features(x)
    np.testing.assert_array_equal(features, table[IDS].reshape(90, -1))


def test_built_in_backbones_take_integers_as_a_table_and_refuse_nested_inputs():
    model = idag_bench.train({"x": IDS} | LABELS, out="run", **SHORT).model
    assert model.preparation.encoding.features == ["x0", "x1", "x2", "x3"]
    with pytest.raises(InputError, match="your own network"):
        idag_bench.train({"x": TEXT} | LABELS, out="nested")


def test_a_stored_run_that_took_integers_for_a_table_resumes_so(tmp_path):
    train = functools.partial(
        idag_bench.train, {"x": IDS} | LABELS, backbone=Net, out="run", **SHORT
    )
    train(keep_integers=False)
    stored = json.loads((tmp_path / "run/config.json").read_text())
    del stored["config"]["keep_integers"], stored["config"]["optimizer"]
    del stored["encoding"]["structure"]
    (tmp_path / "run/config.json").write_text(json.dumps(stored | {"first_version": 2}))
    result = train(steps=6)
    assert (result["last"]["step"], result.model.preparation.encoding.kind) == (6, "table")


def test_an_optimiser_trains_and_only_an_equal_one_resumes():
    train = functools.partial(idag_bench.train, NUMBERS, backbone="linear", **SHORT)
    train(optimizer=optax.sgd(0.1, 0.9), out="run", selection="last")
    for other in (optax.sgd(0.2, 0.9), None):
        with pytest.raises(InputError, match="optimizer was 'trace"):
            train(optimizer=other, out="run", selection="last", steps=6)
    train(optimizer=optax.sgd(0.1, 0.9), out="run", selection="last", steps=6)
    built = functools.partial(optax.sgd, momentum=0.9)
    whole = train(optimizer=built, learning_rate=0.1, out="whole", selection="last", steps=6)
    assert_trees_equal(idag_bench.load_run("run").state.params, whole.model.state.params)
    with pytest.raises(InputError, match="does not read learning_rate"):
        train(optimizer=optax.sgd(0.1), learning_rate=0.5, out="refused")
    with pytest.raises(InputError, match="must be an Optax optimiser"):
        train(optimizer="sgd", out="refused")


def test_an_optimisers_name_follows_its_numbers_and_schedules():
    def optimizers():
        return [
            optax.adam(1e-3),
            optax.adam(1e-3, b1=0.8),
            optax.adam(optax.cosine_decay_schedule(1e-3, 100)),
            optax.adam(optax.cosine_decay_schedule(1e-3, 200)),
            optax.adam(lambda step: 1 / (1 + step)),
            optax.adam(lambda step: 2 / (1 + step)),
            optax.inject_hyperparams(optax.adam)(1e-3),
            optax.inject_hyperparams(optax.adam)(1e-2),
            optax.MultiSteps(optax.adam(1e-3), 2),
            optax.MultiSteps(optax.adam(1e-3), 3),
            optax.partition({"all": optax.adam(1e-3)}, lambda params: "all"),
            optax.lbfgs(),
            optax.adam,
            optax.adamw,
        ]

    names = list(map(optimizer_reference, optimizers()))
    assert names == list(map(optimizer_reference, optimizers()))
    assert len(set(names)) == len(names)


def test_the_log_gets_validation_scores_and_the_file_keeps_its_lines(tmp_path):
    records = []
    idag_bench.train(NUMBERS, **SHORT, log_every=2, log=records.append, out="run")
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [("loss" in line, "validation" in line) for line in lines] == [
        (True, False),
        (True, False),
        (False, True),
    ]
    assert [record["loss"] for record in records] == [line["loss"] for line in lines[:2]]
    accuracies = [scores["accuracy"] for scores in lines[2]["validation"].values()]
    assert records[1]["validation_accuracy"] == pytest.approx(np.mean(accuracies))


@pytest.mark.parametrize(
    ("optimizer", "searched"), [(optax.sgd, {"learning_rate"}), (optax.sgd(0.1), set())]
)
def test_a_sweep_searches_what_the_optimiser_reads(optimizer, searched, tmp_path):
    records = []
    idag_bench.sweep(
        {"x": IDS} | LABELS,
        **SHORT,
        backbone=Embedding,
        optimizer=optimizer,
        log=records.append,
        draws=2,
        seeds=1,
        batching="off",
        out="sweep",
    )
    trials = json.loads((tmp_path / "sweep/sweep.json").read_text())["trials"]
    assert trials[1]["drawn"].keys() == searched
    losses = {record["draw"]: record["validation_loss"] for record in records}
    assert (losses[0] != losses[1]) == bool(searched)
