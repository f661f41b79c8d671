"""Each baseline's loss against its paper's equation, worked in float64 with NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax, softmax

import idag_jax
from idag_jax import CoralConfig, DannConfig, GroupDroConfig, IrmConfig, MtlConfig, VrexConfig
from idag_jax.backbones import MLP
from tests.support import assert_trees_close, stream

pytestmark = pytest.mark.usefixtures("x64")

TASK = idag_jax.Classification(3)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 3, 4)) * [[1], [2], [3]], RNG.integers(3, size=(6, 3))
BATCH = {"x": X, "y": Y}


def start(factory, config, widths=(), optimizer=None):
    algorithm = factory(
        MLP(widths), task=TASK, config=config, optimizer=optimizer or optax.sgd(1.0)
    )
    state = algorithm.init(jax.random.key(0), BATCH)
    return jax.jit(algorithm.step), state.replace(params=jax.tree.map(jnp.float64, state.params))


def losses(logits):
    return -np.take_along_axis(log_softmax(np.asarray(logits), -1), Y[..., None], -1)[..., 0]


def test_irm():
    step, state = start(idag_jax.irm, IrmConfig(penalty_weight=7, anneal_steps=2))
    logits = state.params["classifier"](X)
    slopes = (losses(logits * 1.000001) - losses(logits * 0.999999)) / 2e-6
    penalty = np.mean(slopes[::2].mean(0) * slopes[1::2].mean(0))
    for at, weight in ((1, 1), (2, 7)):
        loss = step(state.replace(step=at), BATCH)[1]["loss"]
        assert loss == pytest.approx(losses(logits).mean() + weight * penalty)


def test_vrex():
    step, state = start(idag_jax.vrex, VrexConfig(penalty_weight=7, anneal_steps=0))
    risks = losses(state.params["classifier"](X)).mean(0)
    assert step(state, BATCH)[1]["loss"] == pytest.approx(risks.mean() + 7 * risks.var())


def test_adam_restarts_when_the_weight_jumps_and_a_schedule_does_not():
    optimizer = optax.adam(optax.linear_schedule(0.1, 0, 10))
    step, state = start(idag_jax.vrex, VrexConfig(anneal_steps=2.5), optimizer=optimizer)
    for _ in range(5):
        state, _ = step(state, BATCH)
    assert [int(part.count) for part in state.opt_state] == [2, 5]


def test_groupdro():
    step, state = start(idag_jax.groupdro, GroupDroConfig(step_size=0.5))
    q = np.ones(3)
    for _ in range(2):
        before = state.params["classifier"]
        risks = losses(before(X)).mean(0)
        q *= np.exp(0.5 * risks)
        q /= q.sum()
        state, metrics = step(state, BATCH)
        assert metrics["loss"] == pytest.approx(q @ risks)
        slope = q @ (softmax(np.asarray(before(X)), -1) - np.eye(3)[Y]).mean(0)
        np.testing.assert_allclose(before.bias - state.params["classifier"].bias, slope)


def test_coral():
    step, state = start(idag_jax.coral, CoralConfig(penalty_weight=3))
    gaps = [
        np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2)
        for a, b in itertools.combinations(X.swapaxes(0, 1), 2)
    ]
    expected = losses(state.params["classifier"](X)).mean() + 3 * np.mean(gaps)
    assert step(state, BATCH)[1]["loss"] == pytest.approx(expected)


def test_mtls_embedding_is_the_moving_mean_of_the_features():
    step, state = start(idag_jax.mtl, MtlConfig(embedding_rate=0.25))
    mean = np.zeros((3, 4))
    for x in (X, X + 1):
        mean = 0.75 * mean + 0.25 * x.mean(0)
        logits = state.params["classifier"](np.concatenate([x, mean + 0 * x], axis=-1))
        state, metrics = step(state, {"x": x, "y": Y})
        assert metrics["loss"] == pytest.approx(losses(logits).mean())
        np.testing.assert_allclose(state.extra["embeddings"], mean)


def domain_loss(layers, z):
    for layer in layers[:-1]:
        z = jnp.maximum(layer(z), 0)
    return -jax.nn.log_softmax(layers[-1](z))[:, np.arange(3), np.arange(3)].mean()


def test_dann_reverses_the_discriminators_gradient_and_penalises_it_at_the_features():
    config = DannConfig(
        penalty_weight=2, gradient_penalty=5, supervised_weight=0, discriminator_steps=0
    )
    step, state = start(idag_jax.dann, config, (4,))

    def features(network):
        return MLP((4,)).apply({"params": network["backbone"]}, X.reshape(18, 4)).reshape(X.shape)

    network, layers = state.params["network"], state.params["discriminator"]
    for _ in range(20):  # A discriminator worse than chance is not pushed further.
        slope = jax.grad(domain_loss)(layers, features(network))
        layers = optax.tree.add_scale(layers, -0.1, slope)
    after, metrics = step(state.replace(params=state.params | {"discriminator": layers}), BATCH)
    z = features(network)
    assert metrics["discriminator"] == pytest.approx(float(domain_loss(layers, z)))
    steepness = np.square(18 * jax.grad(domain_loss, 1)(layers, z)).sum(-1).mean()
    assert metrics["steepness"] == pytest.approx(float(steepness))
    ascent = jax.grad(lambda network: domain_loss(layers, features(network)))(network)
    assert_trees_close(after.params["network"], optax.tree.add_scale(network, 2, ascent), 1e-9)


def test_a_long_dann_run_stays_small():
    config = DannConfig(penalty_weight=100, discriminator_width=8, discriminator_steps=0)
    algorithm = idag_jax.dann(MLP((8,)), task=TASK, config=config, optimizer=optax.adam(0.01))

    def shifted(start):
        return (b | {"x": b["x"] + [[0], [2]]} for b in stream(size=16)(start))

    history = idag_jax.fit(algorithm, shifted, steps=2000, log_every=100).history
    assert max(record["discriminator"] for record in history) < 5
    assert history[-1]["supervised"] < 2


@pytest.mark.parametrize(
    ("factory", "config", "term"),
    [
        (idag_jax.irm, IrmConfig(supervised_weight=0), "invariance"),
        (idag_jax.vrex, VrexConfig(supervised_weight=0), "invariance"),
        (idag_jax.coral, CoralConfig(supervised_weight=0), "mismatch"),
        (idag_jax.mtl, MtlConfig(), "supervised"),
    ],
)
def test_a_penaltys_gradient_matches_finite_differences(factory, config, term):
    step, state = start(factory, config, (4,))
    flat, unflatten = ravel_pytree(state.params)
    gradient = flat - ravel_pytree(step(state, BATCH)[0].params)[0]
    direction = np.random.default_rng(1).normal(size=len(flat)) * 1e-6
    ahead, behind = (
        step(state.replace(params=unflatten(flat + sign * direction)), BATCH)[1][term]
        for sign in (1, -1)
    )
    assert np.linalg.norm(gradient) > 1e-3
    assert (ahead - behind) / 2 == pytest.approx(float(gradient @ direction), rel=1e-4, abs=0)


@pytest.mark.parametrize("factory", [idag_jax.irm, idag_jax.coral])
def test_a_batch_of_one_is_refused(factory):
    step, state = start(factory, None)
    with pytest.raises(ValueError, match="at least 2 rows"):
        step(state, {"x": X[:1], "y": Y[:1]})
