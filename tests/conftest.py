import gc
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import hypothesis
import jax
import pytest

from idag_jax.backbones.pretrained import PUBLISHED
from tests.support import ROOT, SHARED, write_mnist
from tests.tiny_backbones import TINY, write_tiny_weights

gc.set_threshold(100_000)  # Tracing makes many objects, and collecting them often is slow.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")  # Tolerances assume true float32.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "1"  # Even an anonymous client may ask a metadata server.
os.environ["HF_HUB_OFFLINE"] = "1"
# The tests' time goes into compiling tiny programs, not into running them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # A flag that XLA does not know ends the process.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# One cache of compiled programs serves every worker, every child process and the next run.
COMPILED = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache/compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", COMPILED)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def room_for_more_programs():
    """Each loaded program holds memory maps, and Linux ends a process that has 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("IDAG_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return {name: write_tiny_weights(name, folder / f"{name}.safetensors") for name in TINY}


@pytest.fixture
def tiny_backbones(monkeypatch, tiny_weights):
    """Makes the published names mean tiny networks, with their weights in local files."""
    for name, network in TINY.items():
        tiny = replace(PUBLISHED[name], network=network, repository=str(tiny_weights[name]))
        monkeypatch.setitem(PUBLISHED, name, tiny)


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
