"""Simulated data whose causes are known."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Sample = tuple[Floats, NDArray[np.integer]]
"""Rows, and the domain of each."""

CAUSE, EFFECT, LABEL = range(3)

# ξ_y, and for each of three domains σ_x, ξ_s and σ_s. The label's own noise is 1.
LABEL_SETTINGS = {
    "equal noise": (1.0, (1.0, 1.0, 1.0), (0.5, 1.0, 1.5), (1.0, 1.0, 1.0)),
    "quiet child": (1.0, (0.5, 1.0, 2.0), (0.8, 1.0, 1.2), (0.1, 0.2, 0.3)),
    "weak link": (0.2, (0.5, 1.0, 2.0), (0.2, 0.4, 0.6), (0.2, 0.2, 0.2)),
}


def cause_label_effect(setting: str, rows: int, rng: np.random.Generator) -> Sample:
    """Simulates a label with one cause and one effect, in three domains (iDAG Eq. 17-19).

    Draws `z_y = σ_x·ε₁`, `y = ξ_y·z_y + ε₂` and `z_s = ξ_s·y + σ_s·ε₃`, with standard normal ε.

    Args:
        setting: "equal noise", "quiet child" or "weak link", which set the ξ and σ of each domain.
        rows: The number of rows from each domain.
        rng: The source of randomness.

    Returns:
        A [3·rows, 3] array with columns z_y, z_s and y, and each row's domain, [3·rows].

    Example:
        >>> X, domains = cause_label_effect("weak link", 100, np.random.default_rng(0))
        >>> X.shape, domains.shape
        ((300, 3), (300,))
    """
    link, *by_domain = LABEL_SETTINGS[setting]
    spread, slope, noise = (np.repeat(values, rows) for values in by_domain)
    cause = spread * rng.standard_normal(len(spread))
    label = link * cause + rng.standard_normal(len(spread))
    effect = slope * label + noise * rng.standard_normal(len(spread))
    return np.column_stack([cause, effect, label]), np.repeat(np.arange(3), rows)


def random_dag(
    kind: Literal["random", "scale-free"], nodes: int, rng: np.random.Generator
) -> Floats:
    """Draws a DAG with about two edges for each node, and weights of ±0.5 to ±2.

    Args:
        kind: "random" draws edges uniformly. "scale-free" favours well connected causes.
        nodes: The number of nodes. Their order is shuffled.
        rng: The source of randomness.

    Returns:
        A [nodes, nodes] matrix whose entry [i, j] is the effect of node j on node i.

    Example:
        >>> idag_jax.dag.is_acyclic(random_dag("random", 10, np.random.default_rng(0)))
        True
    """
    edges = np.zeros((nodes, nodes), bool)
    if kind == "random":
        pairs = np.column_stack(np.tril_indices(nodes, -1))
        edges[tuple(rng.permutation(pairs)[: 2 * nodes].T)] = True
    else:
        for node in range(1, nodes):  # Each new node is caused by two that are well connected.
            degree = 1 + (edges.sum(0) + edges.sum(1))[:node]
            causes = rng.choice(node, min(node, 2), replace=False, p=degree / degree.sum())
            edges[node, causes] = True
    weights = edges * rng.uniform(0.5, 2, edges.shape) * rng.choice([-1, 1], edges.shape)
    order = rng.permutation(nodes)
    return weights[np.ix_(order, order)]


def sample(A: Floats, noise: Floats) -> Floats:
    """Solves v = Av + noise for each row."""
    return np.linalg.solve(np.eye(len(A)) - A, noise.T).T


def shifted_domains(A: Floats, target: int, rows: int, rng: np.random.Generator) -> Sample:
    """Samples a linear DAG in three domains, between which the target's mechanism stays the same.

    Each row solves `v = Av + noise`. In the second and third domains, about half of the other
    nodes get a different mean and noise level.

    Args:
        A: [n, n], where `A[i, j]` is the effect of node j on node i.
        target: The node that is never shifted.
        rows: The number of rows from each domain.
        rng: The source of randomness.

    Returns:
        A [3·rows, n] array, and each row's domain, [3·rows].

    Example:
        >>> rng = np.random.default_rng(0)
        >>> X, domains = shifted_domains(random_dag("random", 10, rng), 0, 100, rng)
        >>> X.shape
        (300, 10)
    """
    parts = [sample(A, rng.standard_normal((rows, len(A))))]
    for _ in range(2):
        shifted = (rng.random(len(A)) < 0.5) & (np.arange(len(A)) != target)
        spread = np.where(shifted, 2 ** rng.uniform(-1, 1, len(A)), 1)
        mean = shifted * rng.standard_normal(len(A))
        parts.append(sample(A, rng.normal(mean, spread, (rows, len(A)))))
    return np.concatenate(parts), np.repeat(np.arange(3), rows)


def flipping_effects(
    strengths: Sequence[float],
    rows: int,
    rng: np.random.Generator,
    *,
    classes: int = 3,
    causes: int = 5,
    effects: int = 5,
    jitter: float = 0.0,
) -> tuple[Floats, NDArray[np.integer], float]:
    """Simulates vectors that mix a label's causes with effects whose strength varies by domain.

    Args:
        strengths: For each domain, the factor on the effects. A negative one reverses them.
        rows: The number of rows from each domain.
        rng: The source of randomness.
        classes: The number of classes.
        causes: The number of dimensions that cause the label.
        effects: The number of dimensions that the label causes.
        jitter: How far each class's effect also moves at random from domain to domain.

    Returns:
        x, [rows, domain, causes + effects]; y, [rows, domain]; and the best accuracy that the
        causes allow.

    Example:
        >>> x, y, best = flipping_effects([2.0, 1.0, -1.0], 100, np.random.default_rng(0))
        >>> x.shape, y.shape
        ((100, 3, 10), (100, 3))
    """
    shape = (rows, len(strengths))
    cause = rng.standard_normal((*shape, causes))
    logits = cause @ (2.5 * np.linalg.qr(rng.standard_normal((causes, classes)))[0])
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1)
    means = np.linalg.qr(rng.standard_normal((effects, classes)))[0].T
    means = means * np.reshape(strengths, (-1, 1, 1))
    means += jitter * rng.standard_normal(means.shape)
    effect = means[np.arange(len(strengths)), y] + rng.standard_normal((*shape, effects))
    mixing = rng.standard_normal((causes + effects,) * 2)
    x = np.concatenate([cause, effect], axis=-1) @ mixing / np.sqrt(len(mixing))
    return x, y, float(np.mean(logits.argmax(-1) == y))


class Planted(NamedTuple):
    """Holds a sample of `planted_graph`, and the truth about it."""

    latents: Floats
    """[rows, domain, 16]"""
    y: NDArray[np.integer]
    """[rows, domain]"""
    roles: NDArray[np.str_]
    """The role of each latent: "parent", "indirect cause", "effect" or "noise"."""
    edges: Floats
    """[16, 16]: entry [i, j] is the effect of latent j on latent i. Only causes have any."""
    mixing: Floats
    """[16, 16]: `latents @ mixing` is the mixed view."""
    best: NDArray[np.integer]
    """[rows, domain]: the likeliest class, given the causes."""


def planted_graph(
    rows: int,
    rng: np.random.Generator,
    *,
    strengths: Sequence[float] = (0.5, 1.0, 1.5),
    classes: int = 3,
) -> Planted:
    """Simulates a label with six causes, four effects and six unrelated latents, in any order.

    Four causes are the label's parents, and the other two each cause two of those. The causes and
    the unrelated latents have a different mean and spread in each domain. After the training
    domains comes an unseen one, where two effects are reversed and the other two vanish.

    Args:
        rows: The number of rows from each domain.
        rng: The source of randomness.
        strengths: For each training domain, the factor on the effects.
        classes: The number of classes.

    Returns:
        A named tuple of `latents`, [rows, domain, 16]; `y`; each latent's role in `roles`; the
        `edges` among them; a `mixing` matrix; and in `best` the likeliest class, given the causes.

    Example:
        >>> planted = planted_graph(100, np.random.default_rng(0))
        >>> (planted.latents @ planted.mixing).shape, int(sum(planted.roles == "effect"))
        ((100, 4, 16), 4)
    """
    roles = np.repeat(["indirect cause", "parent", "effect", "noise"], [2, 4, 4, 6])
    size, domains = len(roles), len(strengths) + 1
    parents, effects = roles == "parent", roles == "effect"

    def contrasts(count: int) -> Floats:
        """Draws [count, classes] weights, each row with mean 0 and standard deviation 1."""
        drawn = rng.standard_normal((count, classes))
        return (drawn - drawn.mean(1, keepdims=True)) / drawn.std(1, keepdims=True)

    edges = np.zeros((size, size))
    edges[[2, 3, 4, 5], [0, 0, 1, 1]] = rng.uniform(0.5, 1, 4) * rng.choice([-1, 1], 4)
    means = rng.normal(0, 0.5, (domains, size)) * ~effects
    spreads = 2 ** (rng.uniform(-0.5, 0.5, (domains, size)) * ~effects)
    noise = rng.normal(means, spreads, (rows, domains, size))
    latents = sample(edges, noise.reshape(-1, size)).reshape(noise.shape)
    logits = latents[..., parents] @ (0.75 * contrasts(4))
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1)
    factors = np.vstack([np.outer(strengths, np.ones(4)), [-1, -1, 0, 0]])
    latents[..., effects] += factors * contrasts(4).T[y]
    order, mixing = rng.permutation(size), rng.standard_normal((size, size)) / np.sqrt(size)
    edges = edges[np.ix_(order, order)]
    return Planted(latents[..., order], y, roles[order], edges, mixing, logits.argmax(-1))
