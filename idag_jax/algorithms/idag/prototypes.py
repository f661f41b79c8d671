"""iDAG's two banks of class prototypes (Algorithm 1, lines 8-9)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from idag_jax.core.collectives import gather
from idag_jax.core.contract import Batch
from idag_jax.core.meshes import on_any_mesh
from idag_jax.core.numerics import normalize
from idag_jax.core.tasks import Classification, Task

Labels = Int[Array, "batch domain"]
RowMask = Bool[Array, "batch domain"]
Members = Float[Array, "batch domain classes"]
"""1 where an example belongs to a class. A masked example belongs to none."""


class Prototypes(NamedTuple):
    """Holds a moving average of each class's features, as a unit vector.

    A class that has not been seen yet has a zero vector, and is in no loss.

    Attributes:
        in_domain: The paper's ν, [domains, classes, features], of the raw features.
        cross_domain: The paper's μ, [classes, features], of the masked features.

    Example:
        The class whose prototype is nearest to each example:

        >>> z, y = batch["x"], batch["y"]
        >>> prototypes = idag_jax.update_prototypes(idag_jax.init_prototypes(2, 2, 5), z, z, y)
        >>> (z @ prototypes.cross_domain.T).argmax(-1).shape
        (8, 2)
    """

    in_domain: Float[Array, "domain classes features"]
    cross_domain: Float[Array, "classes features"]


def init_prototypes(
    domains: int, classes: int, features: int, dtype: DTypeLike = jnp.float32
) -> Prototypes:
    """Builds empty prototypes, for `update_prototypes` to fill.

    Args:
        domains: The number of training domains.
        classes: The number of classes.
        features: The number of features.
        dtype: The features' type.

    Returns:
        `Prototypes` that are all zero.

    Example:
        >>> jax.tree.map(jnp.shape, idag_jax.init_prototypes(3, 7, 512))
        Prototypes(in_domain=(3, 7, 512), cross_domain=(7, 512))
    """
    return Prototypes(
        jnp.zeros((domains, classes, features), dtype), jnp.zeros((classes, features), dtype)
    )


def is_seen(bank: Float[Array, "*cells features"]) -> Bool[Array, "*cells"]:
    return jnp.any(bank != 0, axis=-1)


def class_members(features: Array, labels: Labels, mask: RowMask | None, classes: int) -> Members:
    """Turns labels into indicators, having checked them against the features."""
    if features.ndim != 3 or jnp.shape(labels) != features.shape[:2]:
        raise ValueError(
            "The features must be [batch, domain, features] and the labels [batch, domain], not "
            f"{features.shape} and {jnp.shape(labels)}. With one domain, add the axis: z[:, None]."
        )
    members = jax.nn.one_hot(labels, classes, dtype=features.dtype)
    return members if mask is None else members * mask[..., None]


def _moved(bank: Array, total: Array, count: Array, momentum: ScalarLike) -> Array:
    """Updates a bank from each class's total and count of unit features."""
    count = count[..., None]
    kept = momentum**count
    moved = normalize(kept * bank + (1 - kept) * total / jnp.maximum(count, 1))
    return jnp.where(count > 0, moved, bank)


@on_any_mesh
def update_prototypes(
    prototypes: Prototypes,
    features: Float[Array, "batch domain features"],
    masked_features: Float[Array, "batch domain features"],
    labels: Labels,
    *,
    mask: RowMask | None = None,
    momentum: ScalarLike = 0.99,
    axis_name: str | None = None,
) -> Prototypes:
    """Moves each prototype toward the mean of its class's features in the batch (lines 8-9).

    Computes `p ← normalize(γⁿ p + (1 − γⁿ) m)`, where m is the mean of the class's n features, each
    scaled to unit length. That is as far as n of the paper's per-example updates would move it, but
    the order of the examples does not matter. An absent class is untouched, and no gradient flows.

    Args:
        prototypes: From `init_prototypes`, or from the last step.
        features: The network's features z, [batch, domain, features].
        masked_features: `z ∘ mask`, as a `DagLayer` gives it.
        labels: Integers from 0, [batch, domain].
        mask: [batch, domain], False for rows that are padding.
        momentum: γ, the share of a prototype that each example leaves in place.
        axis_name: The mapped axis under `pmap` or `shard_map`. All devices' rows then count.

    Returns:
        The next `Prototypes`.

    Example:
        >>> z, y = jnp.array([[[3.0, 4.0]]]), jnp.array([[1]])
        >>> prototypes = idag_jax.update_prototypes(idag_jax.init_prototypes(1, 2, 2), z, z, y)
        >>> [round(value, 3) for value in prototypes.cross_domain[1].tolist()]
        [0.6, 0.8]
    """
    unit = jax.lax.stop_gradient((normalize(features), normalize(masked_features)))
    members = class_members(features, labels, mask, len(prototypes.cross_domain))
    (raw, masked), members = gather((unit, members), axis_name)
    by_domain = jnp.einsum("bdc,bdf->dcf", members, raw)
    pooled = jnp.einsum("bdc,bdf->cf", members, masked)
    return Prototypes(
        _moved(prototypes.in_domain, by_domain, members.sum(0), momentum),
        _moved(prototypes.cross_domain, pooled, members.sum((0, 1)), momentum),
    )


def num_prototypes(task: Task, regression_bins: int) -> int:
    return task.num_classes if isinstance(task, Classification) else regression_bins


def prototype_labels(task: Task, batch: Batch, classes: int) -> Labels:
    """Returns the classes or, for a regression, each target's quantile bin within the batch."""
    y, mask = batch["y"], batch["mask"]
    if isinstance(task, Classification):
        return y
    y = y.reshape(mask.shape)
    ordered = jnp.sort(jnp.where(mask, y, jnp.inf).ravel())
    return jnp.searchsorted(ordered, y) * classes // jnp.maximum(mask.sum(), 1)
