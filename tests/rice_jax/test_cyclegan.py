import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import idag_jax
from rice_jax.cyclegan import CycleGanConfig, cyclegan
from rice_jax.cyclegan.networks import Discriminator, Generator
from rice_jax.cyclegan.pool import Pool, exchange
from tests.support import assert_trees_close, assert_trees_equal

pytestmark = pytest.mark.slow

TINY = CycleGanConfig.small(
    width=2, blocks=0, halvings=0, discriminator_width=2, discriminator_halvings=1, pool_size=3
)
GAN = cyclegan(dataclasses.replace(TINY, decay_steps=4))


def batches(start):
    for step in range(start, 100):
        yield {"x": np.random.default_rng(step).random((2, 2, 7, 6, 3), np.float32)}


@functools.cache
def trained(steps, devices=1):
    return idag_jax.fit(GAN, batches, steps=steps, devices=jax.devices()[:devices], log_every=1)


def test_the_default_networks_have_the_papers_sizes():
    x = jax.ShapeDtypeStruct((1, 2, 256, 256, 3), np.float32)
    params = jax.eval_shape(cyclegan().init, jax.random.key(0), {"x": x}).params
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(params[name][0])) for name in params]
    assert sorted(round(size / 1e5) for size in sizes) == [28, 114]
    image = jax.ShapeDtypeStruct((1, 256, 256, 3), np.float32)
    patches = jax.eval_shape(Discriminator(64, 3).apply, params["discriminators"][0], image)
    assert patches.shape == (1, 30, 30, 1)
    odd = jax.ShapeDtypeStruct((1, 29, 14, 2), np.float32)
    translated, _ = jax.eval_shape(Generator(2, 1, 2, 7).init_with_output, jax.random.key(0), odd)
    assert translated.shape == odd.shape


def test_generators_and_discriminators_each_descend_their_own_loss():
    batch = next(batches(0))
    state = GAN.init(jax.random.key(0), batch)
    a, b = 2 * batch["x"].swapaxes(0, 1) - 1
    G, D = Generator(2, 0, 0, 3).apply, Discriminator(2, 1).apply

    def generators_loss(generators):
        (to_a, to_b), (of_a, of_b) = generators, state.params["discriminators"]
        fooling = jnp.mean((D(of_b, G(to_b, a)) - 1) ** 2 + (D(of_a, G(to_a, b)) - 1) ** 2)
        cycle = jnp.mean(abs(G(to_a, G(to_b, a)) - a) + abs(G(to_b, G(to_a, b)) - b))
        return fooling + 10 * cycle + 5 * jnp.mean(abs(G(to_a, a) - a) + abs(G(to_b, b) - b))

    def discriminators_loss(discriminators):
        (to_a, to_b), (of_a, of_b) = state.params["generators"], discriminators
        real = (D(of_a, a) - 1) ** 2 + (D(of_b, b) - 1) ** 2
        return jnp.mean(real + D(of_a, G(to_a, b)) ** 2 + D(of_b, G(to_b, a)) ** 2) / 2

    total = 0
    for name, loss in (("generators", generators_loss), ("discriminators", discriminators_loss)):
        value, gradient = jax.jit(jax.value_and_grad(loss))(state.params[name])
        doubled = jax.tree.map(lambda leaf: 2 * leaf, trained(1).state.opt_state.mu[name])
        assert_trees_close(doubled, gradient, 1e-3)
        total += float(value)
    assert trained(1).history[0]["loss"] == pytest.approx(total, rel=1e-5)


def test_the_learning_rate_decays_to_zero():
    assert_trees_equal(trained(4).state.params, trained(6).state.params)
    with pytest.raises(AssertionError):
        assert_trees_equal(trained(3).state.params, trained(4).state.params)


def test_two_devices_and_resuming_do_not_change_the_result(tmp_path):
    assert_trees_close(trained(3, devices=2).history, trained(3).history, 1e-3)
    for steps in (2, 3):
        options = {"checkpoint_dir": tmp_path, "devices": jax.devices()[:1]}
        resumed = idag_jax.fit(GAN, batches, steps=steps, **options)
    assert_trees_equal(resumed.state, trained(3).state)


def test_the_pool_fills_and_then_swaps_half_and_loses_nothing():
    fakes = jnp.arange(1.0, 1001)
    pool, shown = exchange(Pool(jnp.zeros(5), jnp.int32(0)), fakes, jax.random.key(0))
    assert shown[:5].tolist() == [1, 2, 3, 4, 5]
    assert 0.45 < np.mean(shown < fakes) < 0.55
    assert sorted([*shown[5:].tolist(), *pool.images.tolist()]) == fakes.tolist()
