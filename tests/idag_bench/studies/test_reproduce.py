import json
import re

import jax
import numpy as np
import pytest

from idag_bench.settings.parsing import read_toml
from idag_bench.studies.reproduce import triangle
from idag_bench.studies.reproduce.preset import PRESETS, at_scale
from idag_bench.studies.sweeps.study import parse_study
from idag_bench.studies.sweeps.trials import DataReader, plan_jobs
from tests.support import TINY_GAN, sets, write_pictures

pytestmark = pytest.mark.usefixtures("tiny_backbones")

NO_SWEEPS = ("triangle", "synthetic", "planted", "tables", "leaderboard", "shortcuts")
SWEEPS = [name for name in PRESETS if name not in NO_SWEEPS]
DIGITS = ("colored-mnist", "colored-mnist-oracle", "palette-mnist", "learned-views")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, mnist_dir):
    pictures = write_pictures(tmp_path_factory.mktemp("pictures"))
    return lambda name: {"data_dir": str(mnist_dir)} if name in DIGITS else {"data": str(pictures)}


@pytest.mark.parametrize("scale", ["cpu", "paper"])
@pytest.mark.parametrize("name", SWEEPS)
def test_every_method_of_a_preset_has_valid_settings(name, scale, stand_ins):
    tables = at_scale(read_toml(PRESETS[name], dict), scale)
    tables = {k: v for k, v in tables.items() if k not in ("experiment", "published")}
    study = parse_study(tables | stand_ins(name))
    study.sweep.update(draws=2, seeds=1)
    assert {job.trial.method for job in plan_jobs(study, DataReader())} >= set(study.methods)


@pytest.mark.parametrize(
    ("name", "scale", "methods", "shown"),
    [
        ("colored-mnist", "cpu", ["dann", "idag"], "figure-d1.png"),
        ("palette-mnist", "paper", ["rice"], "96.9"),
        ("learned-views", "cpu", [], "digit read right"),
        ("pacs", "cpu", ["rice", "idag-features", "coral"], "not comparable"),
        ("pacs", "laptop", ["erm+views", "idag+rice"], "last four blocks"),
        ("pacs-ridge", "cpu", ["rice+ridge"], "leave-one-domain-out"),
        ("pacs-auto", "cpu", ["auto+views", "rice"], "auto+views"),
        ("pacs-text", "cpu", ["zero-shot"], "zero-shot"),
        ("vlcs", "paper", ["rice"], "the views saw cartoon, photo"),
        ("office-home", "cpu", ["mtl"], "Mean time of a run"),
        ("domain-net", "cpu", ["groupdro"], "frozen"),
        ("single-domain", "cpu", [], "rice from photo"),
        ("idag-ablation", "cpu", ["no acyclicity"], "no acyclicity"),
    ],
)
@pytest.mark.slow
def test_a_copy_of_a_preset_runs(
    idag, tmp_path, stand_ins, tiny_weights, name, scale, methods, shown
):
    text = PRESETS[name].read_text().replace('size = "paper"', 'size = "small"')
    text = re.sub(r"(?m)^cyclegan = .*$", "", text)
    tiny = "".join(f"{key} = {value}\n" for key, value in TINY_GAN.items())
    (tmp_path / "mine.toml").write_text(text.replace('"small"\n', f'"small"\nsteps = 2\n{tiny}'))
    small = stand_ins(name) | {"batch_size": 2, "image_size": 28, "model.widths": 4}
    small |= {
        f"{section}.bottleneck": 4 for section in ("idag", "coral") if f"{section} = " in text
    }
    if scale == "laptop":
        del small["coral.bottleneck"]
    if scale != "cpu" and name not in DIGITS:  # DomainBed's protocol names its own weights.
        small["model.weights"] = tiny_weights["resnet18" if scale == "laptop" else "resnet50"]
    if name == "pacs-text":
        del small["model.widths"]
    held = {"colored-mnist": "minus90"}.get(name, "test" if name in DIGITS else "sketch")
    outcome = idag(
        *("reproduce", tmp_path / "mine.toml", "--scale", scale, "--out", tmp_path / "out"),
        *("--steps=2", "--draws=1", "--seeds=1", "--test-domain", held, *sets(**small)),
        *(f"--method={method}" for method in methods),
    )
    assert outcome.code == 0, outcome.err
    assert shown in outcome.out
    assert "issing" not in outcome.out


def test_synthetic_finds_the_cause_where_regression_does_not(idag, tmp_path):
    assert idag("reproduce", "synthetic", "--seeds=1", "--out", tmp_path).code == 0
    parts = json.loads((tmp_path / "figures.json").read_text())["parts"]
    assert parts["quiet child, invariance, 0"] == pytest.approx([1, 0], abs=0.05)
    assert parts["quiet child, regression, 0"][1] > 0.5


def test_the_triangles_transformations_keep_the_area_and_its_noise_has_variance_1():
    X, y = triangle.sample(jax.random.key(0), 20_000, -3.0)
    areas = np.abs(np.linalg.det(np.asarray(triangle.transformed(X), np.float64)))
    np.testing.assert_allclose(areas, areas[:1].repeat(6, 0), atol=1e-4)
    assert np.var(y - areas[0]) == pytest.approx(1, abs=0.03)
    assert np.corrcoef(y - areas[0], X[:, 0].sum(-1))[0, 1] > 0.6


@pytest.mark.slow
def test_rice_has_the_best_worst_case_on_the_triangle_and_it_resumes(idag, tmp_path):
    command = ("reproduce", "triangle", "--out", tmp_path, *sets(simulations=2, rows=400))
    outcome = idag(*command)
    worst = [float(line.split()[-1]) for line in outcome.out.splitlines()[3:7]]
    assert worst[3] < 1.4 < min(worst[:3])
    assert (tmp_path / "figure-2.png").exists()
    assert idag(*command).out == outcome.out
    assert "rows was 400" in idag(*command, "--set=rows=9").err
    assert "at least 1" in idag(*command, "--set=simulations=0").err
