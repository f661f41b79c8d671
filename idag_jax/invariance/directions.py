"""Decides whether a direction whose slopes vary between domains behaves like a child of the label.

A change of style, a harder domain and a non-linear link all make slopes vary too.
"""

import numpy as np

from idag_jax.invariance.moments import Floats
from idag_jax.invariance.slopes import Departures, FoldCovariances

_MIN_RESCALING = 0.85
_STEADY_RATIO = 0.2  # One variance counts as constant if it varies this share of the other or less.
_MIN_GAIN_SHARE = 0.3
_MAX_OFFSET = 0.3
_INDEPENDENT, _MAX_DEPENDENCE = 0.01, 0.06  # As squared correlations.
_STRONG_VARIATION = 0.1
_MIN_LINK = 0.03
_NOISE_INFLATION = 1.6  # The folds understate the noise of a small domain's variance.


def _class_pattern(domains: FoldCovariances, with_label: Floats) -> tuple[Floats, Floats]:
    """Fits each domain's regression on the label as its gain times one pattern of variance 1."""
    pattern = np.linalg.svd(with_label * domains.weights[:, None] ** 0.5, full_matrices=False)[2][0]
    for _ in range(5):
        gains = with_label @ pattern / np.maximum(domains.label @ pattern @ pattern, 1e-6)
        gram = domains.mean(gains[:, None, None] ** 2 * domains.label)
        pattern = np.linalg.lstsq(gram, domains.mean(gains[:, None] * with_label), 1e-6)[0]
        pattern /= np.linalg.norm(pattern) or 1
    # The gain of a domain whose classes hardly show the pattern is shrunk toward the pooled one.
    products, variances = with_label @ pattern, domains.label @ pattern @ pattern
    pooled = domains.mean(products) / max(domains.mean(variances), 1e-6)
    prior = 2 / domains.rows.sum(1)
    return (products + prior * pooled) / (variances + prior) * (1 if pooled >= 0 else -1), pattern


def _log_variance_spread(domains: FoldCovariances, terms: Floats) -> float:
    """Returns the deviation between domains of a variance's logarithm, beyond sampling noise."""
    variances = np.maximum(terms.sum(1), 1e-9)
    logs, noise = np.log(variances), np.sum(domains.errors(terms) ** 2, 1) / variances**2
    noise = (_NOISE_INFLATION + 2 / (len(logs) - 1)) * noise * (1 - domains.weights)
    return float(np.sqrt(max(domains.mean((logs - domains.mean(logs)) ** 2 - noise), 0)))


def _link_variance(domains: FoldCovariances, covariance: Floats, direction: Floats) -> list[float]:
    """Measures how far a direction's correlations with all others differ between domains.

    Returns their variance beyond sampling noise, and that estimate's margin of error.
    """
    terms = covariance @ direction
    variances = np.maximum(terms.sum(1) @ direction, 1e-9)
    terms = terms - (terms @ direction)[..., None] * direction
    links = terms.sum(1) - domains.mean(terms.sum(1))
    freedom = (1 - domains.weights) / (1 - 2 / domains.rows.sum(1))
    noise = domains.mean(np.sum(domains.errors(terms) ** 2, (1, 2)) * freedom / variances)
    margin = 2 * noise * np.sqrt(2 / len(direction) / (len(variances) - 1))
    return [domains.mean(np.sum(links**2, -1) / variances) - noise, margin]


class Candidate:
    """A direction's statistics. Each variation is between domains, and beyond sampling noise.

    Attributes:
        strengths: In each domain, how many deviations of its noise one deviation of the label adds.
        min_gain_share: An upper bound on the label's smallest effect on it, over the mean effect.
        variation: The variance of its slopes.
        rescaling: The share of that variance which keeps the classes' pattern, and only scales it.
        total_varies: The deviation of the logarithm of its marginal variance.
        within_varies: The same for its variance given the label.
        is_additive: Whether its noise is the same everywhere, and only what the label adds differs.
        offset_varies: The deviation of its mean, beyond what the label explains, over its own.
        dependence: A lower bound on its squared correlation with all other directions, given the
            label and the domain.
        is_independent: Whether even an upper bound on that is negligible.
        is_upstream: Whether its links to the rest are steadier without the label than given it, as
            a cause's are.
    """

    def __init__(self, domains: FoldCovariances, departures: Departures, direction: Floats) -> None:
        own, rows = domains.along(direction[:, None]), domains.rows.sum(1)
        within, total, offsets = own.within[..., 0, 0], own.total[..., 0, 0], own.offsets[:, 0]
        gains, pattern = _class_pattern(domains, own.with_label.sum(1)[:, 0])
        deviations, expected = np.sqrt(np.maximum(within.sum(1), 1e-9)), domains.label @ pattern
        gain_errors = deviations / np.sqrt(rows * (expected @ pattern).clip(1e-6))
        self.strengths = gains / deviations
        self.min_gain_share = np.min(gains + 3 * gain_errors) / max(domains.mean(gains), 1e-9)

        expected /= np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 1e-9)
        values, errors = direction @ departures.values, direction @ departures.errors
        self.variation = np.sum(values**2) - np.sum(errors**2)
        along_pattern = np.sum(np.sum(values * expected, -1) ** 2)
        along_pattern -= np.sum(np.sum(errors * expected[:, None], -1) ** 2)
        self.rescaling = along_pattern / max(self.variation, 1e-12)

        self.total_varies = _log_variance_spread(domains, total)
        self.within_varies = _log_variance_spread(domains, within)
        self.is_additive = self.within_varies < _STEADY_RATIO * self.total_varies
        shift = domains.mean((offsets - domains.mean(offsets)) ** 2 - deviations**2 / rows)
        self.offset_varies = np.sqrt(max(shift, 0) / domains.mean(total.sum(1)))

        given_label, margin = _link_variance(domains, domains.within, direction)
        marginal, _ = _link_variance(domains, domains.total, direction)
        self.dependence = given_label - margin
        self.is_independent = given_label + margin < _INDEPENDENT
        self.is_upstream = given_label > max(marginal, 0) + margin / 2 + _MIN_LINK * self.variation

    def is_child(self) -> bool:
        """Tests that it only rescales, hardly depends on the rest, and has one of three forms."""
        if self.is_upstream or not self.dependence < _INDEPENDENT + self.variation / 20:
            return False
        if self.is_additive and self.is_independent and self.variation > _STRONG_VARIATION / 2:
            return True
        same_mean = self.offset_varies < _MAX_OFFSET  # A non-linear cause's slope follows its mean.
        # It looks the same in every domain, but is wrong more often in some, as a colour may be.
        is_noisy_copy = same_mean and self.total_varies < _STEADY_RATIO * self.within_varies
        # The label adds to it in every domain. One that only some use is how a style shows classes.
        is_added = self.is_additive and self.min_gain_share > _MIN_GAIN_SHARE
        is_added &= self.dependence < _MAX_DEPENDENCE
        # If it is plainly independent of the rest, both variances may differ, and it may reverse.
        is_isolated = self.variation > _STRONG_VARIATION and self.dependence < _INDEPENDENT
        has_form = is_noisy_copy or is_added or (is_isolated and (same_mean or self.is_additive))
        return has_form and self.rescaling > _MIN_RESCALING

    def extends(self, children: list["Candidate"], contrasts: int) -> bool:
        """Tests that it is a further dimension of the known children, which takes less evidence."""
        if children[0].is_additive and not self.within_varies and self.is_independent:
            return self.variation > _STRONG_VARIATION / 5 and not self.is_upstream
        return len(children) < contrasts and any(map(self._varies_like, children))

    def _varies_like(self, child: "Candidate") -> bool:
        steady, varying = self.total_varies, self.within_varies
        if child.total_varies > child.within_varies:
            steady, varying = varying, steady
        a, b = (candidate.strengths - candidate.strengths.mean() for candidate in (self, child))
        correlated = a @ b > 0.8 * np.linalg.norm(a) * np.linalg.norm(b)
        return bool(correlated and steady < varying / 2 and self.rescaling > 0.7)
