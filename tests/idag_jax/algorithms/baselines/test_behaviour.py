"""The further baselines keep the contract, and explain bad settings."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idag_jax
from idag_jax import Classification, Regression, testing
from idag_jax.algorithms.baselines._pairing import partners
from idag_jax.backbones import MLP
from tests.algorithms import FURTHER_BASELINES
from tests.support import CLASSES, Awkward, assert_portable, assert_trees_close, lowered, make_batch

NAMES = [name.replace("-", "_") for name in FURTHER_BASELINES]
EARLY = {"anneal_steps": 2, "spread_anneal_steps": 3, "first_steps": 2, "penalty_weight": 0.5}
EARLY |= {"discriminator_width": 8, "context_width": 8}
NEED_CLASSES = ("cdann", "rsc", "sagnet", "selfreg", "jtt", "dfr")


def factory(name):
    spec = getattr(idag_jax, name)
    config = spec.config(**{key: value for key, value in EARLY.items() if key in spec.fields})
    return functools.partial(spec, config=config)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_the_contract_across_its_stages(name):
    build = functools.partial(factory(name), Awkward(), task=Classification(CLASSES))
    battery = testing.Battery(name, build, first_step=0, devices=jax.devices("cpu")[:2])
    for rule in testing.RULES:
        rule(battery)
    assert_portable(lowered(battery.step, battery.start(), battery.batch(0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_padding_counts_for_nothing(name):
    algorithm = factory(name)(MLP((6,)), task=Classification(CLASSES))
    step, whole = jax.jit(algorithm.step), make_batch(0)
    state = algorithm.init(jax.random.key(0), whole).replace(step=np.int32(3))
    padded = {"x": whole["x"].copy(), "y": whole["y"], "mask": np.arange(8)[:, None] < [6, 6]}
    padded["x"][6:] = np.nan
    assert_trees_close(step(state, padded), step(state, {k: v[:6] for k, v in whole.items()}))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_takes_a_regression_on_one_domain_or_says_why_not(name):
    if name in NEED_CLASSES:
        with pytest.raises(ValueError, match="needs classes"):
            factory(name)(MLP((6,)), task=Regression())
        return
    algorithm, x = factory(name)(MLP((6,)), task=Regression()), make_batch(0)["x"][:, :1]
    batch = {"x": x, "y": x[..., :1]}
    state = jax.eval_shape(algorithm.init, jax.random.key(0), batch)
    assert jax.eval_shape(algorithm.step, state, batch)[0] == state


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("rsc", "batch_share", 1.5),
        ("fishr", "momentum", 1.0),
        ("eqrm", "quantile", 1.0),
        ("sandmask", "threshold", 2.0),
        ("jtt", "first_steps", 0),
        ("mixup", "alpha", -1.0),
    ],
)
def test_a_setting_out_of_range_is_named(name, setting, value):
    with pytest.raises(ValueError, match=setting):
        getattr(idag_jax, name).config(**{setting: value})


compiled_partners = jax.jit(partners)


@given(st.integers(0, 2**31 - 1))
def test_partners_are_a_shuffle_within_each_group(seed):
    rng = np.random.default_rng(seed)
    mask, groups, ids = rng.random((5, 3)) < 0.8, rng.integers(3, size=(5, 3)), np.arange(15)
    index = tuple(map(np.asarray, compiled_partners(jax.random.key(seed), mask, groups)))
    groups, others = np.where(mask, groups, -1), ids.reshape(5, 3)[index].ravel()
    assert sorted(others) == list(ids) and (groups[index] == groups).all()
    alone = (groups.reshape(-1, 1) == groups.ravel()).sum(1) == 1
    assert ((others == ids) == alone).all()


def test_the_registry_and_the_package_name_the_same_baselines():
    assert [getattr(idag_jax, name).name for name in NAMES] == list(FURTHER_BASELINES)
    assert set(NAMES) <= set(idag_jax.__all__)
    assert not hasattr(idag_jax, "fisher")
