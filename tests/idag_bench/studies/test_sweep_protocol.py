"""A table's rows share a network, and each keeps its protocol as the sweep grows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import idag_bench
import idag_jax
from idag_bench.settings.keywords import settings_from
from idag_bench.settings.resolve import resolve
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.networks import with_one_network
from idag_bench.studies.sweeps.study import Study
from idag_bench.studies.sweeps.trials import DataReader
from idag_data import InputError
from tests.support import write_pictures

FROZEN = {"data": "pictures", "frozen": True, "backbone": "resnet18", "image_size": 32}


@pytest.fixture(autouse=True)
def in_folder_with_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path / "pictures").parent)


def sweep(**options):
    x = np.random.default_rng(0).normal(size=90)
    frame = pd.DataFrame({"x": x, "ill": x > 0, "ward": ["e", "w", "n"] * 30})
    usual = {"algorithm": "erm", "backbone": "linear", "steps": 4, "draws": 2, "seeds": 1}
    usual |= {"test_domain": "e", "batching": "off"}
    return idag_bench.sweep(frame, label="ill", domain="ward", out="sweep", **usual | options)


def test_a_row_keeps_its_settings_its_rule_and_its_selected_weights():
    sweep(selection="oracle", batch_size=8)
    for change, cause in [
        ({"batch_size": 16}, "batch_size was 8"),
        ({"steps": 6}, "now steps is 6"),
        ({"search": {"learning_rate": [0.5]}}, "learning_rate was"),
    ]:
        for extension in ({"test_domain": "w"}, {"seed": 7}):
            with pytest.raises(InputError, match=cause):
                sweep(**{"batch_size": 8} | change | extension)
    folder = SweepFolder("sweep")
    (selected,) = filter(folder.has_weights, folder.trained())
    assert "oracle" in sweep(test_domain="w", batch_size=8).attrs["title"]
    assert "oracle" not in sweep(selection="validation", batch_size=8).attrs["title"]
    assert folder.has_weights(selected)


def widths(settings, algorithms, stored=None):
    if stored is not None:
        Path("sweep").mkdir(exist_ok=True)
        Path("sweep/sweep.json").write_text(
            json.dumps({"format_version": 1, "trials": []} | stored)
        )
    study = Study(overrides=settings).with_algorithms(algorithms)
    study, facts = with_one_network(study, DataReader(), SweepFolder("sweep"))
    for name in facts["bottlenecks"]:
        config = resolve(study.methods[name].settings)[0]
        width = config.sections[config.components.algorithm.section].bottleneck
        assert width in (None, facts["bottlenecks"][name])
    return list(facts["bottlenecks"].values())


def test_rows_share_a_bottleneck_unless_they_are_given_their_own(tiny_backbones):
    assert widths(FROZEN, ["erm", "idag"]) == [0, 0]
    assert widths(FROZEN, ["erm", "idag", "coral", "auto"]) == [512] * 3
    assert widths(FROZEN | {"erm.bottleneck": 0}, ["erm", "coral"]) == [0, 512]
    wide = {"data": "pictures", "backbone": "mlp", "model.widths": [600]}
    assert widths(wide, ["erm", "idag"]) == [512, 512]


def test_a_sweep_goes_on_with_its_networks(tiny_backbones):
    def began(width):
        return {"bottlenecks": {"erm": width}, "shared_bottlenecks": {"frozen resnet18": width}}

    assert widths(FROZEN, ["erm", "irm"], began(512)) == [512, 512]
    assert widths(FROZEN, ["erm", "coral"], {}) == [0, 512]  # As an earlier release wrote it.
    with pytest.raises(InputError, match="coral needs a bottleneck of 512"):
        widths(FROZEN, ["coral"], began(0))


@pytest.mark.parametrize(
    ("spec", "width"),
    [
        (idag_jax.penalized("own", lambda z, outputs, batch, hyper: z.var()), 512),
        (idag_jax.penalized("own", lambda z, outputs, batch, hyper: outputs.var()), 0),
        (
            idag_jax.AlgorithmSpec(name="own", factory=idag_jax.coral, config=idag_jax.CoralConfig),
            512,
        ),
    ],
    ids=["features", "outputs", "spec"],
)
def test_a_plug_in_on_frozen_features_has_something_to_train(tiny_backbones, spec, width):
    config, _ = resolve(settings_from(FROZEN | {"algorithm": spec}, (), {}))
    assert config.sections["own"].bottleneck == width
