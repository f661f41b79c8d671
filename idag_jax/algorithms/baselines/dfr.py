"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, 2023), on the training split.

The paper refits the head after training, at best on held-out rows. A step sees only training rows,
so here the second head learns beside ERM, and never changes the features.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Head, Outcome

_SLOWEST_RATE = 0.01  # Of the features' moving mean and variance.


@dataclass(frozen=True, kw_only=True)
class DfrConfig(ErmConfig):
    l1_weight: float = 1e-3
    """The weight of the second head's ℓ1 norm."""


class Dfr(Method):
    """Predicts by an ℓ1 logistic regression on ERM's standardised features.

    In its loss every group counts alike. A group is a class within a domain.
    """

    needs_classes = True

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        params, zeros = super().init(key, features)[0], jnp.zeros_like(features[0, 0])
        counts = jnp.zeros((features.shape[1], self.task.num_outputs), features.dtype)
        extra = {"mean": zeros, "variance": zeros + 1, "counts": counts}
        return params | {"balanced": optax.tree.zeros_like(params["classifier"])}, extra

    def head(self, state: State) -> Head:
        scale = jax.lax.rsqrt(state.extra["variance"] + 1e-5)
        return lambda z: state.params["balanced"]((z - state.extra["mean"]) * scale)

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        z, y, mask, old = jax.lax.stop_gradient(features), batch["y"], batch["mask"], state.extra
        rows, kept = jax.lax.collapse(z, 0, 2), mask.reshape(-1, 1)
        rate = jnp.maximum(1 / (state.step + 1).astype(z.dtype), _SLOWEST_RATE)
        mean = old["mean"] + rate * (masked_mean(rows, kept, axis=0) - old["mean"])
        squares = masked_mean(jnp.square(rows - mean), kept, axis=0)
        groups = jnp.arange(mask.shape[1]), y
        counts = old["counts"].at[groups].add(mask.astype(z.dtype))
        extra = {
            "mean": mean,
            "variance": old["variance"] + rate * (squares - old["variance"]),
            "counts": counts,
        }

        weights = counts.sum() / jnp.maximum((counts > 0).sum() * counts[groups], 1)
        losses = self.task.loss(self.head(state.replace(extra=extra))(z), y)
        balanced = masked_mean(weights * losses, mask)
        kernel = state.params["balanced"].kernel
        penalty = balanced + state.hyper["l1_weight"] * (jnp.sign(kernel) * kernel).sum()
        return Outcome(state.params["classifier"], penalty, extra, {"balanced": balanced})


SPEC = Dfr.spec("dfr", DfrConfig, search={"l1_weight": "log10(-4, -1)"})
