"""Judges whether one direction whose slopes vary behaves like a child of the label.

A change of style, a harder domain and a curved link all make slopes vary too.
"""

from typing import NamedTuple

import numpy as np

from idag_jax.invariance.moments import Floats
from idag_jax.invariance.slopes import Departures, Domains

_LEAST_RESCALING = 0.85
_STEADY = 0.2  # A spread is steady if it varies this many times as much as the other one, or less.
_LEAST_SHARE = 0.3
_LARGEST_OFFSET = 0.3
_MOST_DEPENDENCE = 0.06
_STRONG_VARIATION = 0.1
_LEAST_LINK = 0.03
_MARGIN = 1.6  # The folds understate the noise of a small domain's variance.


class Node(NamedTuple):
    """Describes a direction. What varies is measured between domains, beyond sampling noise."""

    variation: float
    """The variance of its slopes."""
    strengths: Floats
    """In each domain, how many deviations of its noise one deviation of the label adds."""
    least_share: float
    """The smallest of the label's effects on it, over their mean."""
    rescaling: float
    """The share of the variation that keeps the pattern of the classes, and only scales it."""
    total_varies: float
    within_varies: float
    """The deviations of the logarithm of its variance: in all, and given the label."""
    offset_varies: float
    """The deviation of its mean, beyond what the label explains, over its own."""
    dependence: float
    """Its squared correlation with all other directions, given the label and the domain."""
    doubt: float
    """The sampling error that has been taken off `dependence`."""
    is_upstream: bool
    """Whether its links to the rest are steadier without the label than with it, like a cause's."""

    @property
    def is_additive(self) -> bool:
        """Whether its noise is the same everywhere, and only what the label adds differs."""
        return self.within_varies < _STEADY * self.total_varies

    def is_child(self) -> bool:
        """Tests that it only rescales, stands alone, and has one of a child's three forms."""
        alone = self.dependence < 0.01 + self.variation / 20
        stays = self.offset_varies < _LARGEST_OFFSET  # A curved cause's slope follows its mean.
        # It looks the same in every domain, but is wrong more often in some, as a colour may be.
        is_copy = stays and self.total_varies < _STEADY * self.within_varies
        # The label adds to it in every domain. One that only some use is how a style shows classes.
        is_added = self.is_additive and self.least_share > _LEAST_SHARE
        is_added &= self.dependence < _MOST_DEPENDENCE
        # If it is plainly apart from all else, both spreads may differ, and it may reverse.
        is_apart = self.variation > _STRONG_VARIATION and self.dependence < 0.01
        has_form = is_copy or is_added or (is_apart and (stays or self.is_additive))
        is_sure = self.is_additive and self.dependence + 2 * self.doubt < 0.01
        is_sure &= self.variation > _STRONG_VARIATION / 2
        fits = has_form and self.rescaling > _LEAST_RESCALING
        return (fits or is_sure) and alone and not self.is_upstream

    def follows(self, known: list["Node"], contrasts: int) -> bool:
        """Tests that it is a further side of the known children, which takes less evidence."""
        if (
            known[0].is_additive
            and not self.within_varies
            and self.dependence + 2 * self.doubt < 0.01
        ):
            return self.variation > _STRONG_VARIATION / 5 and not self.is_upstream
        return len(known) < contrasts and any(map(self._varies_like, known))

    def _varies_like(self, child: "Node") -> bool:
        steady, varying = self.total_varies, self.within_varies
        if child.total_varies > child.within_varies:
            steady, varying = varying, steady
        own, known = (each.strengths - each.strengths.mean() for each in (self, child))
        in_step = own @ known > 0.8 * np.linalg.norm(own) * np.linalg.norm(known)
        return bool(in_step and steady < varying / 2 and self.rescaling > 0.7)


def _class_pattern(domains: Domains, with_label: Floats) -> tuple[Floats, Floats]:
    """Fits each domain's regression on the label as its gain times one pattern of variance 1."""
    pattern = np.linalg.svd(with_label * domains.weights[:, None] ** 0.5, full_matrices=False)[2][0]
    for _ in range(5):
        gains = with_label @ pattern / np.maximum(domains.label @ pattern @ pattern, 1e-6)
        normal = domains.mean(gains[:, None, None] ** 2 * domains.label)
        pattern = np.linalg.lstsq(normal, domains.mean(gains[:, None] * with_label), 1e-6)[0]
        pattern /= np.linalg.norm(pattern) or 1
    # A domain whose classes hardly show the pattern leans on the others.
    totals, spreads = with_label @ pattern, domains.label @ pattern @ pattern
    usual, prior = (
        domains.average(totals) / max(domains.average(spreads), 1e-6),
        2 / domains.rows.sum(1),
    )
    return (totals + prior * usual) / (spreads + prior) * (1 if usual >= 0 else -1), pattern


def _log_spread(domains: Domains, terms: Floats) -> float:
    variances = np.maximum(terms.sum(1), 1e-9)
    logs, noise = np.log(variances), np.sum(domains.errors(terms) ** 2, 1) / variances**2
    excess = domains.average(
        (logs - domains.average(logs)) ** 2
        - (_MARGIN + 2 / (len(logs) - 1)) * noise * (1 - domains.weights)
    )
    return float(np.sqrt(max(excess, 0)))


def _changing_links(domains: Domains, covariance: Floats, direction: Floats) -> tuple[float, float]:
    """Measures how far its correlations with other directions differ between domains.

    Gives their variance beyond sampling noise, and how far off that may be.
    """
    terms = covariance @ direction
    variances = np.maximum(terms.sum(1) @ direction, 1e-9)
    terms = terms - (terms @ direction)[..., None] * direction
    links = terms.sum(1) - domains.mean(terms.sum(1))
    freedom = (1 - domains.weights) / (1 - 2 / domains.rows.sum(1))
    noise = domains.average(np.sum(domains.errors(terms) ** 2, (1, 2)) * freedom / variances)
    margin = 2 * noise * np.sqrt(2 / len(direction) / (len(variances) - 1))
    return domains.average(np.sum(links**2, -1) / variances) - noise, margin


def describe(domains: Domains, found: Departures, direction: Floats) -> Node:
    own = domains.along(direction[:, None])
    within, total, offsets = own.within[..., 0, 0], own.total[..., 0, 0], own.offsets[:, 0]
    gains, pattern = _class_pattern(domains, own.with_label.sum(1)[:, 0])
    deviations = np.sqrt(np.maximum(within.sum(1), 1e-9))
    expected = domains.label @ pattern
    errors_of_gains = deviations / np.sqrt(domains.rows.sum(1) * (expected @ pattern).clip(1e-6))
    expected /= np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 1e-9)
    values, errors = direction @ found.values, direction @ found.errors
    variation = np.sum(values**2) - np.sum(errors**2)
    along = np.sum(np.sum(values * expected, -1) ** 2)
    along -= np.sum(np.sum(errors * expected[:, None], -1) ** 2)
    moved = domains.average(
        (offsets - domains.average(offsets)) ** 2 - deviations**2 / domains.rows.sum(1)
    )
    given_label, margin = _changing_links(domains, domains.within, direction)
    in_all, _ = _changing_links(domains, domains.total, direction)
    return Node(
        variation=float(variation),
        strengths=gains / deviations,
        least_share=float(np.min(gains + 3 * errors_of_gains) / max(domains.average(gains), 1e-9)),
        rescaling=float(along / max(variation, 1e-12)),
        total_varies=_log_spread(domains, total),
        within_varies=_log_spread(domains, within),
        offset_varies=float(np.sqrt(max(moved, 0) / domains.average(total.sum(1)))),
        dependence=given_label - margin,
        doubt=margin,
        is_upstream=bool(given_label > max(in_all, 0) + margin / 2 + _LEAST_LINK * variation),
    )
