"""Domain-adversarial training, DANN (Ganin and others, 2016)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax.core.config import ErmConfig, check_fields, check_shares
from idag_jax.core.contract import Algorithm, Batch, Hyper, Metrics, State
from idag_jax.core.descent import Descent
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone, init_linear
from idag_jax.core.numerics import masked_mean
from idag_jax.core.optimizer import by_group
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
        discriminator_steps: The discriminator takes this many steps for each of the network's, as
            in DomainBed. With 0 both move at every step, as in the paper; the network then stops
            pushing once the discriminator is at chance, and does not get the gradient penalty.
        discriminator_width: The width of the discriminator's hidden layers.
        discriminator_depth: The number of its layers, with the last.
        discriminator_dropout: The dropout rate in its hidden layers.
        discriminator_rate: If they take turns, its learning rate as a multiple of the network's.
        discriminator_weight_decay: If they take turns, its weight decay.
    """

    penalty_weight: float = 1.0
    gradient_penalty: float = 0.0
    discriminator_steps: int = 1
    discriminator_width: int = 256
    discriminator_depth: int = 3
    discriminator_dropout: float = 0.0
    discriminator_rate: float = 1.0
    discriminator_weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_fields(self, ("discriminator_depth",))
        check_shares(self, "discriminator_dropout", below_one=True)


class Dann(Method):
    """Adds a discriminator that guesses each example's domain from its features."""

    betas = (0.5, 0.9)

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        hidden = [self.config.discriminator_width] * (self.config.discriminator_depth - 1)
        sizes = itertools.pairwise([features.shape[-1], *hidden, features.shape[1]])
        discriminator = [
            init_linear(jax.random.fold_in(key, index), inputs, outputs, features.dtype)
            for index, (inputs, outputs) in enumerate(sizes)
        ]
        return super().init(key, features)[0] | {"discriminator": discriminator}, {}

    def optimizer(self, given: optax.GradientTransformation) -> optax.GradientTransformation:
        return by_group(given) if self.config.discriminator_steps else given

    def domain_losses(
        self, state: State, features: Features, batch: Batch
    ) -> Float[Array, "batch domain"]:
        *hidden, last = state.params["discriminator"]
        kept = 1 - state.hyper["discriminator_dropout"]
        for layer, key in zip(
            hidden, jax.random.split(self.step_key(state), len(hidden)), strict=True
        ):
            features = nn.relu(layer(features))
            features *= jax.random.bernoulli(key, kept, features.shape) / kept
        return -jnp.diagonal(nn.log_softmax(last(features)), axis1=1, axis2=2)

    def mean(self, losses: Array, batch: Batch) -> Scalar:
        return masked_mean(losses, batch["mask"])

    def _terms(self, state: State, features: Features, batch: Batch) -> tuple[Scalar, Metrics]:
        """Returns the discriminator's whole loss, and its two terms."""
        losses, pull_back = jax.vjp(lambda z: self.domain_losses(state, z, batch), features)
        (slopes,) = pull_back(jnp.ones_like(losses))
        terms = {
            "discriminator": self.mean(losses, batch),
            "steepness": masked_mean(jnp.square(slopes).sum(-1), batch["mask"]),
        }
        return terms["discriminator"] + state.hyper["gradient_penalty"] * terms["steepness"], terms

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """Adds the two sides' losses. Each side has the gradient of its own alone."""
        guessing, terms = self._terms(state, jax.lax.stop_gradient(features), batch)
        fixed = state.replace(params=jax.lax.stop_gradient(state.params))
        confusion, confused = self._terms(fixed, features, batch)
        if not self.config.discriminator_steps:  # Past chance, the features would grow without end.
            confusion = jnp.minimum(confused["discriminator"], jnp.log(batch["mask"].shape[1]))
        penalty = guessing - state.hyper["penalty_weight"] * confusion
        return Outcome(self.head(state), penalty, state.extra, terms)

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        if not (steps := self.config.discriminator_steps):
            return super().take_step(state, batch, descent)
        predicting = ("network", "classifier")
        guessing = [name for name in state.params if name not in predicting]

        def turn(groups: Sequence[str], rate: Scalar | None, hyper: Hyper) -> tuple[State, Metrics]:
            gradients, report = descent.gradient(lambda at: descent.loss(at, batch), state)
            report = report._replace(rate=rate)
            after = descent.apply(state.replace(hyper=hyper), batch, gradients, report, groups)
            return after.replace(hyper=state.hyper), report.metrics

        decay = {"weight_decay": state.hyper["discriminator_weight_decay"]}
        return jax.lax.cond(
            (state.step + 1) % (steps + 1) < steps,
            lambda: turn(guessing, state.hyper["discriminator_rate"], state.hyper | decay),
            lambda: turn(predicting, None, state.hyper),
        )


def dann(
    backbone: Backbone, *, task: Task, config: DannConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds DANN, which trains the features to hide their domain from a discriminator.

    The discriminator minimises D, its cross-entropy on the domain with any gradient penalty. The
    network minimises `loss − λ · D`. They take turns, each with its own copy of the optimiser,
    which by default is Adam with betas of 0.5 and 0.9.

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
    run_defaults={"betas": Dann.betas},
    search={"penalty_weight": "log10(-2, 2)", "gradient_penalty": "log10(-2, 1)"},
    batchable=True,
)
