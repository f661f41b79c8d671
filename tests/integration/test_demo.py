"""The demo, run from a wheel outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from matplotlib.image import imread

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_wheel_runs_the_demo(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    packages = {path.name for path in (tmp_path / "site").iterdir() if not path.suffix}
    assert packages == {"idag_jax", "rice_jax", "idag_data", "idag_bench"}

    output = subprocess.check_output(
        [sys.executable, "-m", "idag_bench", "demo", "--steps", "20"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert "small demonstration" in output
    runs = [("colored", "ERM"), ("colored", "iDAG"), ("palette", "ERM"), ("palette", "RICE")]
    for data, name in runs:
        run = tmp_path / "idag-demo" / f"{data}-digits" / name.lower()
        result = json.loads((run / "result.json").read_text())
        row = [name, f"{result['validation_accuracy']:.1%}", f"{result['test_accuracy']:.1%}"]
        assert row in [line.split()[-3:] for line in output.splitlines()]
    assert imread(tmp_path / "idag-demo" / "demo.png").std() > 0.1
