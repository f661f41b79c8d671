"""Class-conditional DANN (Li and others, 2018)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax.algorithms.baselines import dann
from idag_jax.algorithms.baselines.dann import Dann
from idag_jax.core.contract import Batch, State
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features


class Cdann(Dann):
    """The discriminator also sees the class, and every class counts alike in its loss."""

    needs_classes = True

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        params, extra = super().init(key, features)
        shape = self.task.num_outputs, features.shape[-1]
        embedding_key = jax.random.fold_in(key, self.config.discriminator_depth)
        embedding = jax.random.normal(embedding_key, shape, features.dtype)
        return params | {"class_embedding": embedding}, extra

    def domain_losses(self, state: State, features: Features, batch: Batch) -> Array:
        embedded = features + state.params["class_embedding"][batch["y"]]
        return super().domain_losses(state, embedded, batch)

    def mean(self, losses: Array, batch: Batch) -> Scalar:
        classes = jnp.arange(self.task.num_outputs)
        members = ((batch["y"][..., None] == classes) & batch["mask"][..., None]).reshape(
            losses.size, -1
        )
        return masked_mean(losses.reshape(-1, 1), members, axis=0).mean()


SPEC = dataclasses.replace(dann.SPEC, name="cdann", section="", factory=Cdann.build)
