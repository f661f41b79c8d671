"""Each of the battery's rules catches a method that breaks it."""

import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import idag_jax
from idag_jax import Classification, Regression, testing

pytestmark = pytest.mark.slow


def spec_of(name, factory, config=idag_jax.ErmConfig):
    spec = functools.partial(factory)
    spec.name, spec.config = name, config
    return spec


def after_step(change):
    """ERM whose step's state and metrics go through `change(state, metrics, batch, before)`."""

    def broken(erm):
        def step(state, batch):
            return change(*erm.step(state, batch), batch, state)

        return dataclasses.replace(erm, step=step)

    return broken


def replacing(**functions):
    return lambda erm: dataclasses.replace(erm, **functions)


def shifted(state, amount):
    head = state.params["classifier"]
    head = head._replace(bias=head.bias + amount)
    return state.replace(params=state.params | {"classifier": head})


@after_step
def changes_a_type(state, metrics, batch, before):
    return state.replace(step=state.step.astype(jnp.uint32)), metrics


@after_step
def freezes_the_head(state, metrics, batch, before):
    return state.replace(params=state.params | {"classifier": before.params["classifier"]}), metrics


def reports(metrics):
    return after_step(lambda state, *_: (state, metrics))


def counts_in_python(erm):
    calls = itertools.count()
    return after_step(lambda state, metrics, *_: (shifted(state, next(calls)), metrics))(erm)


def differs_with_each_build(erm, builds=itertools.count()):  # noqa: B008
    amount = next(builds)
    return after_step(lambda state, metrics, *_: (shifted(state, amount), metrics))(erm)


@after_step
def ignores_the_rate(state, metrics, batch, before):
    return shifted(state, 0.1), metrics


@after_step
def uses_local_rows(state, metrics, batch, before):
    return shifted(state, len(batch["x"])), metrics


def counts_devices(erm):
    def step(state, batch):
        state, metrics = erm.step(state, batch)
        return shifted(state, jax.typeof(state.step).sharding.mesh.size > 1), metrics

    return dataclasses.replace(erm, step=step)


BREACHES = [
    (testing.one_trace, changes_a_type, "traced once.*step changes from .*int32.* to .*uint32"),
    (testing.finite_metrics, reports({"loss": jnp.nan}), "finite scalars.*loss is nan"),
    (testing.finite_metrics, reports({"error": 1.0}), "loss is not among"),
    (testing.finite_metrics, reports({"loss": 1.0, "each": [1, 2]}), "each has shape"),
    (testing.every_group_moves, freezes_the_head, "group moves.*params.classifier.kernel"),
    (
        testing.independent_predictions,
        replacing(predict=lambda state, x: (x - x.mean(0))[:, :3]),
        "row alone.*the prediction differs",
    ),
    (
        testing.summaries_add_up,
        replacing(
            refitting=idag_jax.Refitting(
                summarize=lambda state, batch: {"mean": batch["x"].mean()},
                refit=lambda state, total: state,
            )
        ),
        "add up.*sums.mean differs",
    ),
    (testing.jit_equals_eager, counts_in_python, "eager.*params.classifier.bias differs"),
    (testing.vmap_trains_apart, ignores_the_rate, "vmap.*rate 0, params.classifier.bias differs"),
    (testing.resumed_equals_uninterrupted, differs_with_each_build, "resumed.*params.* differs"),
    (testing.two_devices_under_jit, counts_devices, "under jit.*params.classifier.bias differs"),
    (testing.two_devices_under_shard_map, uses_local_rows, "shard_map.*classifier.bias differs"),
    (testing.two_devices_on_explicit_axes, counts_devices, "explicit.*classifier.bias differs"),
    (testing.two_devices_under_pmap, uses_local_rows, "pmap.*classifier.bias differs"),
]


def test_every_rule_has_a_breach():
    assert {rule for rule, *_ in BREACHES} == set(testing.RULES)


@pytest.mark.parametrize(("rule", "breaking", "message"), BREACHES)
def test_a_breach_is_named_with_its_leaf(rule, breaking, message):
    def build(**options):
        return breaking(idag_jax.erm(nn.Dense(2), task=Classification(3), **options))

    with pytest.raises(AssertionError, match=f"^mine breaks the rule .*{message}"):
        rule(testing.Battery("mine", build, devices=jax.devices("cpu")[:2]))


def test_an_error_in_the_method_is_reported_under_its_rule():
    def factory(backbone, **options):
        branching = after_step(lambda state, metrics, *_: metrics["loss"] > 0 and (state, metrics))
        return branching(idag_jax.erm(backbone, **options))

    with pytest.raises(AssertionError, match=r"mine breaks .*traced once.*TracerBoolConversion"):
        testing.check_algorithm(spec_of("mine", factory))


def test_a_penalty_that_ignores_the_mask_passes_on_the_given_task_and_network():
    def penalty(forward, batch, key, hyper):
        outputs = forward(batch["x"])
        shapes.add(outputs.shape)
        return 0.01 * (outputs**2).mean(), {}

    shapes = set()
    spec = spec_of("small-outputs", functools.partial(idag_jax.erm, extra_losses=[penalty]))
    testing.check_algorithm(spec, backbone=nn.Dense(2), task=Regression())
    assert shapes == {(8, 2, 1)}


def test_a_run_starts_after_the_warm_up_and_crosses_an_outer_update():
    build = functools.partial(idag_jax.idag, nn.Dense(2), task=Classification(3))
    battery = testing.Battery("idag", build)
    testing.every_group_moves(battery)  # During the warm-up, the graph rests.
    before, after = (state.extra["lagrangian"] for state in (battery.start(), battery.reference[0]))
    assert jax.tree.leaves(before) != jax.tree.leaves(after)
