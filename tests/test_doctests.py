"""The docstrings' examples run, and every public name has one and describes its arguments."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

from idag_bench import synthetic
from idag_bench.runs.trained_model import TrainedModel
from idag_data.options import Options
from tests.support import ROOT

pytestmark = pytest.mark.slow

PACKAGES = ("idag_jax", "rice_jax", "idag_data", "idag_bench")
SUBPACKAGES = ("idag_jax.dag", "idag_jax.backbones", "rice_jax.transforms", "rice_jax.cyclegan")
SUBPACKAGES += ("idag_jax.testing", "idag_jax.nnx", "idag_jax.linen", "idag_jax.optim")
SUBPACKAGES += ("idag_jax.invariance",)
# The examples get exactly the names that the reference tells its readers to define.
SETUP = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/index.md").read_text(), re.S)[1]


def modules_with_examples():
    """Skips the other modules, some of which need PyTorch or start the command on import."""
    for package in map(importlib.import_module, PACKAGES):
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ">>>" in found.module_finder.find_spec(found.name).loader.get_source(found.name):
                yield importlib.import_module(found.name)


DOCTESTS = {
    test.name: test
    for module in modules_with_examples()
    for test in doctest.DocTestFinder().find(module)
    if test.examples
}


def public_objects():
    for package in map(importlib.import_module, PACKAGES + SUBPACKAGES):
        exported = (getattr(package, name) for name in package.__all__)
        yield from (each for each in exported if hasattr(each, "__qualname__"))
    yield from (Options, TrainedModel, TrainedModel.__call__, synthetic.random_dag)
    yield synthetic.planted_graph
    yield from (synthetic.cause_label_effect, synthetic.flipping_effects, synthetic.shifted_domains)
    for name, member in vars(TrainedModel).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            yield member


PUBLIC = {f"{each.__module__}.{each.__qualname__}": each for each in public_objects()}


def arguments(public):
    """A function's parameters, or the fields that a class itself declares."""
    if not inspect.isclass(public):
        return set(inspect.signature(public).parameters) - {"self"}
    declared = inspect.get_annotations(public)
    fields = {name for name, kind in declared.items() if "ClassVar" not in str(kind)}
    return {name for name in fields - {"parent", "name"} if not name.startswith("_")}  # Flax's.


@pytest.mark.parametrize("name", DOCTESTS)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assumed, report = {}, []
    exec(SETUP, assumed)
    DOCTESTS[name].globs = assumed | DOCTESTS[name].globs
    failed, _ = doctest.DocTestRunner(verbose=False).run(DOCTESTS[name], out=report.append)
    assert not failed, "".join(report)


def is_record(public):
    """A config or a result only holds values, so an example of it would do nothing."""
    is_data = dataclasses.is_dataclass(public) or hasattr(public, "_fields")
    return is_data and not any("__call__" in vars(base) for base in public.__mro__)


def test_every_public_name_has_an_example_that_is_run():
    shown = {name for name, each in PUBLIC.items() if "Example:" in (each.__doc__ or "")}
    needed = {name for name, each in PUBLIC.items() if not is_record(each)}
    assert sorted((needed | shown) - (shown & DOCTESTS.keys())) == []


def test_every_public_name_describes_its_arguments():
    unnamed = [
        f"{name}: {argument}"
        for name, public in PUBLIC.items()
        for argument in sorted(arguments(public))
        if not re.search(rf"^\s+\**{argument}: \S", public.__doc__ or "", re.MULTILINE)
    ]
    assert unnamed == []
