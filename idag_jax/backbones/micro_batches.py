"""Gradient accumulation inside the backbone, so that every loss still sees the whole batch."""

from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from idag_jax.core.model import Backbone, linen_backbone, mode_flags


class _InMicroBatches(nn.Module):
    """Applies a backbone to `count` parts of a training batch in turn, under `jax.checkpoint`."""

    backbone: Any
    count: int

    def setup(self) -> None:
        nn.share_scope(self, self.backbone)  # So that the parameters keep their paths.

    def __call__(self, x: Array, train: bool = False) -> Array:
        flags = mode_flags(self.backbone, train)
        if not train or self.is_initializing():
            return self.backbone(x, **flags)
        if len(x) % self.count:
            raise ValueError(f"{len(x)} examples do not make {self.count} equal micro-batches.")
        backbone, variables = self.backbone.clone(parent=None), dict(self.backbone.variables)
        mutable = {name: variables[name] for name in variables if self.is_mutable_collection(name)}

        def apply_to_part(mutable: Any, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
            rows, key = inputs
            rngs = {"params": key, "dropout": key}
            features, updated = backbone.apply(
                variables | mutable, rows, rngs=rngs, mutable=list(mutable), **flags
            )
            return dict(updated), features

        # Every count-th row, so that each micro-batch is still spread over all the devices.
        parts = x.reshape(-1, self.count, *x.shape[1:]).swapaxes(0, 1)
        keys = jax.random.split(self.make_rng("dropout"), self.count)
        recomputed = jax.checkpoint(apply_to_part, prevent_cse=False)
        updated, features = jax.lax.scan(recomputed, mutable, (parts, keys))
        for collection, values in updated.items():
            for name, value in values.items():
                self.put_variable(collection, name, value)
        return jax.lax.collapse(features.swapaxes(0, 1), 0, 2)


def in_micro_batches(backbone: Backbone, count: int) -> nn.Module:
    """Makes a backbone train on a part of the batch at a time, and add up the gradients.

    Only one part's activations are held at once, at the cost of a second forward pass. The gradient
    is that of the whole batch, even for a loss that compares examples. Dropout draws different
    masks, and batch statistics that are not frozen are computed on each part.

    Args:
        backbone: Any Flax module that an algorithm takes.
        count: The number of parts. It must divide the examples in a batch, over all domains.

    Returns:
        A module with the same parameters, so that either can load the other's checkpoints.

    Example:
        >>> backbone = idag_jax.backbones.in_micro_batches(idag_jax.backbones.MLP((8,)), 4)
        >>> algorithm = idag_jax.erm(backbone, task=idag_jax.Classification(2))
        >>> int(idag_jax.fit(algorithm, [batch]).state.step)
        1
    """
    if count < 1:
        raise ValueError(f"There must be at least one micro-batch, not {count}.")
    return _InMicroBatches(linen_backbone(backbone), count)
