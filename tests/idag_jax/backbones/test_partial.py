"""Fine-tuning the last blocks, and LoRA."""

import pkgutil
import re

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import idag_jax
from idag_bench.settings.registry import ALGORITHMS
from idag_jax.backbones import in_micro_batches, pretrained
from idag_jax.core.optimizer import coupled_adam
from tests.support import assert_trees_close, assert_trees_equal
from tests.tiny_backbones import pattern

pytestmark = pytest.mark.usefixtures("tiny_backbones")

KEY, TASK = jax.random.key(0), idag_jax.Classification(2)
IMAGES = np.concatenate([pattern(32), 1 - pattern(32), pattern(32) ** 2, pattern(32)[:, ::-1]])
BATCH = {"x": IMAGES.reshape(2, 2, 32, 32, 3), "y": np.array([[0, 1], [1, 0]])}
LAST_BLOCK = {
    "resnet18": r"layer2\.0\.",
    "convnext-tiny": r"stages\.1\.blocks\.1\.|head\.",
    "dinov2-small": r"encoder\.layer\.1|layernorm",
    "clip-base": r"vision_model\.(encoder\.layers\.1|post)",
    "siglip-base": r"vision_model\.(encoder\.layers\.1|post|head)",
}


def gradient(backbone, variables):
    def loss(params):
        return (backbone.apply(variables | {"params": params}, IMAGES, True) ** 3).mean()

    compiled = jax.jit(jax.grad(loss)).lower(variables["params"]).compile()
    return flatten_dict(compiled(variables["params"])["network"], sep="."), compiled


@pytest.mark.parametrize("name", LAST_BLOCK)
def test_the_last_block_gets_the_gradient_of_full_fine_tuning_for_less_work(name):
    whole, part = pretrained(name), pretrained(name, train_blocks=1, remat=name == "resnet18")
    (full, costly), (last, cheap) = (
        gradient(backbone, jax.jit(backbone.init)(KEY, IMAGES)) for backbone in (whole, part)
    )
    assert_trees_close(last, {k: v for k, v in full.items() if re.match(LAST_BLOCK[name], k)})
    assert cheap.cost_analysis()["flops"] < 0.8 * costly.cost_analysis()["flops"]


def test_lora_starts_as_the_published_network_and_equals_its_merged_weights():
    plain, adapted = pretrained("vit-base"), pretrained("vit-base", lora_rank=2)
    published, variables = (jax.jit(backbone.init)(KEY, IMAGES) for backbone in (plain, adapted))
    features = jax.jit(plain.apply), jax.jit(adapted.apply)
    np.testing.assert_allclose(features[1](variables, IMAGES), features[0](published, IMAGES), 1e-5)

    rng, merged = np.random.default_rng(0), flatten_dict(published["params"], sep="/")
    variables["params"] = jax.tree.map(lambda a: rng.normal(0, 0.2, a.shape), variables["params"])
    adapters = flatten_dict(variables["params"], sep="/")
    assert len(adapters) == 2 * 2 * 2
    for name in (name for name in adapters if "lora_in" in name):
        change = adapters[name] @ adapters[name.replace("lora_in", "lora_out")]
        merged[name.replace(".lora_in", "")] += change
    expected = features[0]({"params": unflatten_dict(merged, sep="/")}, IMAGES)
    np.testing.assert_allclose(features[1](variables, IMAGES), expected, atol=1e-4)


def test_lora_can_be_kept_to_the_last_blocks_and_is_only_for_transformers():
    backbone = pretrained("vit-base", weights=None, lora_rank=2, train_blocks=1)
    assert list(jax.eval_shape(backbone.init, KEY, IMAGES)["params"]["network"]) == [
        "encoder.layer.1"
    ]
    with pytest.raises(ValueError, match="LoRA is for transformers"):
        pretrained("resnet18", lora_rank=2)


@pytest.mark.parametrize("parts", [1, 2])
def test_neither_weight_decay_nor_batch_statistics_move_the_frozen_blocks(parts):
    backbone = pretrained("resnet18", train_blocks=1, freeze_statistics=False)
    backbone = in_micro_batches(backbone, parts) if parts > 1 else backbone
    algorithm = idag_jax.erm(backbone, task=TASK, optimizer=coupled_adam(0.1, 0.1))
    before = algorithm.init(KEY, BATCH)
    after, _ = jax.jit(algorithm.step)(before, BATCH)
    assert_trees_equal(after.model_state["frozen"], before.model_state["frozen"])
    old, new = (s.model_state["batch_stats"]["backbone"]["network"] for s in (before, after))
    moved = {name for name in old if not np.array_equal(old[name]["mean"], new[name]["mean"])}
    assert moved == {name for name in old if name.startswith("layer2.0.")}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "idag-inputs"])
def test_every_trained_algorithm_steps_on_part_of_a_network(name):
    spec, batch = pkgutil.resolve_name(ALGORITHMS[name]), BATCH | {"views": BATCH["x"][:, :, None]}
    if isinstance(spec, idag_jax.SolverSpec):
        assert name in ("auto", "linear-probe", "zero-shot")
        return
    for backbone in pretrained("resnet18", train_blocks=1), pretrained("vit-base", lora_rank=2):
        algorithm = spec(backbone, task=TASK, optimizer=optax.sgd(0.1))
        state = jax.eval_shape(algorithm.init, KEY, batch)
        assert "frozen" in state.model_state
        assert jax.eval_shape(algorithm.step, state, batch)[0] == state
