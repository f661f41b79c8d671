import shutil
from pathlib import Path

import pytest

from tests.support import write_pictures

RUN = Path(__file__).parents[2] / "fixtures" / "run-format-1"
PICTURES = ("--data=pictures", "--set=image_size=8")


@pytest.mark.parametrize(
    "command",
    [
        ("train", *PICTURES, "--algorithm=erm", "--backbone=mlp", "--out"),
        ("sweep", *PICTURES, "--algorithm=erm", "--backbone=mlp", "--out"),
        ("views", "--data=pictures", "--out"),
        ("reproduce", "synthetic", "--out"),
        ("demo", "--out"),
        ("report", "run", "--out"),
        ("explain", "run", "--data=pictures", "--out"),
        ("bench", "dag", "--json"),
    ],
    ids=lambda command: command[0],
)
def test_a_url_is_refused_as_a_place_to_write(idag, tmp_path, monkeypatch, command):
    monkeypatch.chdir(write_pictures(tmp_path / "pictures").parent)
    shutil.copytree(RUN, "run")
    outcome = idag(*command, "made-up://bucket/run")
    assert outcome.code == 1
    assert "made-up:// starts a URL" in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pictures", "run"]
