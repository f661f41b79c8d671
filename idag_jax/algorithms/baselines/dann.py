"""Domain-adversarial training, DANN (Ganin and others, 2016)."""

from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone, init_linear
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES, AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class DannConfig(ErmConfig):
    """Holds the settings of `dann`. It also has the fields of `ErmConfig`.

    Attributes:
        penalty_weight: λ, the weight of the reversed gradient.
        gradient_penalty: The weight of the squared gradient of the discriminator's loss with
            respect to the features.
        discriminator_width: The width of the discriminator's two hidden layers.
    """

    penalty_weight: float = 1.0
    gradient_penalty: float = 0.0
    discriminator_width: int = 256


class Dann(Method):
    """Adds a discriminator that guesses each example's domain from its features."""

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        width = self.config.discriminator_width
        sizes = (features.shape[-1], width, width, features.shape[1])
        discriminator = [
            init_linear(jax.random.fold_in(key, at), sizes[at], sizes[at + 1], features.dtype)
            for at in range(3)
        ]
        return super().init(key, features)[0] | {"discriminator": discriminator}, {}

    def domain_losses(
        self, params: Any, features: Features, batch: Batch
    ) -> Float[Array, "batch domain"]:
        *hidden, last = params["discriminator"]
        for layer in hidden:
            features = nn.relu(layer(features))
        return -jnp.diagonal(nn.log_softmax(last(features)), axis1=1, axis2=2)

    def mean(self, losses: Array, batch: Batch) -> Scalar:
        return masked_mean(losses, batch["mask"])

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """Trains the discriminator, and trains the features to bring it down to chance.

        Beyond chance the features would fool this discriminator without hiding their domain, and
        would grow without end, since the loss has no upper bound.
        """
        params, mask, detached = state.params, batch["mask"], jax.lax.stop_gradient
        losses, pull_back = jax.vjp(
            lambda z: self.domain_losses(params, z, batch), detached(features)
        )
        (slopes,) = pull_back(jnp.ones_like(losses))
        terms = {
            "discriminator": self.mean(losses, batch),
            "steepness": masked_mean(jnp.square(slopes).sum(-1), mask),
        }
        confusion = self.mean(self.domain_losses(detached(params), features, batch), batch)
        penalty = terms["discriminator"] + state.hyper["gradient_penalty"] * terms["steepness"]
        penalty -= state.hyper["penalty_weight"] * jnp.minimum(confusion, jnp.log(mask.shape[1]))
        return Outcome(self.head(state), penalty, state.extra, terms)


def dann(
    backbone: Backbone, *, task: Task, config: DannConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds DANN, which trains the features to hide their domain from a discriminator.

    The discriminator minimises its cross-entropy D on the domain. The backbone minimises
    `loss − λ · min(D, log(domains))`, so it gains nothing once the discriminator is at chance.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `DannConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.DannConfig(penalty_weight=0.1)
        >>> algorithm = idag_jax.dann(backbone, task=task, config=config)
        >>> "discriminator" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """
    return Dann.build(backbone, task=task, config=config or DannConfig(), **shared)


SPEC = AlgorithmSpec(
    name="dann",
    factory=dann,
    config=DannConfig,
    defaults=TRAINS_FEATURES,
    search={"penalty_weight": "log10(-2, 2)", "gradient_penalty": "log10(-2, 1)"},
    batchable=True,
)
