"""`sweep.domainbed`, against the numbers in DomainBed's and SWAD's code."""

import json

import numpy as np
import pytest

import idag_bench
from idag_bench.output.table import Score
from idag_bench.studies.sweeps.selection import select_runs
from idag_bench.studies.sweeps.study import parse_study
from idag_bench.studies.sweeps.trials import DataReader, SweepTrial, plan_jobs
from idag_data.images.augment import torchvision_box
from tests.stand_ins import write_picture
from tests.support import clinics

VLCS = ("Caltech101", "LabelMe", "SUN09", "VOC2007")


@pytest.fixture
def planned(tmp_path):
    for domain, light, index in np.ndindex(4, 2, 3):
        write_picture(tmp_path / VLCS[domain] / f"c{light}" / f"{domain}{index}.png", light)

    def plan(method, draws=12, **sweep):
        sweep |= {"domainbed": True, "draws": draws, "seeds": 1, "test_domains": ["SUN09"]}
        tables = {
            "data": "vlcs",
            "data_dir": str(tmp_path),
            "sweep": sweep,
            "methods": {"": method},
        }
        return [job.config for job in plan_jobs(parse_study(tables), DataReader())]

    return plan


def test_the_defaults_and_the_search_are_domainbeds(planned):
    first, *drawn = planned({"algorithm": "erm"})
    assert (first.model.weights, first.crop) == ("timm/resnet50.tv_in1k", "torchvision")
    assert (first.batch_size, first.learning_rate, first.validate_every) == (32, 5e-5, 300)
    assert first.decay_biases
    sizes = {config.batch_size for config in drawn}
    assert len(sizes) > 4 and 8 <= min(sizes) <= max(sizes) <= 46


def test_what_the_user_gives_is_kept(planned):
    for config in planned({"algorithm": "erm", "batch_size": 4, "model": {"weights": "none"}}, 3):
        assert (config.batch_size, config.model.weights) == (4, "none")


def test_second_learning_rates_do_not_follow_the_first(planned):
    first, *drawn = planned({"algorithm": "rdm"})
    assert first.batch_size == 88
    assert first.rdm.late_rate * first.learning_rate == pytest.approx(1.5e-5)
    assert all(8e-6 <= c.rdm.late_rate * c.learning_rate <= 2e-5 for c in drawn)
    first, *drawn = planned({"algorithm": "dann"})
    assert (first.betas, first.dann.discriminator_rate) == ((0.5, 0.9), 1)
    assert all(1e-5 <= c.dann.discriminator_rate * c.learning_rate <= 10**-3.5 for c in drawn)
    assert {config.betas for config in drawn} == {(0, 0.9), (0.5, 0.9)}
    assert {config.dann.discriminator_steps for config in drawn} <= set(range(1, 8))


def test_the_averages_have_their_authors_settings(planned):
    (swad,) = planned({"algorithm": "erm", "swad": True}, 1)
    assert (swad.validate_every, swad.valley.tolerance) == (50, 0.2)
    diwa = planned({"algorithm": "erm"}, diwa=["uniform"])
    assert {config.learning_rate for config in diwa} == {1e-5, 3e-5, 5e-5}
    (plus,) = planned({"algorithm": "erm++"}, 1)
    assert (plus.head_first, plus.average_from, plus.model.freeze_statistics) == (500, 600, False)
    assert plus.model.weights == "timm/resnet50.ram_in1k"


def test_leaving_one_domain_out_chooses_the_step_too():
    def run(draw, left_out, *accuracies):
        scores = {"accuracy": accuracies[-1]}
        result = {"test_domain": left_out or "c", "train_domains": ["a", "b"], "selection": "last"}
        result |= {"select_by": "accuracy", "scores": {left_out or "c": scores, "": scores}}
        result["test_parts"] = {"rest": scores}
        result["test_by_step"] = {str(step): {"accuracy": a} for step, a in enumerate(accuracies)}
        return SweepTrial("erm", "c", 0, draw, left_out, {}, 2), result

    runs = [run(0, None, 0.11, 0.12), run(0, "a", 0.9, 0.1), run(0, "b", 0.7, 0.2)]
    runs += [run(1, None, 0.21, 0.22), run(1, "a", 0.5, 0.6), run(1, "b", 1.0, 0.6)]
    for domainbed, expected in ((True, 0.11), (False, 0.22)):
        (chosen,) = select_runs("leave-one-domain-out", runs, domainbed).values()
        assert chosen.scores == {"accuracy": expected}


def test_its_error_bar_divides_by_n():
    assert Score(None, [], ddof=0).spread([0.1, 0.2, 0.6]).error == pytest.approx(0.14**0.5 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("domainbed", [True, False])
def test_a_sweep_keeps_the_protocol_that_it_began_with(tmp_path, domainbed):
    table, out = clinics(300), tmp_path / "sweep"
    options = {"label": "ill", "domain": "site", "algorithm": "erm", "steps": 2, "draws": 1}
    for protocol in (domainbed, not domainbed):
        (tmp_path / "study.toml").write_text(f"sweep.domainbed = {str(protocol).lower()}")
        idag_bench.sweep(table, config=tmp_path / "study.toml", seeds=1, out=out, **options)
    result = json.loads(next(out.glob("runs/*/*/*/result.json")).read_text())
    name = result["test_domain"]
    scores = result["test_parts"]["rest"] if domainbed else result["scores"][name]
    assert idag_bench.report(out)[name].iloc[0] == pytest.approx(scores["accuracy"])
    assert json.loads((out / "sweep.json").read_text())["domainbed"] == domainbed


def test_torchvisions_crops_keep_four_fifths_of_a_square():
    draws = np.random.default_rng(0).random((2000, 4), "f")
    left, top, right, bottom = np.transpose([torchvision_box(200, 200, row) for row in draws])
    assert min(left.min(), top.min()) == 0 and max(right.max(), bottom.max()) == 200
    assert np.mean((right - left) * (bottom - top)) / 200**2 == pytest.approx(0.80, abs=0.01)
    assert torchvision_box(900, 300, draws[0]) == (250, 0, 650, 300)
