"""Each further baseline's loss, written again with NumPy and plain loops.

A loss takes the parameters `p`, and a case whose own `params` stand where no gradient passes.
"""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from scipy.stats import norm

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 3, 4)) * [[1], [2], [3]], RNG.integers(3, size=(6, 3))
MASK = np.ones(Y.shape, bool)
DOMAINS = range(3)


class Smooth(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(4, param_dtype=jnp.float64)(x))


def central_differences(loss, params):
    params = jax.tree.map(np.array, params)
    slopes = []
    for leaf in jax.tree.leaves(params):
        for index in np.ndindex(leaf.shape):
            value, ends = leaf[index], []
            for shift in (1e-6, -1e-6, 0):
                leaf[index] = value + shift
                ends += [loss(params)] if shift else []
            slopes.append((ends[0] - ends[1]) / 2e-6)
    return np.array(slopes)


def dense(layer, x):
    kernel, bias = (layer["kernel"], layer["bias"]) if isinstance(layer, dict) else layer
    return x @ kernel + bias


def relu(x):
    return np.maximum(x, 0)


def features(p, x=X):
    return np.tanh(dense(p["network"]["backbone"]["Dense_0"], x))


def logits(p, x=X):
    return dense(p["classifier"], features(p, x))


def entropy(outputs, y=Y):
    return -np.take_along_axis(log_softmax(outputs, -1), y[..., None], -1)[..., 0]


def erm(p, case=None):
    return entropy(logits(p)).mean()


def risk_gradient(p, domains):
    """Backpropagation by hand, as a tree like `p`."""
    x, y = X[:, domains].reshape(-1, 4), Y[:, domains].ravel()
    z, slopes = features(p, x), (softmax(logits(p, x), -1) - np.eye(3)[y]) / len(y)
    inner = slopes @ p["classifier"].kernel.T * (1 - z**2)
    return {
        "network": {"backbone": {"Dense_0": {"kernel": x.T @ inner, "bias": inner.sum(0)}}},
        "classifier": p["classifier"]._replace(kernel=z.T @ slopes, bias=slopes.sum(0)),
    }


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def squared_mmd(a, b, least=-3):
    def kernel(u, v):
        return sum(np.exp(-(10.0**g) * cdist(u, v, "sqeuclidean")).mean() for g in range(least, 4))

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


def mixup(p, case):
    other, share = case.drawn(lambda: case.method.blend(case.state, jax.numpy.array(MASK)))
    assert (other[1] != np.arange(3)).all() and 0.01 < share.min() < 0.99
    outputs = logits(p, share[..., None] * X + (1 - share[..., None]) * X[other])
    return np.mean(share * entropy(outputs) + (1 - share) * entropy(outputs, Y[other]))


def mmd(p, case):
    pairs = itertools.combinations(features(p).swapaxes(0, 1), 2)
    return erm(p) + case.penalty_weight * np.mean([squared_mmd(*pair) for pair in pairs])


def cdann(p, case):
    def guessing(own, z):
        first, second, last = own["discriminator"]
        hidden = relu(dense(second, relu(dense(first, z + own["class_embedding"][Y]))))
        losses = entropy(dense(last, hidden), np.broadcast_to(np.arange(3), Y.shape))
        return np.mean([losses[each == Y].mean() for each in range(3)])

    confusion = min(guessing(case.params, features(p)), np.log(3))
    return erm(p) + guessing(p, features(case.params)) - case.penalty_weight * confusion


def sd(p, case):
    return erm(p) + case.penalty_weight * np.mean(logits(p) ** 2)


def rsc(p, case):
    """Of 4 features 2 are muted, in 6 of the 18 examples."""
    kept, y = np.ones((18, 4)), Y.ravel()
    for row in range(18):
        kept[row, np.argsort(case.params["classifier"].kernel[:, y[row]])[-2:]] = 0
    z = features(case.params).reshape(18, 4)
    before, after = (
        np.exp(-entropy(dense(case.params["classifier"], v), y)) for v in (z, z * kept)
    )
    kept[np.argsort(before - after)[:-6]] = 1
    return entropy(dense(p["classifier"], features(p).reshape(18, 4) * kept), y).mean()


def sagnet(p, case):
    other, share = case.drawn(lambda: case.method.draw(case.state, MASK))

    def parts(own):
        z = features(own)
        mean, variance = z.mean(-1, keepdims=True), z.var(-1, keepdims=True) + 1e-5
        return (z - mean) / variance**0.5, mean, variance

    def style_alone(own):
        return parts(case.params)[0][other] * parts(own)[2] ** 0.5 + parts(own)[1]

    content, *style = parts(p)
    mean, variance = ((1 - share) * each + share * each[other] for each in style)
    return (
        entropy(dense(p["classifier"], content * variance**0.5 + mean)).mean()
        + entropy(dense(p["style"], style_alone(case.params))).mean()
        - case.penalty_weight * log_softmax(dense(case.params["style"], style_alone(p)), -1).mean()
    )


def arm(p, case):
    z = features(p)
    contexts = dense(p["context"][1], relu(dense(p["context"][0], z))).mean(0)
    adapted = dense(p["adapter"][1], relu(dense(p["adapter"][0], z) + contexts))
    return entropy(logits(p) + adapted).mean()


def mldg(p, case):
    held, *rest = case.order
    ahead = jax.tree.map(lambda a, g: a - case.inner_rate * g, p, risk_gradient(p, rest))
    train, test = entropy(logits(p))[:, rest].mean(), entropy(logits(ahead))[:, held].mean()
    return (2 * train + case.meta_weight * test) / 3


def fishr(p, case):
    slopes = softmax(logits(p), -1) - np.eye(3)[Y]
    inputs = np.concatenate([features(p), np.ones((6, 3, 1))], -1)
    new = (inputs[..., None] * slopes[..., None, :]).var(0)
    variances = case.extra["variances"] * case.momentum / (1 - case.momentum) + new
    return erm(p) + case.penalty_weight * variances.var(0).mean()


def iga(p, case):
    gradients = np.array([flat(risk_gradient(p, [domain])) for domain in DOMAINS])
    return erm(p) + case.penalty_weight * np.sum((gradients - gradients.mean(0)) ** 2)


def selfreg(p, case):
    one, other, share = case.drawn(lambda: case.method.draw(case.state, {"mask": MASK, "y": Y}))
    assert (Y[one] == Y).all() and (Y[other] == Y).all()
    z = features(p)
    for at, layer in enumerate(p["projection"]):
        z = (relu(z) if at else z) @ layer["kernel"]
        z = (z - z.mean((0, 1))) / (z.var((0, 1)) + 1e-5) ** 0.5 * layer["scale"] + layer["bias"]

    def pull(own, to):
        blend = share * to[one] + (1 - share) * to[other]
        return share * np.mean((own - to[one]) ** 2) + (1 - share) * np.mean((own - blend) ** 2)

    pulls = case.feature_weight * pull(features(p), z) + case.logit_weight * pull(*[logits(p)] * 2)
    return erm(p) + min(erm(case.params), 1) * pulls


def ib_erm(p, case):
    return erm(p) + case.penalty_weight * features(p).var(0, ddof=1).mean()


def ib_irm(p, case):
    slopes = np.sum((softmax(logits(p), -1) - np.eye(3)[Y]) * logits(p), -1)
    invariance = np.mean(slopes[::2].mean(0) * slopes[1::2].mean(0))
    spread = features(p).var(0, ddof=1).mean()
    return erm(p) + case.penalty_weight * invariance + case.spread_weight * spread


def _mixtures(p, case):
    halves = case.drawn(lambda: case.method.halves(case.state, MASK))
    assert (halves.sum(1) == 1).all() and halves.sum(0).min() > 1
    return [features(p).reshape(18, 4)[half] for half in halves.T]


def causirl_coral(p, case):
    a, b = _mixtures(p, case)
    gap = np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2)
    return erm(p) + case.penalty_weight * gap


def causirl_mmd(p, case):
    return erm(p) + case.penalty_weight * squared_mmd(*_mixtures(p, case))


def eqrm(p, case):
    risks = entropy(logits(p)).mean(0)
    width = 1.06 * risks.std(ddof=1) * 3**-0.2
    return brentq(lambda q: norm.cdf(q, risks, width).mean() - case.quantile, -9, 9, xtol=1e-15)


def rdm(p, case):
    losses = entropy(logits(p))
    worst = losses[:, losses.mean(0).argmax()]
    mismatch = squared_mmd(worst[:, None], losses.reshape(-1, 1), least=-4)
    variances = worst.var(ddof=1) + losses.var(ddof=1)
    return erm(p) + case.penalty_weight * mismatch + case.variance_weight * variances


def miro(p, case):
    variances = np.logaddexp(0, p["variances"]) + 1e-5
    squares = (features(case.first) - features(p)) ** 2
    return erm(p) + case.penalty_weight * np.mean(squares / variances + np.log(variances)) / 2


def jtt(p, case):
    wrong = logits(case.extra["params"]).argmax(-1) != Y
    assert 0 < wrong.mean() < 1
    return np.average(entropy(logits(p)), weights=np.where(wrong, case.upweight, 1))


def dfr(p, case):
    """After two earlier steps on the same batch."""
    z, old = features(case.params), case.extra
    mean = (2 * old["mean"] + z.mean((0, 1))) / 3
    variance = (2 * old["variance"] + ((z - mean) ** 2).mean((0, 1))) / 3
    losses = entropy(dense(p["balanced"], (z - mean) / (variance + 1e-5) ** 0.5))
    groups = [losses[Y[:, d] == c, d].mean() for d in DOMAINS for c in np.unique(Y[:, d])]
    return erm(p) + np.mean(groups) + case.l1_weight * np.abs(p["balanced"].kernel).sum()
