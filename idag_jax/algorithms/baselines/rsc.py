"""Representation self-challenging (Huang, Wang, Xing and Huang, 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from idag_jax.core.config import ErmConfig, check_shares
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome


@dataclass(frozen=True, kw_only=True)
class RscConfig(ErmConfig):
    feature_share: float = 1 / 3
    """The share of an example's features that is zeroed."""
    batch_share: float = 1 / 3
    """The share of the examples in which features are zeroed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "feature_share", "batch_share")


def _above_quantile(values: Array, share: Array, count: Array | int) -> Array:
    """Marks, along the first axis, what reaches the `1 − share` quantile of the `count` largest.

    The quantile is interpolated, as NumPy's is. A share of 0 marks nothing.
    """
    ranks = jnp.argsort(jnp.argsort(-values, axis=0), axis=0)
    return (ranks <= share * (count - 1) + 1e-3) & (share > 0)


class Rsc(Method):
    """Zeroes the features that drive the true logit most, in the examples where that hurts most."""

    needs_classes = True

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, y, mask = state.params["classifier"], batch["y"], batch["mask"]
        # The head is linear, so a logit's gradient is its column of the kernel.
        strongest = _above_quantile(head.kernel, state.hyper["feature_share"], len(head.kernel))
        muted = jnp.where(strongest.T[y], 0, features)
        before, after = (
            jnp.take_along_axis(jax.nn.softmax(head(z)), y[..., None], -1)[..., 0]
            for z in (features, muted)
        )
        drops = jnp.where(mask, before - after, -jnp.inf).ravel()
        chosen = _above_quantile(drops, state.hyper["batch_share"], mask.sum()).reshape(y.shape)
        losses = self.task.loss(head(jnp.where(chosen[..., None], muted, features)), y)
        return Outcome(head, 0.0, state.extra, {}, supervised=masked_mean(losses, mask))


SPEC = Rsc.spec(
    "rsc", RscConfig, search={"feature_share": "uniform(0, 0.5)", "batch_share": "uniform(0, 0.5)"}
)
