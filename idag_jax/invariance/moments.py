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
"""Each domain's rows are summed in so many parts, whose disagreement measures sampling noise."""

_MOST_DIRECTIONS, _LEAST_DIRECTIONS = 128, 16
_MOST_PRODUCTS = 2**21  # In a batch's sums. With many domains, fewer directions are compared.
_ROWS_TO_A_DIRECTION = 20
_PREFERENCE = 20.0
_MOST_COMMON = 0.1  # Of a batch's rows. Past that, those that have one label are common too.
_ROUNDING = 1e-6  # Products are summed in float32, so any smaller share of a variance is zero.


class Moments(NamedTuple):
    """Holds sums over rows. A constant 1 follows the features, so counts and totals are in them.

    The label is a class's indicators, or one number. Any leading axes are groups of rows.
    """

    squares: Any
    """[..., features + 1, features + 1]"""
    with_label: Any
    """[..., features + 1, labels]"""
    label_squares: Any
    """[..., labels]. Two indicators' product is zero, so the diagonal says all."""

    @property
    def counts(self) -> Any:
        return self.squares[..., -1, -1]

    @property
    def means(self) -> Floats:
        """The mean of (features, label), [..., features + labels]."""
        totals = np.concatenate([self.squares[..., -1, :-1], self.with_label[..., -1, :]], -1)
        return totals / np.maximum(self.counts, 1)[..., None]

    def total(self, axis: int | tuple[int, ...]) -> "Moments":
        return Moments(*(part.sum(axis) for part in self))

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
    values, label = (
        xp.where(included[:, None], each, 0) for each in (xp.concat([values, ones], axis=1), label)
    )
    with jax.default_matmul_precision("highest"):
        return Moments(values.T @ values, values.T @ label, (label * label).sum(0))


def grouped_moments(values: Floats, label: Floats, group: Any, groups: int) -> Moments:
    """Sums each group's rows on the host, in float64. `group` numbers each row's, from 0."""
    order = np.argsort(group, kind="stable")
    parts = (
        sum_moments(values[rows].astype(float), label[rows].astype(float), np.ones(len(rows), bool))
        for rows in np.split(order, np.cumsum(np.bincount(group, minlength=groups))[:-1])
    )
    return Moments(*map(np.stack, zip(*parts, strict=True)))


def label_columns(y: NDArray[Any]) -> Floats:
    """Gives the indicators of integer classes, or a float target as one column."""
    return y.reshape(-1, 1) if y.dtype.kind == "f" else np.eye(y.max() + 1, dtype="f")[y]


def fold_of(x: Any, y: Any, mask: Any = True) -> Int[Array, " rows"]:
    """Assigns each row of a pytree of [rows, ...] to a fold, by a hash of its bits.

    So a row's fold does not depend on its batch or its host, and a repeated row is no new evidence.
    But inputs that occur with several labels are a common value, as among a few discrete columns,
    and no repeat. Those rows are dealt by their places, as are all rows if over a tenth are such.
    """

    def mixed(words: Array) -> Array:
        words = (words ^ words >> 16) * jnp.uint32(0x7FEB352D)
        words = (words ^ words >> 15) * jnp.uint32(0x846CA68B)
        return words ^ words >> 16

    def hashed(leaf: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(leaf.reshape(len(leaf), -1).astype("f"), jnp.uint32)
        return mixed(bits + mixed(jnp.arange(bits.shape[1], dtype=jnp.uint32))).sum(1, jnp.uint32)

    keys, labels = sum(map(hashed, jax.tree.leaves(x)), jnp.uint32(0)), hashed(y)
    group = jnp.where(mask, jnp.searchsorted(jnp.sort(keys), keys), len(y))
    least, most = (f(labels, group, len(y) + 1) for f in (jax.ops.segment_min, jax.ops.segment_max))
    is_common = (least != most)[group] & mask
    is_common |= is_common.sum() > _MOST_COMMON * jnp.sum(group < len(y))
    keys = jnp.where(is_common, jnp.arange(len(y), dtype=jnp.uint32), keys)
    return (mixed(keys) % FOLDS).astype(jnp.int32)


class Basis(NamedTuple):
    """Holds the coordinates `(x − centre) @ axes` in which the domains are compared."""

    centre: Any
    """[features]"""
    axes: Any
    """[features, directions]. A direction that is not in use is zero."""


def empty_basis(width: int, domains: int) -> Basis:
    """Gives the basis of the first pass."""
    fitting = max(math.isqrt(_MOST_PRODUCTS // domains // FOLDS), _LEAST_DIRECTIONS)
    return Basis(np.zeros(width), np.zeros((width, min(width, fitting, _MOST_DIRECTIONS))))


def principal_basis(pooled: Moments, first: Basis) -> Basis:
    """Finds the directions of largest variance, from the moments of a pass in the `first` basis.

    Features that follow the label count for more. Where all fit, their units do not matter.
    """
    centre = np.asarray(first.centre, float)
    width, rows = len(centre), max(float(pooled.counts), 1)
    scatter = np.nan_to_num(pooled.scatter() / rows, posinf=0, neginf=0)
    covariance = scatter[:width, :width]
    axes = np.zeros(first.axes.shape)
    most = min(axes.shape[1], int(rows) // _ROWS_TO_A_DIRECTION)
    variances = np.diag(covariance)
    varies = variances > _ROUNDING * np.diag(pooled.squares)[:width] / rows
    scales = varies / np.sqrt(np.where(varies & (varies.sum() <= most), variances, 1))
    explained = np.sum((scatter[:width, width:] @ whitening(scatter[width:, width:])) ** 2, 1)
    scales *= np.sqrt(1 + _PREFERENCE * explained / np.where(varies, variances, 1))
    found = scales[:, None] * whitening(covariance * np.outer(scales, scales), most)
    axes[:, : found.shape[1]] = found
    return Basis(centre + np.nan_to_num(pooled.means[:width], posinf=0, neginf=0), axes)


def whitening(covariance: Floats, most: int | None = None) -> Floats:
    """Gives [n, rank] directions that are uncorrelated and have variance 1: the `most` largest."""
    variances, axes = np.linalg.eigh(covariance)
    real = np.flatnonzero(variances > _ROUNDING * variances.max(initial=0))[::-1][:most]
    return axes[:, real] / np.sqrt(variances[real])


class Sums(NamedTuple):
    """Holds all that the test for the label's children reads."""

    pooled: Moments
    """Of `x − centre`, over all rows."""
    by_fold: Moments
    """Of the basis's coordinates, with leading axes [domain, fold]."""


def sum_batch(
    basis: Basis,
    features: Float[Array, "batch domain features"],
    label: Float[Array, "batch domain labels"],
    mask: Bool[Array, "batch domain"],
    fold: Int[Array, "batch domain"],
) -> Sums:
    """Sums one batch, on the device."""
    centred = features - basis.centre
    coordinates = jnp.matmul(centred, basis.axes, precision="highest")
    in_fold = mask[..., None] & (fold[..., None] == jnp.arange(FOLDS))
    by_fold = jax.vmap(jax.vmap(sum_moments, (None, None, 1)), 1)(coordinates, label, in_fold)
    flat = (jax.lax.collapse(each, 0, 2) for each in (centred, label, mask))
    return Sums(sum_moments(*flat), by_fold)


def sum_rows(x: Floats, y: NDArray[Any], domain: NDArray[np.integer]) -> tuple[Basis, Sums]:
    """Makes both passes over rows in memory. `domain` numbers each row's, from 0."""
    label, centre, domains = label_columns(y), x.mean(0, dtype=float), int(domain.max()) + 1
    centred = x - centre.astype(x.dtype)
    pooled = sum_moments(centred, label.astype(x.dtype), np.ones(len(x), bool))
    pooled = Moments(*(part.astype(float) for part in pooled))
    basis = principal_basis(pooled, empty_basis(len(centre), domains)._replace(centre=centre))
    group = domain * FOLDS + np.asarray(jax.jit(fold_of)(x, y))
    parts = grouped_moments(centred @ basis.axes.astype(x.dtype), label, group, domains * FOLDS)
    by_fold = Moments(*(part.reshape(domains, FOLDS, *part.shape[1:]) for part in parts))
    return basis, Sums(pooled, by_fold)
