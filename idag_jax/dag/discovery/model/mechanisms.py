"""Fits one variable on a set of terms, and estimates the fit with any one parent changed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from idag_jax.dag.discovery.model import likelihoods
from idag_jax.dag.discovery.model.families import MIN_DOMAIN_VARIANCE
from idag_jax.dag.discovery.model.problem import JITTER, Floats, Rows, rows_by_group
from idag_jax.dag.discovery.model.table import TypedColumn, indicators
from idag_jax.dag.discovery.model.terms import Terms

_SHARED, _MEAN_VARIES, _NOISE_VARIES, _SEPARATE = range(4)


class DesignMatrix:
    """The regressors in the rows that a mechanism is fitted on, with their moments.

    Attributes:
        means: Of all rows; and given several domains, of each.
        covariances: Of all rows; and given several domains, their mean within domains, and each's.
        blocks: [covariance, variable, width, width]: those among each variable's own columns.
        domain_penalty: The BIC penalty for giving one parameter a value in each domain.
    """

    def __init__(self, terms: Terms, rows: Rows, domain: Rows) -> None:
        self.terms, self.rows, self.domain, self.counts = terms, rows, domain, np.bincount(domain)
        self.selection = slice(None) if len(rows) == terms.design.shape[1] else rows
        self.X = terms.design[:, self.selection]
        self.domain_penalty = np.log(len(rows)) / 2 * (len(self.counts) - 1)
        parts = [self.X]
        if len(self.counts) > 1:
            parts += [self.X[:, group] for group in rows_by_group(domain)]
        self.means = np.array([part.mean(1) for part in parts])
        covariances = [
            part @ part.T / part.shape[1] - np.outer(mean, mean)
            for part, mean in zip(parts, self.means, strict=True)
        ]
        if len(parts) > 1:
            covariances.insert(1, np.average(covariances[1:], 0, self.counts))
        self.covariances = np.array(covariances) + JITTER * np.eye(len(self.X))
        self.blocks = self.covariances[:, terms.index[:, :, None], terms.index[:, None]]

    def score_statistics(self, which: slice, columns: Rows, scores: Floats) -> Floats:
        """Computes sᵀC⁻¹s for each variable and tier, with C its covariance given `columns`.

        `scores` is [covariance, design column, m], for the covariances that `which` selects. The
        result is [covariance, variable, tier].
        """
        index, rows = self.terms.index, self.covariances[which][:, columns]
        slopes = np.linalg.solve(rows[:, :, columns], rows)
        scores = scores.copy()
        scores[:, columns] = 0
        if index.shape[1] == 1:
            C = self.blocks[which, :, 0] - np.sum(rows * slopes, 1)[:, index]
            squares = np.sum(scores[:, index] ** 2, -1) / np.maximum(C, JITTER)
        else:
            rows, slopes = (m[:, :, index].transpose(0, 2, 1, 3) for m in (rows, slopes))
            C = self.blocks[which] - rows.mT @ slopes + 1e-7 * np.eye(index.shape[1])
            try:
                squares = np.sum(np.linalg.solve(np.linalg.cholesky(C), scores[:, index]) ** 2, -1)
            except np.linalg.LinAlgError:  # The parents are collinear, so use only C's diagonal.
                squares = np.sum(scores[:, index] ** 2, -1) / C.diagonal(0, -2, -1).clip(1e-7)
        totals = np.concatenate([0 * squares[..., :1], np.cumsum(squares, -1)], -1)
        return totals[:, np.arange(len(index))[:, None], self.terms.widths]


class MechanismFit(NamedTuple):
    """A fitted mechanism. What few callers need is computed on demand.

    Attributes:
        loss: The negative log-likelihood, with a penalty for whatever varies between domains.
        varies: Whether anything does.
        neighbour_losses: Returns [variable, tier]: an estimate of `loss` with that variable at that
            tier, by the score test for terms that are added and Wald's for those that are dropped.
        row_losses: Returns the negative log-likelihood of some rows, given their domain codes.
    """

    loss: float
    varies: bool
    neighbour_losses: Callable[[], Floats]
    row_losses: Callable[[Rows | slice, Rows], Floats]


def _wald_statistic(weights: Floats, covariance: Floats, tested: Rows) -> Floats:
    if len(tested) == 1:
        return weights[..., tested[0]] ** 2 / covariance[..., tested[0], tested[0]]
    w = weights[..., tested, None]
    return np.sum(w * np.linalg.solve(covariance[..., tested[:, None], tested], w), (-1, -2))


class Gaussian:
    """Fits a continuous variable from covariances.

    Given domains, it takes the form with the lowest BIC of four: shared by all; with a mean for
    each; with a mean and a noise variance for each; and separate. A target has only the first two.
    """

    def __init__(self, data: DesignMatrix, node: int, is_target: bool, non_gaussian: bool) -> None:
        self.data, self.response = data, data.terms.index[node, 0]
        self.is_target, self.non_gaussian = is_target, non_gaussian

    def _form_losses(self, variances: Floats, ratios: Floats, widths: Floats | int) -> Floats:
        """Returns [form, ...]: the loss of each form, for residual variances [covariance, ...]."""
        counts, penalty = self.data.counts, self.data.domain_penalty
        logs = np.log(np.maximum(variances, 1e-12))
        shared = counts.sum() / 2 * logs[:2]
        if len(counts) == 1:
            return shared
        if self.is_target:
            return np.array([shared[0], shared[1] + penalty])
        floored = np.maximum(logs[2:], logs[0] + np.log(MIN_DOMAIN_VARIANCE))
        separate = np.tensordot(counts / 2, floored, 1) + penalty * (widths + 2)
        separate = np.where(3 * widths > counts.min(), np.inf, separate)
        noise_varies = shared[1] + counts / 2 @ np.log(ratios) + 2 * penalty
        return np.array([shared[0], shared[1] + penalty, noise_varies, separate])

    def fit(self, terms: int) -> MechanismFit:
        data, covariances = self.data, self.data.covariances
        parents, columns = data.terms.layout(terms)
        family = np.append(columns, self.response)
        joint = covariances[:, family[:, None], family]
        precision = np.linalg.inv(joint[:, :-1, :-1])
        weights = (precision @ joint[:, :-1, -1:])[..., 0]
        variances = np.maximum(joint[:, -1, -1] - np.sum(weights * joint[:, :-1, -1], 1), 1e-12)
        floor, ratios = MIN_DOMAIN_VARIANCE * variances[0], np.ones(1)
        if len(joint) > 1:  # Each domain's variance under the shared weights, over their mean.
            contrast = np.append(-weights[1], 1)
            ratios = np.maximum(joint[2:] @ contrast @ contrast, floor) / variances[1]
        form_losses = self._form_losses(variances, ratios, len(columns))
        form = int(form_losses.argmin())

        def standardised_residuals(rows: Rows | slice, domain: Rows) -> tuple[Floats, Floats]:
            values, means = data.terms.design[family][:, rows], data.means[:, family]
            if form == _SEPARATE:
                values = values - means[1:][domain].T
                errors = values[-1] - np.sum(weights[2:][domain].T * values[:-1], 0)
                variance = np.maximum(variances[2:], floor)[domain]
            else:
                contrast, variance = np.append(-weights[min(form, 1)], 1), variances[min(form, 1)]
                centres = means @ contrast
                errors = contrast @ values - (centres[1:][domain] if form else centres[0])
                variance = variance * (ratios[domain] if form == _NOISE_VARIES else 1)
            return errors / np.sqrt(variance), variance

        density_gain = 0.0
        if self.non_gaussian:
            gains = likelihoods.density_gains(
                standardised_residuals(data.selection, data.domain)[0]
            )
            density_gain = max(float(gains.sum()) - likelihoods.DENSITY_PENALTY, 0)

        def neighbour_losses() -> Floats:
            widths = data.terms.widths
            partial = (
                covariances[:, self.response, None] - weights[:, None] @ covariances[:, columns]
            )
            changes = -data.score_statistics(slice(None), columns, partial.mT)
            sizes = len(columns) + widths
            for parent, tier, positions in parents:
                sizes[parent] -= len(positions)
                for lower in range(tier):
                    dropped = np.array(positions[widths[parent, lower] :], np.intp)
                    changes[:, parent, lower] = _wald_statistic(weights, precision, dropped)
            losses = self._form_losses(variances[:, None, None] + changes, ratios, sizes)
            return losses.min(0) - density_gain

        def row_losses(rows: Rows | slice, domain: Rows) -> Floats:
            errors, variance = standardised_residuals(rows, domain)
            gaussian = (np.log(variance) + errors**2) / 2
            return gaussian - likelihoods.density_gains(errors) if density_gain else gaussian

        loss = float(form_losses[form]) - density_gain
        return MechanismFit(loss, form != _SHARED, neighbour_losses, row_losses)


class Discrete:
    """Fits any other kind of variable from the rows. Only its intercepts can vary by domain."""

    def __init__(self, data: DesignMatrix, column: TypedColumn) -> None:
        self.data, self.column, self.y = data, column, column.response[data.rows]
        self.levels = column.num_levels
        self.previous: tuple[Rows, likelihoods.GlmFit] | None = None

    @functools.cached_property
    def _domain_indicators(self) -> Floats:
        return indicators(self.data.domain)

    def _warm_start(self, keys: Rows) -> Floats | None:
        """Returns the previous fit's parameters, padded with zeros, if its regressors are kept."""
        if self.previous is None or not (kept := self.previous[0][:, None] == keys).any(1).all():
            return None
        fit = self.previous[1]
        return np.append(fit.weights @ kept, fit.parameters[fit.weights.size :])

    def fit(self, terms: int) -> MechanismFit:
        data, kind, varies = self.data, self.column.kind, bool(terms & self.data.terms.by_domain)
        parents, columns = data.terms.layout(terms)
        shifts = varies * (len(data.counts) - 1)
        X = np.vstack([data.X[columns], self._domain_indicators[:shifts]])
        keys = np.append(columns, -1 - np.arange(shifts))
        fit = likelihoods.fit(kind, X, self.y, self.levels, self._warm_start(keys))
        self.previous = keys, fit
        loss = fit.loss + varies * data.domain_penalty * len(fit.weights)

        def neighbour_losses() -> Floats:
            """Approximates the score test by giving every row the mean weight."""
            residuals, covariance = fit.optimum.residuals, fit.covariance
            variance = residuals @ residuals.T + 1e-3 * np.eye(len(residuals))
            scores = data.X @ np.linalg.solve(np.linalg.cholesky(variance), residuals).T
            which = slice(1, 2) if shifts else slice(1)
            changes = -data.score_statistics(which, columns, scores[None])[0]
            for parent, tier, positions in parents:
                for lower in range(tier):
                    dropped = fit.weight_indices(positions[data.terms.widths[parent, lower] :])
                    changes[parent, lower] = _wald_statistic(fit.parameters, covariance, dropped)
            return loss + changes / 2

        def row_losses(rows: Rows | slice, domain: Rows) -> Floats:
            if isinstance(rows, slice):
                return fit.optimum.losses
            in_domain = domain == 1 + np.arange(shifts)[:, None]
            X = np.vstack([data.terms.regressors(terms, rows), in_domain])
            evaluate = likelihoods.likelihood(kind, X, self.column.response[rows], self.levels)
            return evaluate(fit.parameters).losses

        return MechanismFit(loss, bool(shifts), neighbour_losses, row_losses)
