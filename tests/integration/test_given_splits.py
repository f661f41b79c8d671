"""Runs on data that comes with a split, and their worst groups. The data are made-up stand-ins."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from idag_bench.runs.scoring import selection_value
from idag_jax import Classification
from idag_jax.training.scores import with_intervals
from tests import stand_ins
from tests.support import sets

SMALL = ("--algorithm=erm", "--out=run", *sets(batch_size=4, learning_rate=0.05, track_test=True))
LINEAR = ("--backbone=linear", *SMALL, *sets(image_size=8, augment=False))
FROZEN = ("--frozen", *SMALL, *sets(image_size=28))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def test_the_worst_group_is_the_lowest_recall_in_any_domain():
    y, said = np.array([0] * 8 + [2] * 4), np.array([0] * 7 + [1, 2, 0, 0, 0])
    found = with_intervals(Classification(3), np.eye(3)[said], y)
    low, high = found["intervals"]["worst_group_accuracy"]
    assert low < found["worst_group_accuracy"] == 0.25 < high
    assert (
        selection_value({"a": found, "b": {"worst_group_accuracy": 0.75}}, "worst_group_accuracy")
        == 0.25
    )


def test_waterbirds_trains_resumes_evaluates_and_predicts(idag, tmp_path):
    folder = stand_ins.write_waterbirds(tmp_path)
    command = ("train", "--data=waterbirds", "--data-dir=.", *LINEAR)
    assert "6 train, 2 val, 4 test" in idag(*command, "--steps=1").err
    outcome, result = idag(*command, "--steps=60"), read("run/result.json")
    assert "Resuming at step 1" in outcome.err
    assert "Worst-group accuracy 0.0%: waterbird in land (2 of 8 examples)" in outcome.out
    assert (result["test_domain"], result["test_accuracy"]) == (None, 0.75)
    assert (result["worst_group_accuracy"], result["validation_worst_group_accuracy"]) == (0, 1)
    assert [group["accuracy"] for group in result["test_groups"]] == [1, 0, 1, 1]
    assert (result["scores"]["land"]["examples"], result["test_scores"]["land"]["examples"]) == (
        2,
        4,
    )

    assert idag("evaluate", "run", "--data=waterbirds", "--json=test.json").code == 0
    assert read("test.json")["groups"] == result["test_groups"]
    assert "accuracy 100.0%" in idag("evaluate", "run", "--data=waterbirds", "--split=val").out

    (folder / "001.Some_bird/train_0.jpg").unlink()
    outcome = idag("predict", "run", folder / "metadata.csv")
    rows = list(csv.DictReader(outcome.out.splitlines()))
    assert (outcome.code, len(rows), rows[-1]["label"]) == (1, 23, "waterbird")
    assert "train_0.jpg: No such file" in outcome.err


def test_camelyon17_selects_on_one_hospital_and_tests_on_another(idag, tmp_path):
    stand_ins.write_camelyon17(tmp_path)
    outcome = idag("train", "--data=camelyon17", "--data-dir=.", *LINEAR, "--steps=1")
    result = read("run/result.json")
    assert outcome.code == 0
    assert (result["test_domain"], result["validation_domains"]) == ("hospital_2", ["hospital_1"])
    assert result["test_accuracy"] == result["scores"]["hospital_2"]["accuracy"]
    assert list(result["test_parts"]) == ["rest"]  # Even an oracle selects on no test row.


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_backbones")
def test_a_listing_does_not_resume_under_another_split(idag, tmp_path):
    table = stand_ins.write_listing(tmp_path)
    table.to_csv("listing.csv", index=False)
    command = ("train", "--data=listing.csv", "--label=kind", "--domain=site", *FROZEN)
    assert idag(*command, "--steps=1").code == 0
    table.drop(columns=["site", "split"]).to_csv("new.csv", index=False)
    assert "of 20 examples" in idag("evaluate", "run", "--data=new.csv").out
    assert "marked as test" in idag("evaluate", "run", "--data=new.csv", "--split=test").err
    table.replace({"split": {"test": "train"}}).to_csv("listing.csv", index=False)
    assert "holds a run on other data" in idag(*command, "--steps=20").err
