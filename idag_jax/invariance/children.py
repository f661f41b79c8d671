"""The test for the label's children: directions whose link to the label differs between domains.

The graph is what all domains have in common, and a child has a coefficient and a noise of its own
in each (iDAG Eq. 17-19, Theorem 1). docs/shortcuts.md gives the reasoning and the limits.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from idag_jax.invariance.moments import Basis, Floats, Moments, Sums, sum_rows
from idag_jax.invariance.nodes import Node, describe
from idag_jax.invariance.refinement import refined, split_space, without_leak
from idag_jax.invariance.slopes import Domains, departures, whitened

MOST_CHILDREN = 16
BLUR = 0.3
"""A child is an estimate, with a trace of the causes in it. Blurred by this share of its noise, it
no longer explains those away too."""

_LEAST_ROWS = 10  # A smaller domain has no say.
_CANDIDATES = 3  # In each round. A change of style may vary more than a child does.
_LEAST_SIGNAL = 0.02
_COLUMN = 0.95  # A child with this correlation to one feature is that feature.


class Thresholds(NamedTuple):
    """Holds the evidence that the test asks for.

    Attributes:
        noise_margin: A direction's slopes must vary this many times as much as chance makes any.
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
    """Holds the label's children, as directions in the features.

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
        """Maps [..., features] to [..., children]."""
        return (x - self.centre) @ self.read

    def removed(self, x: Any) -> Any:
        """Gives the features as they would be if every child were at its mean."""
        return x - self.values(x) @ self.write.T

    def padded(self, count: int = MOST_CHILDREN) -> "Children":
        """Appends zeros, so that the shapes do not depend on what was found."""
        parts = (np.pad(part, [(0, 0), (0, count - part.shape[1])]) for part in self[1:])
        return Children(self.centre, *parts)


def no_children(width: int, domains: int) -> Children:
    return Children(np.zeros(width), *(np.zeros((width, 0)),) * 3, np.zeros((domains, 0)))


def _next_child(
    domains: Domains, limits: Thresholds, known: list[Node]
) -> tuple[Floats, Node] | None:
    found = departures(domains)
    sizes, directions = found.variation()
    # With few domains and classes, chance has a long tail.
    chance = found.by_chance() * 0.75 * (1 + 1 / found.values[1:, 0].size)
    least = max(limits.least_variation, limits.noise_margin * chance)
    for size, direction in zip(sizes[:_CANDIDATES], directions.T, strict=False):
        if size > (least / 2 if known else least):
            node = describe(domains, found, direction)
            is_further = known and node.follows(known, contrasts=found.shared.shape[1])
            if is_further or (size > least and node.is_child()):
                return direction, node
    return None


def _rest_predicts(domains: Domains, children: Floats) -> bool:
    """If all that predicts the label varies, the domains differ in difficulty, and that is all."""
    found, rest = departures(domains), departures(domains.along(split_space(children)[1]))
    # The children are estimates, so some of their signal is in the rest.
    noise = np.sum(rest.errors**2) / rest.values[1:, 0].size
    leaks = noise * np.sum((children.T @ found.shared) ** 2, 1)
    leaks /= np.sum((children.T @ found.values) ** 2, (0, 2))
    by_chance = rest.shared.size / domains.rows.sum() + leaks.sum()
    return bool(np.sum(rest.shared**2) > _LEAST_SIGNAL + 2 * by_chance)


def _search(domains: Domains, limits: Thresholds) -> Floats:
    """Takes out one child after another, and gives them as [directions, children]."""
    rest: Floats = np.eye(domains.within.shape[-1])
    chosen, nodes = rest[:, :0], list[Node]()
    while len(nodes) < MOST_CHILDREN and rest.shape[1] > 1:
        if not (child := _next_child(domains.along(rest), limits, nodes)):
            break
        chosen, rest = split_space(np.column_stack([chosen, rest @ child[0]]))
        nodes.append(child[1])
        if nodes[0].is_additive:  # Or what leaks from it would pass for the next child.
            chosen, rest = split_space(refined(domains, chosen, additive=True))
    if nodes and not nodes[0].is_additive:
        chosen = refined(domains, chosen, additive=False)
    return chosen if nodes and _rest_predicts(domains, chosen) else chosen[:, :0]


def _given_label(pooled: Moments, width: int) -> Floats:
    """Gives the features' covariance once the label is known."""
    covariance = pooled.scatter() / pooled.counts
    cross, label = covariance[:width, width:], covariance[width:, width:]
    return covariance[:width, :width] - cross @ np.linalg.pinv(label, 1e-6, True) @ cross.T


def children_from_sums(basis: Basis, sums: Sums, limits: Thresholds) -> Children:
    """Tests the totals of `moments.sum_batch`, which were taken in `basis`."""
    axes, counts = np.asarray(basis.axes, float), sums.by_fold.counts.sum(1)
    nothing, telling = no_children(len(axes), len(counts)), counts >= _LEAST_ROWS
    if telling.sum() < 2 or not all(np.isfinite(part).all() for part in sums.pooled):
        return nothing
    domains, directions = whitened(Moments(*(part[telling] for part in sums.by_fold)))
    if not domains.with_label.size or not (chosen := _search(domains, limits)).size:
        return nothing

    coordinates, found = axes @ directions, departures(domains)
    read, covariance = coordinates @ chosen, _given_label(sums.pooled, len(axes))
    # The pooled covariance says how a child moves the features outside the basis. Within it, the
    # domains' own covariances do.
    write = covariance @ read @ np.linalg.pinv(read.T @ covariance @ read, hermitian=True)
    back = sums.pooled.scatter()[: len(axes), : len(axes)] @ coordinates
    nodes = [describe(domains, found, each) for each in chosen.T]
    moves = without_leak(domains, chosen) if nodes[0].is_additive else chosen
    write += back @ np.linalg.solve(coordinates.T @ back, moves - coordinates.T @ write)
    strengths = np.zeros((len(counts), chosen.shape[1]))
    strengths[telling] = np.column_stack([node.strengths for node in nodes])
    spreads = np.sqrt(np.maximum(np.diag(covariance), 0))[:, None]
    loadings = np.divide(write, spreads, np.zeros_like(write), where=spreads > 1e-6 * spreads.max())
    return Children(np.asarray(basis.centre, float), read, write, loadings.clip(-1, 1), strengths)


def are_additive(children: Children, basis: Basis, sums: Sums) -> bool:
    """Tests whether projecting the children out leaves nothing of them.

    That is so if they are columns, or if the label adds to them. A child that is an imperfect copy
    of the label, such as a style, also changes how the other features show the classes.
    """
    if np.abs(children.loadings).max(0).min() > _COLUMN:
        return True
    telling = sums.by_fold.counts.sum(1) >= _LEAST_ROWS
    domains, directions = whitened(Moments(*(part[telling] for part in sums.by_fold)))
    first = np.linalg.lstsq(np.asarray(basis.axes, float) @ directions, children.read[:, 0])[0]
    node = describe(domains, departures(domains), first / np.linalg.norm(first))
    return node.within_varies < node.total_varies


def find_children(
    x: ArrayLike, y: ArrayLike, domain: ArrayLike, thresholds: Thresholds | None = None
) -> Children:
    """Finds the directions in the features that are effects of the label, and not its causes.

    An effect whose strength differs between the training domains may fail or reverse in the next.

    Args:
        x: The features, [rows, features].
        y: [rows]: classes as integers from 0, or a number as floats.
        domain: [rows]: each row's domain, as numbers or names.
        thresholds: The evidence to ask for, if not the usual.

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
    rows = sum_rows(x.astype(np.promote_types(x.dtype, "f"), copy=False), y, numbers)
    return children_from_sums(*rows, thresholds or Thresholds())
