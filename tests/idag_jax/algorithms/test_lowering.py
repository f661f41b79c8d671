"""What can be shown of accelerators without one: the programs that are lowered for them."""

import re

import jax
import jax.numpy as jnp
import pytest

from idag_jax import Classification, contrastive_loss, dag
from idag_jax.backbones import MLP, ConvNet
from idag_jax.backbones.resnet import ResNet
from tests.algorithms import FACTORIES
from tests.support import CLASSES, assert_portable, lowered, make_batch


def products(text):
    return re.findall(r"stablehlo\.dot_general.*", text)


def test_the_dag_layer_asks_for_full_precision_and_needs_no_host():
    def layer(A):
        h, mask = dag.acyclicity_and_mask(A)
        return h + mask.sum() + dag.total_effects(A).sum()

    text = lowered(jax.value_and_grad(layer), jnp.ones((9, 9)))
    assert_portable(text)
    assert products(text) and all("HIGHEST" in line for line in products(text))


@pytest.mark.parametrize(
    ("platform", "nodes", "schedule", "branches"),
    [
        ("cuda", 513, "auto", False),
        ("cuda", 1025, "auto", True),
        ("cuda", 1025, "fixed", False),
        ("cuda", 513, "adaptive", True),
        ("tpu", 513, "auto", True),
    ],
)
def test_a_gpu_is_not_stalled_by_branches_on_a_small_graph(platform, nodes, schedule, branches):
    def layer(A):
        h, mask = dag.acyclicity_and_mask(A, schedule=schedule)
        return h + mask.sum()

    A = jax.ShapeDtypeStruct((nodes, nodes), jnp.float32)
    text = lowered(jax.value_and_grad(layer), A, platforms=[platform])
    # Choosing the platform leaves branches too, but those return constants.
    has_a_second_branch = bool(re.search(r"return (?!%c).*\n *\}, \{", text))
    assert has_a_second_branch == ("stablehlo.while" in text) == branches


@pytest.mark.parametrize("name", FACTORIES)
def test_a_step_needs_no_float64_and_no_host(name):
    algorithm, batch = FACTORIES[name](MLP((4,)), task=Classification(CLASSES)), make_batch(0)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), batch)
    assert_portable(lowered(lambda *both: algorithm.outer(algorithm.step(*both)[0]), state, batch))


@pytest.mark.parametrize("network", [ConvNet((4, 4)), ResNet((1,))], ids=["convnet", "resnet"])
def test_only_a_cpu_gets_convolutions_by_matrix_products(network):
    x = jnp.ones((4, 32, 32, 3))
    variables = jax.eval_shape(network.init, jax.random.key(0), x)
    gradient = jax.grad(lambda variables: network.apply(variables, x).sum())
    assert products(lowered(gradient, variables, platforms=["cpu"]))
    text = lowered(gradient, variables)
    assert_portable(text)
    assert "stablehlo.convolution" in text and not products(text)


def test_logits_over_a_temperature_ask_for_full_precision():
    features, labels = jnp.ones((4, 2, 5)), jnp.ones((4, 2), int)
    found = products(lowered(contrastive_loss, features, jnp.ones((3, 5)), labels))
    assert found and all("HIGHEST" in line for line in found)
