"""Twenty Adam steps of five baselines, against DomainBed's updates restated in NumPy."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax, softmax

import idag_jax
from idag_jax.algorithms.baselines import dann
from idag_jax.algorithms.baselines.sagnet import SagNet, SagNetConfig
from idag_jax.core.optimizer import coupled_adam
from tests.idag_jax.algorithms.baselines.equations import (
    MASK,
    Smooth,
    X,
    Y,
    central_differences,
    dense,
    entropy,
    erm,
    features,
    flat,
    relu,
    risk_gradient,
)

pytestmark = pytest.mark.usefixtures("x64")

TASK, BATCH = idag_jax.Classification(3), {"x": X, "y": Y}
RATE, DECAY, STEPS = 0.02, 0.01, 20
NETWORK = ("network", "classifier")


class Adam:
    """PyTorch's Adam, over some groups of the parameters."""

    def __init__(self, groups, rate=RATE, decay=DECAY, betas=(0.9, 0.999)):
        self.groups, self.rate, self.decay, self.betas = groups, rate, decay, betas
        self.first = self.second = self.count = 0

    def moved(self, params, gradient):
        own = {name: params[name] for name in self.groups}
        gradient, (b1, b2) = gradient + self.decay * flat(own), self.betas
        self.count += 1
        self.first = b1 * self.first + (1 - b1) * gradient
        self.second = b2 * self.second + (1 - b2) * gradient**2
        scale = np.sqrt(self.second / (1 - b2**self.count)) + 1e-8
        move = self.rate * self.first / (1 - b1**self.count) / scale
        return jax.device_get(ravel_pytree(own)[1](flat(own) - move))

    def descended(self, params, loss):
        own = {name: params[name] for name in self.groups}
        return self.moved(params, central_differences(lambda part: loss(params | part), own))


def check(spec, config, update, betas=(0.9, 0.999)):
    """Takes the steps both ways. `update(params, state)` reads only the state's step and key."""
    optimizer = coupled_adam(RATE, DECAY, betas=betas, decay_biases=True)
    algorithm = spec(Smooth(), task=TASK, config=config, optimizer=optimizer)
    step, state = jax.jit(algorithm.step), algorithm.init(jax.random.key(0), BATCH)
    rng = np.random.default_rng(0)  # A bias of 0 would put a ReLU on its kink.
    first = params = jax.tree.map(lambda a: rng.normal(a, 0.1), jax.device_get(state.params))
    state = state.replace(params=params)
    for _ in range(STEPS):
        params, state = update(params, state), step(state, BATCH)[0]
    np.testing.assert_allclose(flat(state.params), flat(params), atol=2e-6)
    assert all(np.abs(flat(params[name]) - flat(first[name])).max() > 0.05 for name in params)


@pytest.mark.parametrize(("conditional", "turns"), [(False, 1), (False, 3), (True, 1)])
def test_dann_and_cdann_alternate(conditional, turns):
    guessing = ("discriminator", "class_embedding")[: 1 + conditional]
    generator = Adam(NETWORK, betas=(0.5, 0.9))
    discriminator = Adam(guessing, 2 * RATE, 0.03, (0.5, 0.9))

    def domain_loss(p):
        first, second, last = p["discriminator"]
        lower = dense(first, features(p) + (p["class_embedding"][Y] if conditional else 0))
        upper = dense(second, relu(lower))
        scores = dense(last, relu(upper))
        slopes = (softmax(scores, -1) - np.eye(3)) @ last.kernel.T
        slopes = (((slopes * (upper > 0)) @ second.kernel.T) * (lower > 0)) @ first.kernel.T
        weights = 1 / (3 * np.bincount(Y.ravel())[Y]) if conditional else 1 / Y.size
        losses = entropy(scores, np.broadcast_to(np.arange(3), Y.shape))
        return np.sum(weights * losses) + 0.4 * np.square(slopes).sum(-1).mean()

    def update(p, state):
        if (int(state.step) + 1) % (1 + turns) < turns:
            return p | discriminator.descended(p, domain_loss)
        return p | generator.descended(p, lambda p: erm(p) - 0.7 * domain_loss(p))

    config = idag_jax.DannConfig(
        penalty_weight=0.7,
        gradient_penalty=0.4,
        discriminator_steps=turns,
        discriminator_width=5,
        discriminator_rate=2,
        discriminator_weight_decay=0.03,
    )
    check(idag_jax.cdann if conditional else dann.SPEC, config, update, (0.5, 0.9))


@pytest.mark.parametrize("held_out", [1, 2])
def test_mldg_pairs_its_domains(held_out):
    outer = Adam(NETWORK)

    def update(p, state):
        order, total = jax.random.permutation(idag_jax.Method.step_key(state), 3).tolist(), 0
        for index, seen in enumerate(order[:-held_out]):
            gradient = flat(risk_gradient(p, [seen]))
            ahead, unseen = Adam(NETWORK).moved(p, gradient), order[-held_out:][index % held_out]
            total += (gradient + 1.5 * flat(risk_gradient(ahead, [unseen]))) / 3
        return outer.moved(p, total)

    check(idag_jax.mldg, idag_jax.mldg.config(meta_weight=1.5, held_out=held_out), update)


def test_sagnet_takes_three_updates_in_turn():
    config = SagNetConfig(penalty_weight=0.6)
    network, content, style = (Adam([name]) for name in (*NETWORK, "style"))

    def parts(p):
        z = features(p)
        mean, variance = z.mean(-1, keepdims=True), z.var(-1, keepdims=True)
        return (z - mean) / np.sqrt(variance + 1e-5), mean, variance

    def update(p, state):
        draws = [jax.device_get(SagNet(TASK, config, None).draw(state, MASK, t)) for t in range(3)]

        def content_loss(p):
            (z, *moments), (other, share) = parts(p), draws[0]
            mean, variance = ((1 - share) * each + share * each[other] for each in moments)
            return entropy(dense(p["classifier"], z * np.sqrt(variance + 1e-5) + mean)).mean()

        def style_scores(at, turn):
            _, mean, variance = parts(at)
            return dense(at["style"], parts(p)[0][draws[turn][0]] * np.sqrt(variance + 1e-5) + mean)

        p = p | network.descended(p, content_loss) | content.descended(p, content_loss)
        p = p | style.descended(p, lambda at: entropy(style_scores(at, 1)).mean())
        return p | network.descended(
            p, lambda at: -0.6 * log_softmax(style_scores(at, 2), -1).mean()
        )

    check(idag_jax.sagnet, config, update)


@pytest.mark.parametrize(("feature_share", "batch_share"), [(1 / 3, 1 / 3), (0.45, 0.2)])
def test_rsc_mutes_what_reaches_a_percentile(feature_share, batch_share):
    adam = Adam(NETWORK)

    def update(p, state):
        slopes, z = p["classifier"].kernel.T[Y], features(p)
        cut = np.percentile(slopes, 100 * (1 - feature_share), axis=-1, keepdims=True)
        kept = slopes < cut - 1e-12
        before, after = (np.exp(-entropy(dense(p["classifier"], v))) for v in (z, z * kept))
        is_spared = before - after < np.percentile(before - after, 100 * (1 - batch_share))
        kept |= is_spared[..., None]
        return adam.descended(
            p, lambda at: entropy(dense(at["classifier"], features(at) * kept)).mean()
        )

    config = idag_jax.rsc.config(feature_share=feature_share, batch_share=batch_share)
    check(idag_jax.rsc, config, update)


@pytest.mark.parametrize("spec", [dann.SPEC, idag_jax.sagnet, idag_jax.mldg])
def test_a_schedule_counts_training_steps_however_many_updates_there_are(spec):
    optimizer = optax.sgd(lambda count: 0.1 * (count < 4))
    algorithm = spec(Smooth(), task=TASK, optimizer=optimizer)
    step, states = jax.jit(algorithm.step), [algorithm.init(jax.random.key(0), BATCH)]
    for _ in range(6):
        states.append(step(states[-1], BATCH)[0])
    moves = np.abs(np.diff([flat(state.params) for state in states], axis=0)).max(1)
    assert (moves > 0).tolist() == [True] * 4 + [False] * 2
