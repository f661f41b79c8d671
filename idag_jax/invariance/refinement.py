"""Refines the directions of children that have been found. NumPy, in float64.

A strong child leaks into the other directions through the smallest error in its own.
"""

import numpy as np

from idag_jax.invariance.moments import Floats
from idag_jax.invariance.slopes import RIDGE, FoldCovariances, shared_slopes, solve_cg

_MAX_ITERATIONS = 12
_MIN_COSINE = 0.8
_RANDOM_PROBES, _MAX_EXACT_PROBES = 4, 64
_MAX_LEAK = 0.8  # As a share of the signal in the other directions.


def split_space(directions: Floats) -> list[Floats]:
    """Returns orthonormal bases of the span of `directions`, and of its orthogonal complement."""
    Q, R = np.linalg.qr(directions, "complete")
    return [Q[:, : directions.shape[1]] * np.sign(np.diag(R)), Q[:, directions.shape[1] :]]


def _shrunk(domains: FoldCovariances, terms: Floats) -> tuple[Floats, float]:
    """Shrinks each domain's covariance toward their mean. Also returns the share that it keeps."""
    mean = domains.mean(covariances := terms.sum(1))
    noise = domains.mean(np.sum(domains.errors(terms) ** 2, (1, 2, 3)) * (1 - domains.weights))
    kept = max(1 - noise / max(domains.mean(np.sum((covariances - mean) ** 2, (1, 2))), 1e-30), 0)
    return mean + kept * (covariances - mean), kept


class _MomentConditions:
    """Equations for T, how much of each child is in the other directions, and their slopes θ.

    Given the label, the children (c) are uncorrelated with the rest (r) in every domain, so to
    first order `T·W_cc − W_rr·T = W_rc`. That identifies them where the causes' variances shift.
    And the rest's slopes are the same in all domains: `T·B_c + W_rr·θ = B_r`. Each equation is
    weighted by its inverse sampling variance.
    """

    def __init__(self, domains: FoldCovariances, children: Floats, rest: Floats) -> None:
        self.domains, self.count, self.size = domains, children.shape[1], rest.shape[1]
        with_label = domains.with_label.sum(1)
        B = with_label @ np.linalg.pinv(domains.label, 1e-6, hermitian=True)
        self.W_cc, _ = _shrunk(domains, children.T @ domains.within @ children)
        self.W_rr, kept = _shrunk(domains, rest.T @ domains.within @ rest)
        self.B_c, slopes = children.T @ B, kept * domains.mean(rest.T @ with_label)
        self.first_weight = np.linalg.inv(self.W_cc + RIDGE * np.eye(self.count))
        noise = np.eye(slopes.shape[1]) + domains.label @ slopes.T @ slopes
        self.second_weight = np.linalg.solve(noise, domains.label)
        self.target = self._adjoint(rest.T @ domains.within.sum(1) @ children, rest.T @ B)

    def _adjoint(self, first: Floats, second: Floats) -> Floats:
        """Weights one side of the two equations, and maps it back to the shape of [T, θ]."""
        first, second = first @ self.first_weight, second @ self.second_weight
        by_T = first @ self.W_cc - self.W_rr @ first + second @ self.B_c.mT
        return self.domains.mean(np.concatenate([by_T, self.W_rr @ second], -1))

    def _normal_operator(self, unknowns: Floats) -> Floats:
        T, theta = np.split(unknowns, [self.count], axis=1)
        return self._adjoint(T @ self.W_cc - self.W_rr @ T, T @ self.B_c + self.W_rr @ theta)

    def solve(self, target: Floats) -> Floats:
        """Solves the normal equations, and returns T."""
        return solve_cg(self._normal_operator, target, maxiter=200)[:, : self.count]

    def squared_errors(self) -> Floats:
        """Returns each column of T's squared sampling error. Random probes estimate a large T's."""
        if (entries := self.size * self.count) <= _MAX_EXACT_PROBES:
            probes = np.eye(entries).reshape(entries, self.size, self.count)
        else:
            shape = _RANDOM_PROBES, self.size, self.count
            probes = np.random.default_rng(0).choice([-1, 1], shape) / np.sqrt(_RANDOM_PROBES)
        padding = (0, 0), (0, self.target.shape[1] - self.count)
        traces = [np.sum(probe * self.solve(np.pad(probe, padding)), 0) for probe in probes]
        return np.sum(traces, 0).clip(0) / self.domains.rows.sum()


def refined(domains: FoldCovariances, start: Floats, additive: bool) -> Floats:
    """Rotates orthonormal directions until they best meet the moment conditions of children.

    The conditions are exact only for `additive` children. Any other stays near `start`.
    """
    children = start
    for _ in range(_MAX_ITERATIONS):
        children, rest = split_space(children)
        conditions = _MomentConditions(domains, children, rest)
        children = children + rest @ (T := conditions.solve(conditions.target))
        if np.abs(T).max() < 1e-3:
            break
    children = split_space(children)[0]
    too_far = np.linalg.svdvals(start.T @ children).min() < _MIN_COSINE
    return start if too_far and not additive else children


def leak_corrected(domains: FoldCovariances, children: Floats) -> Floats:
    """Returns the directions to remove for additive children, corrected for their sampling error.

    That error leaves some of a child's signal in the rest, where a model would find and use it.
    Its expected size is known, so as much again is removed along the rest's slopes.
    """
    rest = split_space(children)[1]
    theta, signal = shared_slopes(domains.along(rest)), children.T @ shared_slopes(domains)
    leak = signal.T * _MomentConditions(domains, children, rest).squared_errors()
    share = np.linalg.pinv(theta.T @ theta, 1e-3, hermitian=True) @ leak
    largest = np.abs(np.linalg.eigvals(share @ signal)).max()
    return children + rest @ theta @ share * min(1, _MAX_LEAK / max(largest, 1e-12))
