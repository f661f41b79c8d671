"""What the registry promises: every setting acts, and generic code knows no algorithm."""

import ast
import typing

import jax
import numpy as np
import pytest

from idag_bench.settings.components import components_of
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.registry import ALGORITHMS
from idag_jax import Classification, Regression
from tests.algorithms import FURTHER_BASELINES
from tests.support import CLASSES, ROOT, make_batch

BASE = {"backbone": "mlp", "model.widths": [4], "idag.warmup_steps": 0, "idag.outer_every": 1}
BASE |= {"irm.anneal_steps": 2, "vrex.anneal_steps": 2, "idag.required_progress": 1e-3}
BASE |= {"dann.gradient_penalty": 0.1, "dann.discriminator_width": 4, "weight_decay": 0.01}
ONLY_WITH = {"rice.sharpness": {"rice.maximum": "batch"}}
OTHER = {"idag.required_progress": 1e9, "idag.max_penalty": 2, "rice.all_views_up_to": 1}
OTHER |= {"drift.noise_margin": 1e4, "idag.constraint": "log_det"}
OTHER |= {f"inputs.{name}": 1e4 for name in ("noise_margin", "least_variation", "least_reliance")}
OTHER |= {"inputs.slope_margin": 1e4, "rice.views_per_example": 1}
OTHER |= {"dann.discriminator_dropout": 0.5, "dann.discriminator_weight_decay": 0.5}


def batch_at(step, regression):
    """Feature 4 is an effect of the label that differs between the domains."""
    batch = make_batch(step, size=128, views=True)
    batch["x"][..., 4] += (batch["y"] - 1) * np.array([2, -1])
    return batch | {"y": batch["x"][..., 0]} if regression else batch


def model_of(settings):
    return ModelSettings.of(components_of(settings).configured(settings))


def other_value(key, kind, value):
    if typing.get_origin(kind) is typing.Literal:
        return next(each for each in typing.get_args(kind) if each != value)
    if key in OTHER:
        return OTHER[key]
    return not value if kind is bool else value / 2 if kind is float else (value or 0) + 2


def traced(model, regression):
    algorithm = model.build(Regression() if regression else Classification(CLASSES))
    batch = batch_at(0, regression)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), batch)
    programs = [jax.make_jaxpr(f)(state, batch) for f in (algorithm.step, algorithm.summarize) if f]
    return list(map(str, programs)), model.hyper(), algorithm.outer_every, algorithm.refit_every


def trainer(model):
    """From `hyper` to the numbers of a short run."""
    algorithm = model.build(Classification(CLASSES))
    step, outer = jax.jit(algorithm.step), jax.jit(algorithm.outer)

    def run(hyper):
        state = algorithm.init(jax.random.key(0), batch_at(0, False))
        state = state.replace(hyper=state.hyper | jax.tree.map(np.float32, hyper))
        for index in range(4):
            state = outer(step(state, batch_at(index, False))[0])
        for _ in range(2 if algorithm.summarize else 0):  # The test for children takes two passes.
            state = algorithm.refit(state, algorithm.summarize(state, batch_at(0, False)))
        learned = state.params, state.extra, state.model_state
        return np.concatenate(list(map(np.ravel, jax.tree.leaves(learned))))

    return run


TRAINED = [name for name in ALGORITHMS if not components_of({"algorithm": name}).solver]


@pytest.mark.parametrize("name", [name for name in TRAINED if name not in FURTHER_BASELINES])
@pytest.mark.slow
def test_every_setting_changes_the_step(name):
    parts, base = components_of({"algorithm": name}), BASE | {"algorithm": name}
    own = [parts.algorithm, *filter(None, [parts.view_loss])]
    keys = [f"{each.section}.{field}" for each in own for field in each.fields]
    runs, programs, idle = {}, {}, []
    for key in [*keys, "learning_rate", "weight_decay"]:
        before = base | ONLY_WITH.get(key, {})
        section, _, field = key.rpartition(".")
        config = parts.configured(before)
        value = getattr(config.sections[section] if section else config, field)
        old, new = (
            model_of(before),
            model_of(before | {key: other_value(key, parts.kinds[key], value)}),
        )
        if old.without_hyper() == new.without_hyper():
            run = runs[old] = runs.get(old) or trainer(old)
            same = np.array_equal(run(old.hyper()), run(new.hyper()))
        else:
            kind = old, "regression" in key
            programs[kind] = programs.get(kind) or traced(*kind)
            same = programs[kind] == traced(new, kind[1])
        idle += [key] * same
    assert idle == []


def test_generic_code_names_no_algorithm():
    """The registry names them, as does the code that is about one of them."""
    bench = ROOT / "benchmarks/idag_bench"
    parts = ("settings/registry.py", "applied/estimators.py", "studies/reproduce", "speed")
    about_them = [bench / part for part in parts]
    folders = (bench, ROOT / "idag_jax/core", ROOT / "idag_jax/training")
    found = []
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            word = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
            named = isinstance(word, str) and word.partition(".")[0] in ALGORITHMS
            if named and not any(map(path.is_relative_to, about_them)):
                found.append((path.name, word))
    batching = {(name, "auto") for name in ("api.py", "training.py", "runner.py")}  # Its value.
    mechanisms = {(name, "auto") for name in ("discovery.py", "run.py")}  # Likewise.
    image_column, command = ("early.py", "auto"), ("__init__.py", "idag")
    migration = {("resuming.py", n) for n in ("idag", "rice", "dann", "cdann", "mldg", "sagnet")}
    assert set(found) == {command, image_column, *migration, *batching, *mechanisms}
