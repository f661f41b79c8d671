"""The test for the label's children: directions whose link to the label differs between domains.

The graph is what all domains have in common, and a child has a coefficient and a noise of its own
in each (iDAG Eq. 17-19, Theorem 1). docs/shortcuts.md gives the reasoning and the limits.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from idag_jax.invariance.directions import Candidate
from idag_jax.invariance.moments import Basis, Floats, Sums, sum_rows
from idag_jax.invariance.refinement import leak_corrected, refined, split_space
from idag_jax.invariance.slopes import Departures, FoldCovariances, whitened

MAX_CHILDREN = 16
CHILD_NOISE = 0.3
"""The noise to add to a child before a model conditions on it, as a share of its own. A child is an
estimate with a trace of the causes in it, and would otherwise explain those away too."""

_MIN_ROWS = 10  # A smaller domain is left out.
_CANDIDATES = (
    3  # Directions tried in each round. A change of style may vary more than a child does.
)
_MIN_SIGNAL = 0.02
_COLUMN_LOADING = 0.95  # A child with this correlation to one feature is that feature.


class Thresholds(NamedTuple):
    """The evidence that the test for the label's children requires.

    Attributes:
        noise_margin: A direction's slopes must vary this many times as much as by sampling alone.
        least_variation: The least variance of its slopes between domains. A slope is in deviations
            of the direction's noise, for one deviation of the label.

    Example:
        >>> x, y, _ = idag_bench.synthetic.flipping_effects([1.0, 3.0], 1000, rng, classes=2)
        >>> rows = x.reshape(2000, -1), y.ravel(), np.tile([0, 1], 1000)
        >>> find_children(*rows).count, find_children(*rows, Thresholds(least_variation=9)).count
        (1, 0)
    """

    noise_margin: float = 2.0
    least_variation: float = 0.01


class Children(NamedTuple):
    """The label's children, as directions in the features.

    Attributes:
        centre: [features]. The children's values are `(x − centre) @ read`.
        read: [features, children]. Given the label, each child has a variance of about 1.
        write: [features, children]: how far one unit of a child moves each feature.
        loadings: [features, children]: each feature's correlation with a child, given the label.
        strengths: [domains, children]: how far one deviation of the label moves a child, in
            deviations of its noise. A negative one is reversed.

    Example:
        >>> x, y, _ = idag_bench.synthetic.flipping_effects([1.0, 3.0], 1000, rng, classes=2)
        >>> children = find_children(x.reshape(2000, -1), y.ravel(), np.tile([0, 1], 1000))
        >>> bool(np.allclose(children.values(children.removed(x)), 0))
        True
    """

    centre: Any
    read: Any
    write: Any
    loadings: Any
    strengths: Any

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of children. In a `State` they come first, and are followed by zeros."""
        return int(np.any(np.asarray(self.read), axis=0).sum())

    def values(self, x: Any) -> Any:
        """Returns the children's values, [..., children], for features [..., features]."""
        return (x - self.centre) @ self.read

    def removed(self, x: Any) -> Any:
        """Returns the features as they would be if every child were at its mean."""
        return x - self.values(x) @ self.write.T

    def padded(self, count: int = MAX_CHILDREN) -> "Children":
        """Pads with zeros to `count` children, so that the shapes are fixed."""
        parts = (np.pad(part, [(0, 0), (0, count - part.shape[1])]) for part in self[1:])
        return Children(self.centre, *parts)


def no_children(width: int, domains: int) -> Children:
    return Children(np.zeros(width), *(np.zeros((width, 0)),) * 3, np.zeros((domains, 0)))


def _next_child(
    domains: FoldCovariances, thresholds: Thresholds, known: list[Candidate]
) -> tuple[Floats, Candidate] | None:
    """Returns the first of the directions whose slopes vary most that behaves like a child."""
    departures = Departures(domains)
    variances, directions = departures.principal_variances()
    # With few domains and classes, the null distribution has a long tail.
    null = departures.null_variance() * 0.75 * (1 + 1 / departures.values[1:, 0].size)
    limit = max(thresholds.least_variation, thresholds.noise_margin * null)
    for variance, direction in zip(variances[:_CANDIDATES], directions.T, strict=False):
        if variance > (limit / 2 if known else limit):
            candidate = Candidate(domains, departures, direction)
            extends = known and candidate.extends(known, contrasts=departures.shared.shape[1])
            if extends or (variance > limit and candidate.is_child()):
                return direction, candidate
    return None


def _rest_predicts(domains: FoldCovariances, children: Floats) -> bool:
    """Tests that the other directions predict the label too.

    If all that predicts the label varies, the domains merely differ in difficulty.
    """
    full, rest = Departures(domains), Departures(domains.along(split_space(children)[1]))
    # The children are estimates, so some of their signal is in the rest.
    noise = np.sum(rest.errors**2) / rest.values[1:, 0].size
    leaks = noise * np.sum((children.T @ full.shared) ** 2, 1)
    leaks /= np.sum((children.T @ full.values) ** 2, (0, 2))
    by_chance = rest.shared.size / domains.rows.sum() + leaks.sum()
    return bool(np.sum(rest.shared**2) > _MIN_SIGNAL + 2 * by_chance)


def _search(domains: FoldCovariances, thresholds: Thresholds) -> Floats:
    """Projects out one child after another, and returns them as [directions, children]."""
    rest: Floats = np.eye(domains.within.shape[-1])
    children, known = rest[:, :0], list[Candidate]()
    while len(known) < MAX_CHILDREN and rest.shape[1] > 1:
        if not (child := _next_child(domains.along(rest), thresholds, known)):
            break
        children, rest = split_space(np.column_stack([children, rest @ child[0]]))
        known.append(child[1])
        if known[0].is_additive:  # Otherwise what leaks from it would pass for the next child.
            children, rest = split_space(refined(domains, children, additive=True))
    if known and not known[0].is_additive:
        children = refined(domains, children, additive=False)
    return children if known and _rest_predicts(domains, children) else children[:, :0]


def children_from_sums(basis: Basis, sums: Sums, thresholds: Thresholds) -> Children:
    """Finds the children from the totals of `moments.sum_batch`, which were taken in `basis`."""
    axes, usable = np.asarray(basis.axes, float), sums.by_fold.counts.sum(1) >= _MIN_ROWS
    width = len(axes)
    if usable.sum() < 2 or not all(np.isfinite(part).all() for part in sums.pooled):
        return no_children(width, len(usable))
    domains, directions = whitened(sums.by_fold.select(usable))
    if not domains.with_label.size or not (children := _search(domains, thresholds)).size:
        return no_children(width, len(usable))

    scatter, coordinates, departures = sums.pooled.scatter(), axes @ directions, Departures(domains)
    joint = scatter / sums.pooled.counts
    cross, label = joint[:width, width:], joint[width:, width:]
    given_label = joint[:width, :width] - cross @ np.linalg.pinv(label, 1e-6, True) @ cross.T
    # The pooled covariance says how a child moves the features outside the basis. Within it, the
    # domains' own covariances do.
    read = coordinates @ children
    write = given_label @ read @ np.linalg.pinv(read.T @ given_label @ read, hermitian=True)
    candidates = [Candidate(domains, departures, direction) for direction in children.T]
    moves = leak_corrected(domains, children) if candidates[0].is_additive else children
    lift = scatter[:width, :width] @ coordinates
    write += lift @ np.linalg.solve(coordinates.T @ lift, moves - coordinates.T @ write)
    strengths = np.zeros((len(usable), len(candidates)))
    strengths[usable] = np.column_stack([candidate.strengths for candidate in candidates])
    scales = np.sqrt(np.maximum(np.diag(given_label), 0))[:, None]
    loadings = np.divide(write, scales, np.zeros_like(write), where=scales > 1e-6 * scales.max())
    return Children(np.asarray(basis.centre, float), read, write, loadings.clip(-1, 1), strengths)


def are_additive(children: Children, basis: Basis, sums: Sums) -> bool:
    """Tests whether projecting the children out leaves nothing of them.

    That is so if they are columns, or if the label adds to them. A child that is an imperfect copy
    of the label, such as a style, also changes how the other features show the classes.
    """
    if np.abs(children.loadings).max(0).min() > _COLUMN_LOADING:
        return True
    domains, directions = whitened(sums.by_fold.select(sums.by_fold.counts.sum(1) >= _MIN_ROWS))
    first = np.linalg.lstsq(np.asarray(basis.axes, float) @ directions, children.read[:, 0])[0]
    candidate = Candidate(domains, Departures(domains), first / np.linalg.norm(first))
    return candidate.within_varies < candidate.total_varies


def find_children(
    x: ArrayLike, y: ArrayLike, domain: ArrayLike, thresholds: Thresholds | None = None
) -> Children:
    """Finds the directions in the features that are effects of the label, and not its causes.

    An effect whose strength differs between the training domains may fail or reverse in the next.

    Args:
        x: The features, [rows, features].
        y: [rows]: classes as integers from 0, or a number as floats.
        domain: [rows]: each row's domain, as numbers or names.
        thresholds: The evidence to require. By default `Thresholds()`.

    Returns:
        `Children`, of which there may be none. Their `strengths` follow the domains' sorted order.

    Example:
        >>> y, domain = rng.integers(2, size=4000), np.arange(4000) % 2
        >>> shape = y ^ (rng.random(4000) < 0.25)
        >>> colour = y ^ (rng.random(4000) < np.where(domain, 0.2, 0.1))
        >>> children = find_children(np.column_stack([shape, colour]), y, domain)
        >>> np.abs(children.loadings).round().tolist()
        [[0.0], [1.0]]
    """
    x, y, numbers = np.asarray(x), np.asarray(y), np.unique(domain, return_inverse=True)[1]
    if x.ndim != 2 or not len(x) or y.shape != (len(x),) or numbers.shape != y.shape:
        raise ValueError(
            "x must be [rows, features], and y and domain [rows], not "
            f"{x.shape}, {y.shape} and {numbers.shape}."
        )
    y = y if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]
    basis, sums = sum_rows(x.astype(np.promote_types(x.dtype, "f"), copy=False), y, numbers)
    return children_from_sums(basis, sums, thresholds or Thresholds())
