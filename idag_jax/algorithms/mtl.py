"""Marginal transfer learning (Blanchard, Deshmukh, Dogan, Lee and Scott, 2021)."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Head, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class MtlConfig(ErmConfig):
    """MTL's settings."""

    embedding_rate: float = 0.99
    """The share of the latest batch in a domain's moving mean."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding_rate > 1:
            raise ValueError("embedding_rate must be at most 1.")


def _given(state: State, embeddings: Array) -> Head:
    """The classifier sees each example's features beside its domain's embedding."""
    return lambda features: state.params["classifier"](
        jnp.concatenate([features, jnp.broadcast_to(embeddings, features.shape)], axis=-1)
    )


class _Mtl(Method):
    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        params, _ = super().init(key, jnp.tile(features, 2))
        return params, {"embeddings": jnp.zeros_like(features[0])}

    def head(self, state: State) -> Head:
        """A row alone says nothing of its domain, so it gets the training domains' mean."""
        return _given(state, state.extra["embeddings"].mean(0))

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        mask, old = batch["mask"][..., None], state.extra["embeddings"]
        rate = state.hyper["embedding_rate"] * mask.any(0)
        embeddings = old + rate * (masked_mean(features, mask, axis=0) - old)
        return Outcome(_given(state, embeddings), 0.0, {"embeddings": embeddings}, {})


def mtl(
    backbone: Backbone, *, task: Task, config: MtlConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Also sees each domain's mean feature. The arguments are those of `idag_jax.idag`."""
    return _Mtl.build(backbone, task=task, config=config or MtlConfig(), **shared)


SPEC = AlgorithmSpec(
    name="mtl",
    factory=mtl,
    config=MtlConfig,
    search={"embedding_rate": [0.5, 0.9, 0.99, 1.0]},
    batchable=True,
)
