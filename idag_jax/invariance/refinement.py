"""Sharpens the directions of children that have been found. NumPy, in float64.

A strong child leaks into the other directions through the smallest error in its own.
"""

import numpy as np

from idag_jax.invariance.moments import Floats
from idag_jax.invariance.slopes import RIDGE, Domains, shared_slopes

_MOST_TURNS = 12
_LEAST_COSINE = 0.8
_PROBES = 4
_MOST_EXACT = 64
_LARGEST_LEAK = 0.8  # Of the signal in the other directions.


def split_space(chosen: Floats) -> list[Floats]:
    """Gives orthonormal directions for the span of `chosen`, and for the rest."""
    Q, R = np.linalg.qr(chosen, "complete")
    return [Q[:, : chosen.shape[1]] * np.sign(np.diag(R)), Q[:, chosen.shape[1] :]]


def _shrunk(domains: Domains, terms: Floats) -> tuple[Floats, float]:
    """Pulls each domain's covariance toward their mean, and gives the share that it keeps."""
    mean = domains.mean(own := terms.sum(1))
    noise = domains.average(np.sum(domains.errors(terms) ** 2, (1, 2, 3)) * (1 - domains.weights))
    kept = max(1 - noise / max(domains.average(np.sum((own - mean) ** 2, (1, 2))), 1e-30), 0)
    return mean + kept * (own - mean), kept


class _Equations:
    """Asks how much of each child, T, is in the rest, and what the rest's slopes θ are.

    Given the label, children are uncorrelated with the rest in every domain, so to first order
    `T·W_cc − W_rr·T = W_rc`. That pins them down where the causes' spreads shift. And the rest's
    slopes are the same in all: `T·B_c + W_rr·θ = B_r`. Each is weighted by its sampling noise.
    """

    def __init__(self, domains: Domains, chosen: Floats, rest: Floats) -> None:
        self.domains, self.count, self.size = domains, chosen.shape[1], rest.shape[1]
        with_label = domains.with_label.sum(1)
        B = with_label @ np.linalg.pinv(domains.label, 1e-6, hermitian=True)
        self.W_cc, _ = _shrunk(domains, chosen.T @ domains.within @ chosen)
        self.W_rr, kept = _shrunk(domains, rest.T @ domains.within @ rest)
        self.B_c, slopes = chosen.T @ B, kept * domains.mean(rest.T @ with_label)
        self.by_child = np.linalg.inv(self.W_cc + RIDGE * np.eye(self.count))
        noise = np.eye(slopes.shape[1]) + domains.label @ slopes.T @ slopes
        self.by_label = np.linalg.solve(noise, domains.label)
        self.target = self._pulled_back(rest.T @ domains.within.sum(1) @ chosen, rest.T @ B)

    def _pulled_back(self, first: Floats, second: Floats) -> Floats:
        first, second = first @ self.by_child, second @ self.by_label
        of_turn = first @ self.W_cc - self.W_rr @ first + second @ self.B_c.mT
        return self.domains.mean(np.concatenate([of_turn, self.W_rr @ second], -1))

    def solve(self, target: Floats) -> Floats:
        """Solves the normal equations, and gives T."""
        from scipy.sparse.linalg import LinearOperator, cg  # Slow to import.

        def normal(unknowns: Floats) -> Floats:
            T, theta = np.split(unknowns.reshape(target.shape), [self.count], axis=1)
            first, second = T @ self.W_cc - self.W_rr @ T, T @ self.B_c + self.W_rr @ theta
            return self._pulled_back(first, second).ravel()

        system = LinearOperator((target.size,) * 2, normal, dtype=float)
        return cg(system, target.ravel(), maxiter=200)[0].reshape(target.shape)[:, : self.count]

    def squared_errors(self) -> Floats:
        """Gives each column of T's squared sampling error. Random probes estimate a large T's."""
        if (entries := self.size * self.count) <= _MOST_EXACT:
            probes = np.eye(entries).reshape(entries, self.size, self.count)
        else:
            shape = _PROBES, self.size, self.count
            probes = np.random.default_rng(0).choice([-1, 1], shape) / np.sqrt(_PROBES)
        padding = (0, 0), (0, self.target.shape[1] - self.count)
        traces = [np.sum(probe * self.solve(np.pad(probe, padding)), 0) for probe in probes]
        return np.sum(traces, 0).clip(0) / self.domains.rows.sum()


def refined(domains: Domains, first: Floats, additive: bool) -> Floats:
    """Turns orthonormal directions until they best fit all that holds for children.

    The equations are exact only for `additive` ones. Others may not be turned far.
    """
    chosen = first
    for _ in range(_MOST_TURNS):
        chosen, rest = split_space(chosen)
        equations = _Equations(domains, chosen, rest)
        chosen = chosen + rest @ (turn := equations.solve(equations.target))
        if np.abs(turn).max() < 1e-3:
            break
    chosen = split_space(chosen)[0]
    has_strayed = np.linalg.svdvals(first.T @ chosen).min() < _LEAST_COSINE
    return first if has_strayed and not additive else chosen


def without_leak(domains: Domains, chosen: Floats) -> Floats:
    """Gives the moves to take out for additive children, with a correction for their own error.

    That error leaves some of a child's signal in the rest, where a model would find and use it.
    Its expected size is known, so as much again is taken out along the rest's slopes.
    """
    rest = split_space(chosen)[1]
    theta, signal = shared_slopes(domains.along(rest)), chosen.T @ shared_slopes(domains)
    leak = signal.T * _Equations(domains, chosen, rest).squared_errors()
    share = np.linalg.pinv(theta.T @ theta, 1e-3, hermitian=True) @ leak
    largest = np.abs(np.linalg.eigvals(share @ signal)).max()
    return chosen + rest @ theta @ share * min(1, _LARGEST_LEAK / max(largest, 1e-12))
