import json
import subprocess
import sys

import pytest

from idag_bench.settings.parsing import flatten, read_assignments, read_toml
from idag_bench.settings.resolve import resolve
from idag_data import InputError

BASE = {"data": "palette-digits", "algorithm": "idag+rice"}


def resolved(settings):
    return flatten(resolve(BASE | settings)[0].tables())


def test_typed_values_get_their_keys_types():
    typed = ["steps=1e3", " Learning-Rate = 1", "test_domain=015", "model.widths=[8, 4]"]
    typed += ["idag.detach_mask=False", "idag.bottleneck=none", "rice.supervise='Views'"]
    found = resolved(read_assignments([*typed, "train_domains=a,b"]))
    assert (
        found.items()
        >= {
            "steps": 1000,
            "learning_rate": 1.0,
            "test_domain": "015",
            "model.widths": (8, 4),
            "idag.detach_mask": False,
            "idag.bottleneck": None,
            "rice.supervise": "views",
            "train_domains": ("a", "b"),
        }.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_toml_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "run.toml"
    path.write_bytes("test_domain = 15\r\n\r\n[IDAG]\r\ntemperature = 1\r\n".encode(encoding))
    found = resolved(read_toml(path, flatten))
    assert (found["test_domain"], found["idag.temperature"]) == ("15", 1.0)


@pytest.mark.parametrize(
    ("content", "message"), [(b"steps = 1,5", "line 1"), ("steps = 1".encode("utf-16"), "UTF-8")]
)
def test_broken_toml_is_explained(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"run.toml.*{message}"):
        read_toml(tmp_path / "run.toml", flatten)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("lerning_rate=1", "Did you mean learning_rate"),
        ("temperature=1", r"Did you mean idag.temperature\?"),
        ("algorithm=idga", "Did you mean iga or idag"),
        ("backbone=convent", "Did you mean convnet"),
        ("data=coloured-mnist", "Did you mean colored-mnist"),
        ("rice.supervise=view", "Did you mean views"),
        ("irm.penalty_weight=1", r"idag\+rice does not read irm.penalty_weight"),
        ("idag.temperatur=1", "Did you mean idag.temperature"),
        ("steps", "KEY=VALUE"),
        ("steps=1.5", "steps must be a whole number"),
        ("steps=0", "steps must be at least 1"),
        ("learning_rate=0,001", "learning_rate must be a number"),
        ("learning_rate=nan", "must be finite"),
        ("idag.temperature=-1", "idag.temperature must be finite and not negative"),
        ("model.instance_norm=maybe", "true or false"),
    ],
)
def test_mistakes_are_explained(assignment, message):
    with pytest.raises(InputError, match=message):
        resolve(BASE | read_assignments([assignment]))


def test_a_resolved_config_survives_json():
    config, _ = resolve(BASE | {"model.widths": [3], "idag.bottleneck": 7, "test_domain": "None"})
    assert config.rice.consistency_weight == 0.25
    stored = flatten(json.loads(json.dumps(config.tables())))
    assert config.components.configured(stored) == config


@pytest.mark.parametrize(
    "mistake", ["--set=batch_size=100000000", "--set=stpes=1", "--algorithm=idga", "--data=no.csv"]
)
def test_a_mistake_is_refused_before_jax_is_imported(mistake, tmp_path):
    program = "import sys; sys.modules['jax'] = None; from idag_bench.cli import main; main()"
    command = ["train", "--data=palette-digits", "--algorithm=erm", "--out=run", mistake]
    done = subprocess.run(
        [sys.executable, "-c", program, *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.startswith("Error: ")) == (1, True), done.stderr
