"""Sums of products of features and label, which add up across batches and hosts.

A domain's own covariance of 4,096 features would be large and noisy. So a first pass finds the
strongest principal directions, and a second sums each domain's products in those alone.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import NDArray

Floats = NDArray[np.floating]

FOLDS = 8
"""Each domain's rows are summed in this many folds, whose disagreement measures sampling noise."""

_MAX_DIRECTIONS, _MIN_DIRECTIONS = 128, 16
_MAX_PRODUCTS = 2**21  # In a batch's sums. With many domains, fewer directions are compared.
_ROWS_PER_DIRECTION = 20
_LABEL_WEIGHT = 20.0  # How much more a feature that follows the label counts in the basis.
_MAX_COMMON = 0.1  # The share of rows with a common input, past which all count as common.
_ROUNDING = 1e-6  # Products are summed in float32, so any smaller share of a variance is zero.


class Moments(NamedTuple):
    """Sums of products over rows. A constant 1 follows the features, to give counts and totals.

    The label is a class's indicators, or one number. Any leading axes are groups of rows.

    Attributes:
        squares: [..., features + 1, features + 1]
        with_label: [..., features + 1, labels]
        label_squares: [..., labels]. Two indicators' product is zero, so the diagonal is enough.
    """

    squares: Any
    with_label: Any
    label_squares: Any

    @property
    def counts(self) -> Any:
        return self.squares[..., -1, -1]

    @property
    def means(self) -> Floats:
        """The mean of (features, label), [..., features + labels]."""
        totals = np.concatenate([self.squares[..., -1, :-1], self.with_label[..., -1, :]], -1)
        return totals / np.maximum(self.counts, 1)[..., None]

    def total(self, axis: int | tuple[int, ...]) -> "Moments":
        """Adds up the groups along some leading axes."""
        return Moments(*(part.sum(axis) for part in self))

    def select(self, index: Any) -> "Moments":
        """Indexes the leading axes."""
        return Moments(*(part[index] for part in self))

    def scatter(self, centre: Floats | None = None) -> Floats:
        """Sums the products of (features, label) about `centre`, by default each group's mean."""
        cross = self.with_label[..., :-1, :]
        label = self.label_squares[..., None] * np.eye(cross.shape[-1])
        products = np.block([[self.squares[..., :-1, :-1], cross], [cross.mT, label]])
        means, counts = self.means, self.counts[..., None]
        products -= (counts * means)[..., :, None] * means[..., None, :]
        if centre is not None:
            products += (counts * (means - centre))[..., :, None] * (means - centre)[..., None, :]
        return products


def sum_moments(values: Any, label: Any, included: Any) -> Moments:
    """Sums the `included` rows of [rows, features] and [rows, labels], in JAX or NumPy."""
    xp = values.__array_namespace__()
    ones = xp.ones((len(values), 1), dtype=values.dtype)
    values = xp.where(included[:, None], xp.concat([values, ones], axis=1), 0)
    label = xp.where(included[:, None], label, 0)
    with jax.default_matmul_precision("highest"):
        return Moments(values.T @ values, values.T @ label, (label * label).sum(0))


def grouped_moments(values: Floats, label: Floats, group: Any, groups: int) -> Moments:
    """Sums each group's rows on the host, in float64. `group` is each row's, from 0."""
    order = np.argsort(group, kind="stable")
    parts = (
        sum_moments(values[rows].astype(float), label[rows].astype(float), np.ones(len(rows), bool))
        for rows in np.split(order, np.cumsum(np.bincount(group, minlength=groups))[:-1])
    )
    return Moments(*map(np.stack, zip(*parts, strict=True)))


def label_columns(y: NDArray[Any]) -> Floats:
    """Returns the indicators of integer classes, or a float target as one column."""
    return y.reshape(-1, 1) if y.dtype.kind == "f" else np.eye(y.max() + 1, dtype="f")[y]


def assign_folds_by_hash(x: Any, y: Any, mask: Any = True) -> Int[Array, " rows"]:
    """Assigns each row of a pytree of [rows, ...] to a fold, by a hash of its bits.

    So a row's fold does not depend on its batch or its host, and a repeated row is no new evidence.
    But an input that occurs with several labels is a common value, as among a few discrete columns,
    and not a repeat. Such rows are assigned by position, as are all rows if over a tenth are such.
    """

    def mix(words: Array) -> Array:
        words = (words ^ words >> 16) * jnp.uint32(0x7FEB352D)
        words = (words ^ words >> 15) * jnp.uint32(0x846CA68B)
        return words ^ words >> 16

    def hashed(leaf: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(leaf.reshape(len(leaf), -1).astype("f"), jnp.uint32)
        return mix(bits + mix(jnp.arange(bits.shape[1], dtype=jnp.uint32))).sum(1, jnp.uint32)

    keys, labels = sum(map(hashed, jax.tree.leaves(x)), jnp.uint32(0)), hashed(y)
    group = jnp.where(mask, jnp.searchsorted(jnp.sort(keys), keys), len(y))
    low, high = (f(labels, group, len(y) + 1) for f in (jax.ops.segment_min, jax.ops.segment_max))
    is_common = (low != high)[group] & mask
    is_common |= is_common.sum() > _MAX_COMMON * jnp.sum(group < len(y))
    keys = jnp.where(is_common, jnp.arange(len(y), dtype=jnp.uint32), keys)
    return (mix(keys) % FOLDS).astype(jnp.int32)


class Basis(NamedTuple):
    """The coordinates `(x − centre) @ axes` in which the domains are compared.

    Attributes:
        centre: [features]
        axes: [features, directions]. A direction that is not in use is zero.
    """

    centre: Any
    axes: Any


def empty_basis(width: int, domains: int) -> Basis:
    """Returns a basis of zeros, for the first pass."""
    affordable = max(math.isqrt(_MAX_PRODUCTS // domains // FOLDS), _MIN_DIRECTIONS)
    return Basis(np.zeros(width), np.zeros((width, min(width, affordable, _MAX_DIRECTIONS))))


def principal_basis(pooled: Moments, first: Basis) -> Basis:
    """Finds the directions of largest variance, from the moments of a pass in the `first` basis.

    Features that follow the label count for more. If all fit the basis, units do not matter.
    """
    centre = np.asarray(first.centre, float)
    width, rows = len(centre), max(float(pooled.counts), 1)
    scatter = np.nan_to_num(pooled.scatter() / rows, posinf=0, neginf=0)
    covariance = scatter[:width, :width]
    axes = np.zeros(first.axes.shape)
    limit = min(axes.shape[1], int(rows) // _ROWS_PER_DIRECTION)
    variances = np.diag(covariance)
    varies = variances > _ROUNDING * np.diag(pooled.squares)[:width] / rows
    scales = varies / np.sqrt(np.where(varies & (varies.sum() <= limit), variances, 1))
    explained = np.sum((scatter[:width, width:] @ whitening(scatter[width:, width:])) ** 2, 1)
    scales *= np.sqrt(1 + _LABEL_WEIGHT * explained / np.where(varies, variances, 1))
    principal = scales[:, None] * whitening(covariance * np.outer(scales, scales), limit)
    axes[:, : principal.shape[1]] = principal
    return Basis(centre + np.nan_to_num(pooled.means[:width], posinf=0, neginf=0), axes)


def whitening(covariance: Floats, limit: int | None = None) -> Floats:
    """Returns [n, rank]: the principal axes, scaled to variance 1. It keeps at most `limit`."""
    variances, axes = np.linalg.eigh(covariance)
    kept = np.flatnonzero(variances > _ROUNDING * variances.max(initial=0))[::-1][:limit]
    return axes[:, kept] / np.sqrt(variances[kept])


class Sums(NamedTuple):
    """The sufficient statistics of the test for the label's children.

    Attributes:
        pooled: The moments of `x − centre`, over all rows.
        by_fold: Those of the basis's coordinates, with leading axes [domain, fold].
    """

    pooled: Moments
    by_fold: Moments


def sum_batch(
    basis: Basis,
    features: Float[Array, "batch domain features"],
    label: Float[Array, "batch domain labels"],
    mask: Bool[Array, "batch domain"],
    fold: Int[Array, "batch domain"],
) -> Sums:
    """Returns one batch's `Sums`, on the device."""
    centred = features - basis.centre
    coordinates = jnp.matmul(centred, basis.axes, precision="highest")
    in_fold = mask[..., None] & (fold[..., None] == jnp.arange(FOLDS))
    by_fold = jax.vmap(jax.vmap(sum_moments, (None, None, 1)), 1)(coordinates, label, in_fold)
    flat = (jax.lax.collapse(array, 0, 2) for array in (centred, label, mask))
    return Sums(sum_moments(*flat), by_fold)


def sum_rows(x: Floats, y: NDArray[Any], domain: NDArray[np.integer]) -> tuple[Basis, Sums]:
    """Returns the basis and the sums of rows in memory. `domain` is each row's, from 0."""
    label, centre, domains = label_columns(y), x.mean(0, dtype=float), int(domain.max()) + 1
    centred = x - centre.astype(x.dtype)
    pooled = sum_moments(centred, label.astype(x.dtype), np.ones(len(x), bool))
    pooled = Moments(*(part.astype(float) for part in pooled))
    basis = principal_basis(pooled, empty_basis(len(centre), domains)._replace(centre=centre))
    group = domain * FOLDS + np.asarray(jax.jit(assign_folds_by_hash)(x, y))
    parts = grouped_moments(centred @ basis.axes.astype(x.dtype), label, group, domains * FOLDS)
    by_fold = Moments(*(part.reshape(domains, FOLDS, *part.shape[1:]) for part in parts))
    return basis, Sums(pooled, by_fold)
