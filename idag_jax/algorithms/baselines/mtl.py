"""Marginal transfer learning (Blanchard, Deshmukh, Dogan, Lee and Scott, 2021)."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core.config import ErmConfig, check_shares
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Head, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class MtlConfig(ErmConfig):
    """Holds the settings of `mtl`. It also has the fields of `ErmConfig`.

    Attributes:
        embedding_rate: The share of the latest batch in a domain's moving mean, from 0 to 1.
    """

    embedding_rate: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self, "embedding_rate")


def _head_with_embedding(state: State, embeddings: Array) -> Head:
    """Returns a head that sees each example's features beside its domain's embedding."""
    return lambda features: state.params["classifier"](
        jnp.concatenate([features, jnp.broadcast_to(embeddings, features.shape)], axis=-1)
    )


class _Mtl(Method):
    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        params, _ = super().init(key, jnp.tile(features, 2))
        return params, {"embeddings": jnp.zeros_like(features[0])}

    def head(self, state: State) -> Head:
        """Predicts with the training domains' mean embedding, as a row's domain is unknown."""
        return _head_with_embedding(state, state.extra["embeddings"].mean(0))

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        mask, old = batch["mask"][..., None], state.extra["embeddings"]
        rate = state.hyper["embedding_rate"] * mask.any(0)
        embeddings = old + rate * (masked_mean(features, mask, axis=0) - old)
        return Outcome(_head_with_embedding(state, embeddings), 0.0, {"embeddings": embeddings}, {})


def mtl(
    backbone: Backbone, *, task: Task, config: MtlConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds marginal transfer learning, whose head also sees the domain's mean feature.

    It trains `w([φ(x), μₑ])`, where μₑ is a moving mean of the features in domain e. To predict,
    it uses the mean of μₑ over the training domains.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: An `MtlConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.MtlConfig(embedding_rate=0.5)
        >>> algorithm = idag_jax.mtl(backbone, task=task, config=config)
        >>> algorithm.predict(idag_jax.fit(algorithm, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """
    return _Mtl.build(backbone, task=task, config=config or MtlConfig(), **shared)


SPEC = AlgorithmSpec(
    name="mtl",
    factory=mtl,
    config=MtlConfig,
    search={"embedding_rate": [0.5, 0.9, 0.99, 1.0]},
    batchable=True,
)
