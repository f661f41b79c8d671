"""One variable given a set of terms: how well it fits, and how another term would change that."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from idag_jax.dag.discovery.model import likelihoods, noise
from idag_jax.dag.discovery.model.problem import Floats
from idag_jax.dag.discovery.model.table import Column, Rows, groups, indicators
from idag_jax.dag.discovery.model.terms import Terms

_JITTER = 1e-10  # Keeps duplicate and constant columns solvable.
_QUIETEST_DOMAIN = 1e-4  # A floor, as a share of the pooled variance, so that gains stay finite.
_SHARED, _OWN_MEAN, _OWN_NOISE, _SEPARATE = range(4)


class Sample:
    """Holds the regressors in the rows that a mechanism is fitted on."""

    def __init__(self, terms: Terms, rows: Rows, sites: Rows) -> None:
        self.terms, self.rows, self.sites, self.counts = terms, rows, sites, np.bincount(sites)
        whole = len(rows) == terms.design.shape[1]
        self.selection = slice(None) if whole else rows
        self.design = terms.design[:, self.selection]
        self.per_weight = np.log(len(rows)) / 2
        parts = [self.design]
        if len(self.counts) > 1:
            parts += [self.design[:, group] for group in groups(sites)]
        self.means = np.array([part.mean(1) for part in parts])
        found = [
            part @ part.T / part.shape[1] - np.outer(mean, mean)
            for part, mean in zip(parts, self.means, strict=True)
        ]
        if len(parts) > 1:
            found.insert(1, np.average(found[1:], 0, self.counts))
        self.covariances = np.array(found) + _JITTER * np.eye(len(self.design))
        """Of all rows; and given domains, their mean within domains, and each domain's."""
        index = terms.index
        self.blocks = self.covariances[:, index[:, :, None], index[:, None]]


class Fitted(NamedTuple):
    """Holds a mechanism's fit. What few callers need is computed on demand."""

    loss: float
    """The negative log-likelihood, with a charge for whatever varies between domains."""
    varies: bool
    neighbours: Callable[[], Floats]
    """[variable, tier]: an estimate of `loss` with that variable at that tier."""
    losses: Callable[[Rows | slice, Rows], Floats]
    """The negative log-likelihood of some rows of the table, given their sites."""


def _explained(sample: Sample, which: slice, columns: Rows, scores: Floats) -> Floats:
    """Computes sᵀC⁻¹s for each variable and tier, with C its covariance given `columns`.

    `scores` is [covariance, design columns, m], and the result [covariance, variable, tier].
    """
    index, rows = sample.terms.index, sample.covariances[which][:, columns]
    slopes = np.linalg.solve(rows[:, :, columns], rows)
    scores = scores.copy()
    scores[:, columns] = 0
    if index.shape[1] == 1:
        left = sample.blocks[which, :, 0] - np.sum(rows * slopes, 1)[:, index]
        squares = np.sum(scores[:, index] ** 2, -1) / np.maximum(left, _JITTER)
    else:
        rows, slopes = (each[:, :, index].transpose(0, 2, 1, 3) for each in (rows, slopes))
        left = sample.blocks[which] - rows.swapaxes(-1, -2) @ slopes + 1e-7 * np.eye(index.shape[1])
        try:
            squares = np.sum(np.linalg.solve(np.linalg.cholesky(left), scores[:, index]) ** 2, -1)
        except np.linalg.LinAlgError:  # The parents are collinear. Each column is judged alone.
            alone = np.maximum(np.einsum("...ii->...i", left), 1e-7)
            squares = np.sum(scores[:, index] ** 2, -1) / alone
    totals = np.concatenate([0 * squares[..., :1], np.cumsum(squares, -1)], -1)
    return totals[:, np.arange(len(index))[:, None], sample.terms.widths]


def _wald(weights: Floats, covariance: Floats, places: Rows) -> Floats:
    if len(places) == 1:
        return weights[..., places[0]] ** 2 / covariance[..., places[0], places[0]]
    own = weights[..., places, None]
    return np.sum(own * np.linalg.solve(covariance[..., places[:, None], places], own), (-1, -2))


class Continuous:
    """Fits a Gaussian variable from covariances.

    Given domains, its mechanism is the cheapest of four: shared by all; with a mean for each; with
    a mean and a noise level for each; and separate. A target has only the first two.
    """

    def __init__(self, sample: Sample, node: int, is_target: bool, any_noise: bool) -> None:
        self.any_noise = any_noise
        self.sample, self.own, self.is_target = sample, sample.terms.index[node, 0], is_target

    def _options(self, variances: Floats, ratios: Floats, widths: Floats | int) -> Floats:
        """Returns [option, ...]: the loss for variances of [covariance, ...]."""
        counts, logs = self.sample.counts, np.log(np.maximum(variances, 1e-12))
        shared = counts.sum() / 2 * logs[:2]
        if len(counts) == 1:
            return shared
        charge = self.sample.per_weight * (len(counts) - 1)
        if self.is_target:
            return np.array([shared[0], shared[1] + charge])
        floored = np.maximum(logs[2:], logs[0] + np.log(_QUIETEST_DOMAIN))
        separate = np.tensordot(counts / 2, floored, 1) + charge * (widths + 2)
        separate = np.where(3 * widths > counts.min(), np.inf, separate)
        own_noise = shared[1] + counts / 2 @ np.log(ratios) + 2 * charge
        return np.array([shared[0], shared[1] + charge, own_noise, separate])

    def fit(self, terms: int) -> Fitted:
        sample, own = self.sample, self.own
        parents, columns = sample.terms.layout(terms)
        both = np.append(columns, own)
        among = sample.covariances[:, both[:, None], both]
        inverse = np.linalg.inv(among[:, :-1, :-1])
        weights = (inverse @ among[:, :-1, -1:])[..., 0]
        variances = among[:, -1, -1] - np.sum(weights * among[:, :-1, -1], 1)
        variances, ratios = np.maximum(variances, 1e-12), np.ones(1)
        if len(among) > 1:  # Each domain's variance under the shared weights, as a ratio.
            contrast = np.append(-weights[1], 1)
            floor = _QUIETEST_DOMAIN * variances[0]
            ratios = np.maximum(among[2:] @ contrast @ contrast, floor) / variances[1]
        options = self._options(variances, ratios, len(columns))
        option = int(options.argmin())

        def standard_errors(rows: Rows | slice, sites: Rows) -> tuple[Floats, Floats]:
            values, means = sample.terms.design[both][:, rows], sample.means[:, both]
            if option == _SEPARATE:
                values = values - means[1:][sites].T
                errors = values[-1] - np.sum(weights[2:][sites].T * values[:-1], 0)
                variance = np.maximum(variances[2:], _QUIETEST_DOMAIN * variances[0])[sites]
            else:
                contrast = np.append(-weights[min(option, 1)], 1)
                centres = means @ contrast
                errors = contrast @ values - (centres[1:][sites] if option else centres[0])
                variance = variances[min(option, 1)] * (
                    ratios[sites] if option == _OWN_NOISE else 1
                )
            return errors / np.sqrt(variance), variance

        credit = 0.0
        if self.any_noise:
            gain = noise.gains(standard_errors(sample.selection, sample.sites)[0]).sum()
            credit = max(float(gain) - noise.CHARGE, 0)

        def neighbours() -> Floats:
            widths = sample.terms.widths
            common = (
                sample.covariances[:, own]
                - (weights[:, None] @ sample.covariances[:, columns])[:, 0]
            )
            changes = -_explained(sample, slice(None), columns, common[..., None])
            sizes = len(columns) + widths
            for parent, tier, places in parents:
                sizes[parent] -= len(places)
                for lower in range(tier):
                    dropped = np.array(places[widths[parent, lower] :], np.intp)
                    changes[:, parent, lower] = _wald(weights, inverse, dropped)
            return self._options(variances[:, None, None] + changes, ratios, sizes).min(0) - credit

        def losses(rows: Rows | slice, sites: Rows) -> Floats:
            errors, variance = standard_errors(rows, sites)
            gaussian = (np.log(variance) + errors**2) / 2
            return gaussian - noise.gains(errors) if credit else gaussian

        return Fitted(float(options[option]) - credit, option != _SHARED, neighbours, losses)


class Discrete:
    """Fits any other kind of variable from the rows. Only its intercepts can vary by domain."""

    def __init__(self, sample: Sample, column: Column) -> None:
        self.sample, self.column, self.y = sample, column, column.response[sample.rows]
        self.levels = int(column.response.max()) + 1
        self.last: tuple[Rows, likelihoods.Fit] | None = None

    @functools.cached_property
    def _site_columns(self) -> Floats:
        return indicators(self.sample.sites)

    def _start(self, keys: Rows) -> Floats | None:
        """Returns the last fit's parameters, padded with zeros, if it had no other regressors."""
        if self.last is None or not (kept := self.last[0][:, None] == keys).any(1).all():
            return None
        fit = self.last[1]
        return np.append(fit.weights @ kept, fit.parameters[fit.weights.size :])

    def fit(self, terms: int) -> Fitted:
        sample, kind, y = self.sample, self.column.kind, self.y
        parents, columns = sample.terms.layout(terms)
        shifts = len(sample.counts) - 1 if terms & sample.terms.site else 0
        X = np.vstack([sample.design[columns], self._site_columns[:shifts]])
        keys = np.append(columns, -1 - np.arange(shifts))
        fit = likelihoods.fit(kind, X, y, self.levels, self._start(keys))
        self.last, parameters = (keys, fit), fit.parameters
        loss = fit.loss + sample.per_weight * shifts * len(fit.weights)

        def neighbours() -> Floats:
            """Adds by the score test, with every row given the mean weight, and drops by Wald's."""
            residuals, which = fit.at.residuals, slice(min(shifts, 1), min(shifts, 1) + 1)
            spread = residuals @ residuals.T + 1e-3 * np.eye(len(residuals))
            scores = sample.design @ np.linalg.solve(np.linalg.cholesky(spread), residuals).T
            changes, covariance = (
                -_explained(sample, which, columns, scores[None])[0],
                fit.covariance,
            )
            for parent, tier, places in parents:
                for lower in range(tier):
                    dropped = fit.places(list(places[sample.terms.widths[parent, lower] :]))
                    changes[parent, lower] = _wald(parameters, covariance, dropped)
            return loss + changes / 2

        def losses(rows: Rows | slice, sites: Rows) -> Floats:
            if isinstance(rows, slice):
                return fit.at.losses
            X = np.vstack(
                [sample.terms.design[columns][:, rows], sites == 1 + np.arange(shifts)[:, None]]
            )
            return likelihoods.losses(kind, X, self.column.response[rows], self.levels, parameters)

        return Fitted(loss, bool(shifts), neighbours, losses)
