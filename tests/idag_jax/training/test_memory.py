"""Ways to need less memory, none of which may change a result."""

import jax
import numpy as np
import pytest
from flax import nnx

import idag_jax
from idag_jax import Classification, SwadConfig
from idag_jax.backbones import MLP, in_micro_batches
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import Stepper
from tests.support import CLASSES, INPUTS, Awkward, assert_trees_close, make_batch, stream
from tests.tiny_backbones import TINY, pattern

pytestmark = pytest.mark.slow

TASK = Classification(CLASSES)
WIDE = idag_jax.erm(MLP((64, 128)), task=TASK)
SHORT_VALLEY = SwadConfig(start_patience=1, end_patience=2)


@pytest.mark.parametrize("swad", [None, SHORT_VALLEY], ids=["selected", "swad"])
def test_a_sharded_state_trains_selects_and_resumes_as_a_replicated_one(tmp_path, swad):
    options = {"validate": lambda state: -abs(int(state.step) - 4), "validate_every": 2}
    options |= {"swad": swad, "checkpoint_every": 3}
    idag_jax.fit(WIDE, stream(), steps=6, checkpoint_dir=tmp_path, shard_state=True, **options)
    ours = idag_jax.fit(
        WIDE, stream(), steps=8, checkpoint_dir=tmp_path, shard_state=True, **options
    )
    plain = idag_jax.fit(WIDE, stream(), steps=8, **options)
    assert_trees_close((ours.state, ours.selected), (plain.state, plain.selected))


def test_a_device_holds_its_share_of_a_sharded_state():
    layout, batch = Layout(shard_state=True), make_batch(0)
    state = layout.spread(layout.replicate(WIDE.init(jax.random.key(0), batch)))
    leaves = jax.tree.leaves(Stepper(WIDE, layout, state, batch)(state, [batch])[0])
    own = sum(leaf.addressable_data(0).nbytes for leaf in leaves)
    assert own < 0.6 * sum(leaf.nbytes for leaf in leaves)


@pytest.mark.parametrize(
    "backbone", [MLP((6,)), nnx.Linear(INPUTS, 6, rngs=nnx.Rngs(0))], ids=["linen", "nnx"]
)
def test_micro_batches_give_the_whole_batchs_step_for_a_loss_that_compares_examples(backbone):
    config = idag_jax.IdagConfig(warmup_steps=0)
    whole, parts = (
        idag_jax.fit(idag_jax.idag(each, task=TASK, config=config), stream(), steps=3)
        for each in (backbone, in_micro_batches(backbone, 4))
    )
    assert_trees_close((parts.state, parts.history), (whole.state, whole.history))


def test_batch_statistics_follow_each_micro_batch_in_turn():
    x, key = make_batch(0)["x"][:, 0], jax.random.key(0)
    expected = variables = Awkward().init(key, x, False)
    options = {"mutable": ["batch_stats"], "rngs": key}
    for rows in (x[0::2], x[1::2]):
        expected = expected | Awkward().apply(expected, rows, True, **options)[1]
    found = in_micro_batches(Awkward(), 2).apply(variables, x, True, **options)[1]
    assert_trees_close(found["batch_stats"], expected["batch_stats"])
    with pytest.raises(ValueError, match="8 examples do not make 3 equal"):
        in_micro_batches(Awkward(), 3).apply(variables, x, True, **options)


@pytest.mark.parametrize("name", ["resnet50", "dinov2-small", "siglip-base"])
def test_rematerialised_blocks_keep_fewer_activations_for_the_same_gradient(name):
    x, plain = np.repeat(pattern(32), 8, axis=0), TINY[name]
    variables = jax.jit(plain.init)(jax.random.key(0), x)

    def kept_and_gradient(network):
        def loss(variables):
            return (network.apply(variables, x, True) ** 3).mean()

        kept = jax.eval_shape(lambda variables: jax.vjp(loss, variables)[1], variables)
        return sum(leaf.size for leaf in jax.tree.leaves(kept)), jax.jit(jax.grad(loss))(variables)

    (usual, expected), (kept, gradient) = map(kept_and_gradient, (plain, plain.clone(remat=True)))
    assert kept < 0.7 * usual
    assert_trees_close(gradient, expected)
