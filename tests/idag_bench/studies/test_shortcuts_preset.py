"""`idag reproduce shortcuts` and its data."""

import json

import numpy as np
import pytest
from PIL import Image

from idag_bench.settings.parsing import read_toml
from idag_bench.studies.reproduce import shortcut_data
from idag_bench.studies.reproduce.preset import PRESETS
from idag_bench.studies.reproduce.shortcuts import pop_cases
from tests.support import write_hospitals

CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")


def test_every_problem_names_methods_that_the_preset_has():
    tables = read_toml(PRESETS["shortcuts"], dict)
    cases = pop_cases(tables).values()
    assert {name for case in cases for name in case.methods} == set(tables["methods"])


def test_the_colour_is_the_digits_in_training_and_not_in_the_unseen_domain(mnist_dir, tmp_path):
    (tmp_path / "mnist").symlink_to(mnist_dir)
    seen, _, unseen = shortcut_data.ten_colours(tmp_path, 0).dataset.domains.values()

    def pairs(examples):
        return len(np.unique(np.column_stack([examples.x.max((1, 2)), examples.y]), axis=0))

    assert pairs(seen) <= 12 and pairs(unseen) > 60


def test_the_animals_styles_follow_the_class_and_then_reverse(tmp_path):
    rng = np.random.default_rng(0)
    for style in ("art_painting", "cartoon", "photo", "sketch"):
        for name in CLASSES:
            (folder := tmp_path / "PACS" / style / name).mkdir(parents=True)
            for index in range(11):
                Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype="u1")).save(
                    folder / f"{index}.png"
                )
    made = shortcut_data.animals(tmp_path, 0)
    parts = list(made.dataset.domains.values())
    agrees = made.shortcut == np.concatenate([each.y for each in parts]) // 2
    assert [each.mean().round(1) for each in np.split(agrees, 3)] == [1, 0.9, 0]
    assert len({path for each in parts for path in each.x.paths}) == len(agrees)


@pytest.mark.slow
def test_a_copy_of_the_preset_runs_and_resumes(idag, tmp_path):
    (tmp_path / "tables").mkdir()
    write_hospitals(tmp_path / "tables" / "heart-disease.csv")
    text = PRESETS["shortcuts"].read_text().replace("steps = 1000", "steps = 20")
    text = text.replace(', "group 2", "group 3", "group 4"', "")
    for others in (
        ', "idag as printed", "idag-drift", "idag-inputs", "auto"',
        ', "idag-drift", "idag-inputs"',
    ):
        text = text.replace(others, "")
    (tmp_path / "mine.toml").write_text(text)
    command = ["reproduce", tmp_path / "mine.toml", "--seeds=1", "--data-dir", tmp_path]
    command += ["--method=planted, mixed", "--method=heart-disease.csv", "--out", tmp_path / "out"]
    outcome = idag(*command)
    erm, oriented, *_ = json.loads((tmp_path / "out/figures.json").read_text())["parts"].values()
    assert erm["accuracy"] + 0.2 < oriented["accuracy"] and oriented["children"] == 2
    assert f"{100 * oriented['accuracy']:.1f}" in outcome.out and "geometric mean" in outcome.out
    again = idag(*command)
    assert again.out == outcome.out and "compiling" not in again.err
