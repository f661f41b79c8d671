"""Self-supervised contrastive regularisation (Kim, Yoo, Park, Kim and Lee, 2021)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.algorithms.baselines._pairing import partners
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import init_linear
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES
from idag_jax.core.step import Features, Outcome

_WIDEST = 2048


@dataclass(frozen=True, kw_only=True)
class SelfRegConfig(ErmConfig):
    feature_weight: float = 0.3
    """The weight of the distance between features of one class."""
    logit_weight: float = 1.0
    """The weight of the distance between logits of one class."""


def _projected(layers: list[dict[str, Array]], z: Features, mask: Array) -> Features:
    """Applies the paper's perturbation layer: three dense layers, each batch-normalised."""
    rows, mask = jax.lax.collapse(z, 0, 2), mask.reshape(-1, 1)
    for at, layer in enumerate(layers):
        rows = (jax.nn.relu(rows) if at else rows) @ layer["kernel"]
        rows -= masked_mean(rows, mask, axis=0)
        rows *= jax.lax.rsqrt(masked_mean(jnp.square(rows), mask, axis=0) + 1e-5)
        rows = rows * layer["scale"] + layer["bias"]
    return rows.reshape(z.shape)


class SelfReg(Method):
    """Pulls each example's features and logits toward those of others of its class."""

    needs_classes = True

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        size, layers = features.shape[-1], []
        width = min(2 * size, _WIDEST)
        for at, shape in enumerate([(size, width), (width, width), (width, size)]):
            kernel, bias = init_linear(jax.random.fold_in(key, at), *shape, features.dtype)
            layers.append({"kernel": kernel, "scale": bias + 1, "bias": bias})
        return super().init(key, features)[0] | {"projection": layers}, {}

    def draw(
        self, state: State, batch: Batch
    ) -> tuple[tuple[Array, ...], tuple[Array, ...], Scalar]:
        """Returns two partners of each row's class, and the first one's share of their blend."""
        *pairing, sharing = jax.random.split(self.step_key(state), 3)
        one, other = (partners(key, batch["mask"], batch["y"]) for key in pairing)
        angle = jax.random.uniform(sharing, (), jnp.float32, 0, jnp.pi / 2)
        return one, other, jnp.sin(angle) ** 2  # This is Beta(½, ½).

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, mask, (one, other, share) = self.head(state), batch["mask"], self.draw(state, batch)

        def pull(values: Array, targets: Array) -> Scalar:
            blend = share * targets[one] + (1 - share) * targets[other]
            squares = share * jnp.square(values - targets[one]) + (1 - share) * jnp.square(
                values - blend
            )
            return masked_mean(squares.mean(-1), mask)

        outputs, projected = head(features), _projected(state.params["projection"], features, mask)
        terms = {"feature": pull(features, projected), "logit": pull(outputs, outputs)}
        risk = jax.lax.stop_gradient(masked_mean(self.task.loss(outputs, batch["y"]), mask))
        penalty = sum(state.hyper[f"{name}_weight"] * term for name, term in terms.items())
        return Outcome(head, jnp.minimum(risk, 1) * penalty, state.extra, terms)


SPEC = SelfReg.spec("selfreg", SelfRegConfig, defaults=TRAINS_FEATURES, least_batch_size=2)
