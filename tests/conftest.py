import os
import sys
from dataclasses import dataclass

import hypothesis
import jax
import pytest

from tests.support import SHARED, write_mnist

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")  # Tolerances assume true float32.
os.environ["NO_GCE_CHECK"] = "true"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def mnist_dir(tmp_path_factory):
    return write_mnist(tmp_path_factory.mktemp("mnist"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def idag(monkeypatch, capsys):
    """Runs the command in this process. An exception that would be a traceback fails the test."""
    from idag_bench.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["idag", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
