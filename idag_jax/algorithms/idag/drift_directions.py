"""Finds the directions in which class prototypes move between domains. NumPy, in float64.

Everything happens in whitened coordinates, where sampling noise has variance 1 in every direction
and the known size of that noise tells what stands out. docs/methods.md gives the reasoning.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_ROWS_TO_A_DIRECTION = 5  # With fewer, the covariance's small eigenvalues are noise.
_PRIOR_POWERS = (-1, -0.5, 0, 0.5, 1, 1.5, 2)
_PRIOR_SIZES = np.logspace(-3, 7, 60)
_LARGEST_NOISE_SHARE = 0.8


class ClassMoments(NamedTuple):
    """Holds sums over examples, which add up across batches and hosts."""

    counts: Floats
    """[domain, class]"""
    totals: Floats
    """[domain, class, feature]"""
    products: Floats
    """[feature, feature]"""

    @property
    def means(self) -> Floats:
        return self.totals / np.maximum(self.counts, 1)[..., None]

    @property
    def within(self) -> Floats:
        """The covariance about each cell's own mean."""
        explained = np.tensordot(self.totals, self.means, ((0, 1), (0, 1)))
        return (self.products - explained) / max(self.counts.sum() - np.sum(self.counts > 0), 1)


class Cleaning(NamedTuple):
    """Removes the drifting directions from x and whitens it, as ``(x − centre) @ matrix``.

    Unwhitened, the causes that remain can be too faint for a network to learn from.
    """

    centre: Floats
    matrix: Floats
    loadings: Floats
    """How far the removed directions move each feature."""


def no_cleaning(width: int) -> Cleaning:
    return Cleaning(np.zeros(width), np.eye(width), np.zeros(width))


class Drift(NamedTuple):
    """Holds the number of drifting directions, and the maps that remove them."""

    directions: int
    cleaning: Cleaning
    """With no `directions`, the identity."""
    stable: Floats
    """[feature, class]: the directions that tell the classes apart and do not drift."""
    undecided: int = 0
    """Directions that drift, but that were kept because a change of style would look the same."""


def _trust(moves: Floats, freedom: int, variances: Floats) -> Floats:
    """Estimates the share of each coordinate's movement that is real, by empirical Bayes.

    The prior lets real movement grow as a power of the coordinate's variance. In a network's
    features it lies in the few large ones, and the hundreds of small ones would only add noise.
    """
    shapes = (variances / variances[-1]) ** np.array(_PRIOR_POWERS)[:, None]
    signal = _PRIOR_SIZES[:, None, None] * shapes / shapes.max(axis=1, keepdims=True)
    signal = signal.reshape(-1, len(variances))
    energy = np.sum(moves**2, axis=0) / freedom
    best = signal[np.argmin(np.sum(np.log1p(signal) + energy / (1 + signal), axis=1))]
    return best / (1 + best)


def _above_noise(
    moves: Floats, freedom: int, trust: Floats, margin: float
) -> tuple[Floats, Floats]:
    """Returns the singular values and right vectors that are too large to be noise."""
    _, sizes, directions = np.linalg.svd(moves, full_matrices=False)
    real = sizes > np.sqrt(trust.sum()) + (np.sqrt(freedom) + margin) * np.sqrt(trust.max())
    return sizes[real], directions[real].T


def _two_way(means: Floats, counts: Floats) -> tuple[Floats, Floats, int]:
    """Fits mean = domain's shift + class's contrast.

    Returns the contrasts, the residuals, and the residuals' degrees of freedom.
    """
    domains, classes = counts.shape
    design = np.hstack([np.eye(domains).repeat(classes, 0), np.tile(np.eye(classes), (domains, 1))])
    weights = np.sqrt(counts).reshape(-1, 1)
    weighted = means.reshape(len(design), -1) * weights
    effects, _, rank, _ = np.linalg.lstsq(design * weights, weighted)
    present = counts.sum(0)[:, None] > 0
    contrasts = (effects[domains:] - effects[domains:].mean(0, where=present)) * present
    return contrasts, weighted - design * weights @ effects, int(np.sum(counts > 0) - rank)


def _is_an_effect(moves: Floats, contrasts: Floats, counts: Floats, least_ratio: float) -> bool:
    """Tests whether the drift looks like a shortcut whose strength varies between domains.

    It does if each domain just rescales the classes' contrast there, or if that contrast dwarfs the
    drift, so that a model would lean on it. A change of style is seldom either.
    """
    moves, own = moves.reshape(*counts.shape, -1), np.sqrt(counts)[..., None] * contrasts
    sizes = np.maximum(np.sum(own**2, axis=(1, 2)), 1e-300)
    rescaling = np.sum(np.sum(moves * own, axis=(1, 2)) ** 2 / sizes)
    share, ratio = rescaling / np.sum(moves**2), sizes.sum() / np.sum(moves**2)
    # Where each style shows the classes in directions of its own, the drift is partly a rescaling
    # too, but the contrast that the domains share is weaker than the drift.
    return bool(share > 0.95 or (share > 0.6 and ratio > 1.5) or ratio > least_ratio)


def find_drift(moments: ClassMoments, margin: float, least_ratio: float) -> Drift:
    """Finds the directions in which the class means move by more than sampling noise."""
    counts, width = moments.counts, len(moments.products)
    nothing = Drift(0, no_cleaning(width), np.zeros((width, counts.shape[1])))
    if not np.isfinite(moments.products).all():
        return nothing
    variances, axes = np.linalg.eigh(moments.within)
    kept = min(np.sum(variances > 1e-6 * variances[-1]), int(counts.sum()) // _ROWS_TO_A_DIRECTION)
    if kept < 2 or variances[-1] <= 0:
        return nothing
    variances, axes = variances[-kept:], axes[:, -kept:]
    means = moments.means @ axes / np.sqrt(variances)
    contrasts, moves, freedom = _two_way(means, counts)
    if freedom < 1:
        return nothing

    trust = _trust(moves, freedom, variances)
    means, contrasts, moves = (each * np.sqrt(trust) for each in (means, contrasts, moves))
    _, drifting = _above_noise(moves, freedom, trust, margin)
    if not drifting.size:
        return nothing
    if not _is_an_effect(moves @ drifting, contrasts @ drifting, counts, least_ratio):
        return nothing._replace(undecided=drifting.shape[1])

    # Once effects are known to be there, whatever moves a prototype goes, shared shifts included.
    pooled = np.sum(means * counts[..., None], axis=0) / np.maximum(counts.sum(0), 1)[:, None]
    moves = ((means - pooled) * np.sqrt(counts)[..., None]).reshape(-1, kept)
    sizes, drifting = _above_noise(
        moves, int(np.sum(counts > 0) - counts.any(0).sum()), trust, margin
    )
    if not 0 < len(sizes) < kept:
        return nothing
    # The directions are estimates, so a plain projection would leave some of the effect in. This
    # is the errors-in-variables correction: it takes out the share that noise is expected to hide.
    hidden = np.clip((trust.sum() - len(sizes)) / sizes**2, 0, _LARGEST_NOISE_SHARE)
    stable = contrasts.T - drifting @ (contrasts @ drifting / (1 - hidden)).T
    # With more classes than directions remain, `stable` would span the drifting ones as well.
    basis, lengths, _ = np.linalg.svd(stable, full_matrices=False)
    basis = basis[:, lengths > 1e-6 * lengths[0]][:, : kept - len(sizes)]
    drifting = drifting - basis @ (basis.T @ drifting)

    read, write = axes * np.sqrt(trust / variances), axes * np.sqrt(variances / trust)
    rest = np.eye(kept) - drifting @ np.linalg.pinv(drifting)
    cleaning = Cleaning(
        centre=moments.totals.sum((0, 1)) / counts.sum(),
        matrix=read @ rest @ axes.T / np.sqrt(trust.max()),
        loadings=np.linalg.norm(write @ drifting * sizes, axis=1),
    )
    return Drift(len(sizes), cleaning, read @ stable)
