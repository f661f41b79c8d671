"""Each further baseline's step against its paper's equation, in float64."""

import functools

import jax
import numpy as np
import optax
import pytest

import idag_jax
from tests.algorithms import FURTHER_BASELINES
from tests.idag_jax.algorithms.baselines import equations
from tests.idag_jax.algorithms.baselines.equations import (
    DOMAINS,
    Smooth,
    X,
    Y,
    central_differences,
    flat,
    risk_gradient,
)
from tests.support import assert_trees_close

pytestmark = pytest.mark.usefixtures("x64")

TASK, BATCH = idag_jax.Classification(3), {"x": X, "y": Y}
NAMES = [name.replace("-", "_") for name in FURTHER_BASELINES]
SETTINGS = {"penalty_weight": 0.7, "anneal_steps": 1, "spread_anneal_steps": 2, "late_rate": 0.5}
SETTINGS |= {"alpha": 2, "feature_share": 0.5, "inner_rate": 0.3, "meta_weight": 2}
SETTINGS |= {"discriminator_width": 8, "context_width": 4, "first_steps": 1, "spread_weight": 3}
SETTINGS |= {"threshold": 0.5, "sharpness": 0.01, "variance_weight": 0.2, "style_share": 0.8}
# The forms whose step descends one loss. test_published_updates.py has the others.
SETTINGS |= {"discriminator_steps": 0, "second_order": True, "in_turn": False}
RATE = 0.3


class Case:
    """A baseline after two steps of gradient descent, with its settings as attributes."""

    def __init__(self, name):
        spec = getattr(idag_jax, name)
        config = spec.config(**{k: v for k, v in SETTINGS.items() if k in spec.fields})
        vars(self).update(vars(config))
        self.algorithm = spec(Smooth(), task=TASK, config=config, optimizer=optax.sgd(RATE))
        self.step = jax.jit(self.algorithm.step)
        self.start = self.algorithm.init(jax.random.key(0), BATCH)
        self.state = self.step(self.step(self.start, BATCH)[0], BATCH)[0]
        self.first, self.params, self.extra = jax.device_get(
            (self.start.params, self.state.params, self.state.extra)
        )
        self.method, self.draws = spec.factory.__self__(TASK, config, None), None
        self.order = np.asarray(jax.random.permutation(self.method.step_key(self.state), 3))

    def drawn(self, draw):
        """The step's random numbers, which no equation can give."""
        if self.draws is None:
            self.draws = jax.device_get(jax.jit(draw)())
        return self.draws

    def gradient(self, step=2, **hyper):
        hyper = self.state.hyper | jax.tree.map(np.float64, hyper)
        after, metrics = self.step(self.state.replace(hyper=hyper, step=np.int32(step)), BATCH)
        rate = RATE * (hyper.get("late_rate", 1) if step else 1)
        moves = jax.tree.map(np.subtract, self.params, jax.device_get(after.params))
        return jax.tree.map(lambda move: move / float(rate), moves), metrics


case_of = functools.cache(Case)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"fish", "andmask", "sandmask"}))
def test_the_loss_and_its_gradient_are_the_equations(name):
    case = case_of(name)
    loss = functools.partial(getattr(equations, name), case=case)
    gradient, metrics = case.gradient()
    assert metrics["loss"] == pytest.approx(loss(case.params), rel=1e-6)
    assert abs(metrics["loss"] - equations.erm(case.params)) > 1e-5
    np.testing.assert_allclose(flat(gradient), central_differences(loss, case.params), 1e-5, 1e-6)


def test_fish_moves_toward_the_end_of_a_step_on_each_domain():
    case = case_of("fish")
    inner = case.params
    for domain in case.order:
        inner = jax.tree.map(lambda a, g: a - RATE * g, inner, risk_gradient(inner, [domain]))
    moved = case.meta_rate * (flat(case.params) - flat(inner))
    np.testing.assert_allclose(RATE * flat(case.gradient()[0]), moved, atol=1e-12)


@pytest.mark.parametrize("name", ["andmask", "sandmask"])
def test_a_mask_keeps_what_the_domains_agree_on(name):
    case = case_of(name)

    def masked(*by_domain):
        agreement = np.abs(np.sign(by_domain).mean(0))
        soft = np.tanh(0.01 * (agreement - 0.5) / np.var(by_domain, 0, ddof=1)).clip(0)
        kept = agreement >= 0.5 if name == "andmask" else soft
        return kept * np.mean(by_domain, 0) / (kept.mean() + 1e-10)

    expected = jax.tree.map(masked, *(risk_gradient(case.params, [each]) for each in DOMAINS))
    assert 0 < np.mean(flat(expected) == 0) < 1
    assert_trees_close(case.gradient()[0], expected, 1e-6)


SWITCHED_OFF = {
    "mixup": {"alpha": 0},
    "rsc": {"feature_share": 0},
    "sagnet": {"penalty_weight": 0, "style_share": 0},
    "mldg": {"inner_rate": 0, "meta_weight": 1},
    "andmask": {"threshold": 0},
    "selfreg": {"feature_weight": 0, "logit_weight": 0},
    "ib_irm": {"penalty_weight": 0, "spread_weight": 0},
    "rdm": {"penalty_weight": 0, "variance_weight": 0},
    "jtt": {"upweight": 1},
    "dfr": {},
}


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"arm", "fish", "sandmask", "eqrm"}))
def test_with_its_weight_at_zero_it_is_erm(name):
    case = case_of(name)
    gradient, _ = case.gradient(**SWITCHED_OFF.get(name, {"penalty_weight": 0}))
    expected = risk_gradient(case.params, list(DOMAINS))
    assert_trees_close({group: gradient[group] for group in expected}, expected, 1e-8)


@pytest.mark.parametrize("name", ["fishr", "ib_erm", "eqrm", "rdm", "jtt"])
def test_before_its_second_stage_it_is_erm(name):
    case = case_of(name)
    assert_trees_close(case.gradient(step=0)[0], risk_gradient(case.params, list(DOMAINS)), 1e-9)


def test_jtt_keeps_its_first_model_and_starts_again():
    case = case_of("jtt")
    assert_trees_close(case.extra["params"], case.step(case.start, BATCH)[0].params, 0)
    slope = central_differences(functools.partial(equations.jtt, case=case), case.first)
    np.testing.assert_allclose(flat(case.params), flat(case.first) - RATE * slope, atol=1e-7)


def test_arm_adapted_to_a_domain_predicts_as_in_training():
    case = case_of("arm")
    predict, adapt = case.algorithm.predict, case.algorithm.adapt
    outputs = np.stack([predict(adapt(case.state, x), x) for x in X.swapaxes(0, 1)], 1)
    assert equations.entropy(outputs).mean() == pytest.approx(equations.arm(case.params, case))
    assert not np.allclose(outputs[:, 0], predict(case.state, X[:, 0]))


def test_fish_advances_a_schedule_once_a_step_and_adam_once_a_domain():
    optimizer = optax.adam(optax.linear_schedule(0.1, 0, 10))
    algorithm = idag_jax.fish(Smooth(), task=TASK, optimizer=optimizer)
    state, _ = jax.jit(algorithm.step)(algorithm.init(jax.random.key(0), BATCH), BATCH)
    assert [int(part.count) for part in state.opt_state] == [3, 1]
