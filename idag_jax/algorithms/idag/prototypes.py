"""iDAG's two banks of class prototypes (Algorithm 1, lines 8-9), and the label as a node."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from idag_jax.core.contract import Batch
from idag_jax.core.numerics import normalize
from idag_jax.core.tasks import Classification, Task

Members = Float[Array, "batch domain classes"]
"""1 where an example belongs to a class. A masked example belongs to none."""


class Prototypes(NamedTuple):
    """Holds a unit vector for each class, or zero for a class not yet seen."""

    in_domain: Float[Array, "domain classes features"]
    """The paper's ν, of the raw features."""
    cross_domain: Float[Array, "classes features"]
    """The paper's μ, of the masked features."""


def init_prototypes(domains: int, classes: int, features: int, dtype: DTypeLike) -> Prototypes:
    return Prototypes(
        jnp.zeros((domains, classes, features), dtype), jnp.zeros((classes, features), dtype)
    )


def is_seen(bank: Float[Array, "*cells features"]) -> Bool[Array, "*cells"]:
    return jnp.any(bank != 0, axis=-1)


def _moved(bank: Array, total: Array, count: Array, momentum: ScalarLike) -> Array:
    count = count[..., None]
    kept = momentum**count
    moved = normalize(kept * bank + (1 - kept) * total / jnp.maximum(count, 1))
    return jnp.where(count > 0, moved, bank)


def update_prototypes(
    prototypes: Prototypes,
    features: Float[Array, "batch domain features"],
    masked_features: Float[Array, "batch domain features"],
    members: Members,
    momentum: ScalarLike,
) -> Prototypes:
    """Moves each prototype toward the mean m of its class's n unit features in the batch.

    Computes ``p ← normalize(γⁿ p + (1 − γⁿ) m)``.

    A prototype moves as far as n of the paper's per-example updates would move it, but the order of
    the examples does not matter. An absent class is untouched, and no gradient flows through.
    """
    features, masked_features = jax.lax.stop_gradient((features, masked_features))
    by_domain = jnp.einsum("bdc,bdf->dcf", members, features)
    pooled = jnp.einsum("bdc,bdf->cf", members, masked_features)
    return Prototypes(
        _moved(prototypes.in_domain, by_domain, members.sum(0), momentum),
        _moved(prototypes.cross_domain, pooled, members.sum((0, 1)), momentum),
    )


def class_mean_code(
    in_domain: Float[Array, "domain classes features"],
) -> Float[Array, "classes features"]:
    """Encodes the label, for each feature, as that feature's standardised class mean.

    One edge weight can then say "this feature is a function of the label" for any number of
    classes, in any order. With two classes the code is ±1.
    """
    domains = is_seen(in_domain).sum(0)[:, None]
    classes = jnp.maximum(jnp.sum(domains > 0), 1)
    means = in_domain.sum(0) / jnp.maximum(domains, 1)
    centred = jnp.where(domains > 0, means - means.sum(0) / classes, 0)
    spread = jnp.sqrt(jnp.square(centred).sum(0) / classes)
    return centred / jnp.maximum(spread, 1e-6)


def _rank_bins(
    y: Float[Array, "batch domain"], mask: Bool[Array, "batch domain"], bins: int
) -> Int[Array, "batch domain"]:
    """Assigns each regression target to its quantile bin within the batch."""
    ordered = jnp.sort(jnp.where(mask, y, jnp.inf).ravel())
    return jnp.searchsorted(ordered, y) * bins // jnp.maximum(mask.sum(), 1)


def num_prototypes(task: Task, regression_bins: int) -> int:
    return task.num_classes if isinstance(task, Classification) else regression_bins


def class_members(task: Task, batch: Batch, classes: int, dtype: DTypeLike) -> Members:
    labels, mask = batch["y"], batch["mask"]
    if not isinstance(task, Classification):
        labels = _rank_bins(labels.reshape(mask.shape), mask, classes)
    return jax.nn.one_hot(labels, classes, dtype=dtype) * mask[..., None]
