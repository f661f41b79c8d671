"""The log-likelihood of the label's children, which training adds to the logits.

Given the label, its children are independent of its causes. So in each domain
`log p(y | causes, children) = log p(y | causes) + log p(children | y) + constant`. With the second
term added to its logits in training, a network has only the first left to learn.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax.core.contract import Batch
from idag_jax.core.model import init_linear
from idag_jax.core.numerics import masked_mean

_WIDTH = 48
_FIRST_RATE, _STEPS_TO_HALVE = 0.05, 100
_DEPENDENCE_WEIGHT = 10.0

Values = Float[Array, "batch domain children"]


class Evidence(NamedTuple):
    """Holds a small classifier that sees only the children, and whose weights differ by domain."""

    params: dict[str, Any]
    moments: optax.ScaleByAdamState
    log_shares: Float[Array, "domain classes"]
    """The class priors, which the classifier's logits include and a likelihood does not."""

    def logits(self, values: Values) -> Float[Array, "batch domain classes"]:
        params = self.params
        hidden = jnp.concatenate([jnp.tanh(params["hidden"](values)), values], -1)
        return params["last"](hidden * params["gains"]) + params["biases"]

    def __call__(self, values: Values) -> Float[Array, "batch domain classes"]:
        """Returns `log p(children | y, domain)` for each class y, up to a constant."""
        return jax.nn.log_softmax(self.logits(values) + self.log_shares) - self.log_shares

    def in_any_domain(self, values: Float[Array, "rows children"]) -> Float[Array, "rows classes"]:
        """Returns the log-likelihood for rows that may be from any of the training domains."""
        by_domain = self(values[:, None])
        return jax.nn.logsumexp(by_domain, 1, b=1 / by_domain.shape[1])

    def updated(self, values: Values, batch: Batch) -> "Evidence":
        """Trains the classifier for one step, with its own Adam: the network's rate may be tiny."""

        def loss(params: dict[str, Any]) -> Scalar:
            logits = self._replace(params=params).logits(values) + self.log_shares
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
            return masked_mean(losses, batch["mask"])

        steps, moments = optax.scale_by_adam().update(jax.grad(loss)(self.params), self.moments)
        rate = _FIRST_RATE / (1 + self.moments.count.astype(values.dtype) / _STEPS_TO_HALVE)
        return self._replace(
            params=optax.tree.add_scale(self.params, -rate, steps), moments=moments
        )


def init_evidence(
    key: PRNGKeyArray, children: int, shares: Float[Array, "domain classes"]
) -> Evidence:
    """Builds a classifier with uniform outputs, given each domain's class shares."""
    (domains, classes), dtype = shares.shape, shares.dtype
    params = {
        "hidden": init_linear(key, children, _WIDTH, dtype),
        "gains": jnp.ones((domains, _WIDTH + children), dtype),
        "last": optax.tree.zeros_like(init_linear(key, _WIDTH + children, classes, dtype)),
        "biases": jnp.zeros((domains, classes), dtype),
    }
    return Evidence(params, optax.scale_by_adam().init(params), jnp.log(shares))


def dependence_on_children(
    outputs: Float[Array, "batch domain 1"], values: Values, strengths: Array, batch: Batch
) -> Scalar:
    """Penalises a regression that uses the children, as its errors then follow their noise.

    It estimates the squared covariance from pairs of different rows, which has no bias.
    """
    mask, y = batch["mask"][..., None], batch["y"].reshape(outputs.shape)

    def centred(array: Array) -> Array:
        return jnp.where(mask, array - masked_mean(array, mask, axis=0), 0)

    y, values, errors = centred(y), centred(values), centred(outputs - y)
    noise = values - y * (y * values).sum(0) / jnp.maximum(jnp.square(y).sum(0), 1e-12)
    # In the label's units, so that the covariance is the share of the output that a child gives.
    terms = jax.lax.collapse(errors * noise * strengths, 0, 2)
    pairs = jnp.maximum(mask.sum() * (mask.sum() - 1), 1)
    return _DEPENDENCE_WEIGHT * jnp.sum(jnp.square(terms.sum(0)) - jnp.square(terms).sum(0)) / pairs
