import dataclasses
import json

import pytest

from idag_bench.settings.parsing import build_config, flatten, read_assignments, read_toml
from idag_bench.settings.resolve import resolve
from idag_data import InputError

BASE = {"data": "palette-digits", "algorithm": "idag"}


def test_typed_values_get_their_keys_types():
    typed = ["steps=1e3", " Learning-Rate = 1", "test_domain=015", "model.widths=[8, 4]"]
    typed += ["idag.detach_mask=False", "idag.bottleneck=none", "rice.supervise='Views'"]
    assert read_assignments([*typed, "train_domains=a,b"]) == {
        "steps": 1000,
        "learning_rate": 1.0,
        "test_domain": "015",
        "model.widths": (8, 4),
        "idag.detach_mask": False,
        "idag.bottleneck": None,
        "rice.supervise": "views",
        "train_domains": ("a", "b"),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_toml_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "run.toml"
    path.write_bytes("test_domain = 15\r\n\r\n[IDAG]\r\ntemperature = 1\r\n".encode(encoding))
    assert read_toml(path) == {"test_domain": "15", "idag.temperature": 1.0}


@pytest.mark.parametrize(
    ("content", "message"), [(b"steps = 1,5", "line 1"), ("steps = 1".encode("utf-16"), "UTF-8")]
)
def test_broken_toml_is_explained(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"run.toml.*{message}"):
        read_toml(tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("lerning_rate=1", "Did you mean learning_rate"),
        ("temperature=1", r"Did you mean idag.temperature\?"),
        ("algorithm=idga", "Did you mean idag"),
        ("backbone=convent", "Did you mean convnet"),
        ("data=coloured-mnist", "Did you mean colored-mnist"),
        ("rice.supervise=view", "Did you mean views"),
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
    assert build_config(flatten(json.loads(json.dumps(dataclasses.asdict(config))))) == config
