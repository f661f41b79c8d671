"""RICE's appendix C.1: the area of a triangle, with noise that its direction gives away."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray, Scalar
from matplotlib.figure import Figure

from idag_bench.output.files import write_figure
from idag_bench.output.progress import counting
from idag_bench.output.table import Table
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_jax.core.config import check_fields
from rice_jax import consistency_loss

Triangles = Float[Array, "rows 2 2"]
Outputs = Float[Array, "transformations rows"]

CORRELATIONS = np.arange(-3.0, 4.0)
_TRAINING_CORRELATION = -3.0
_SHARPNESS = 0.2
_SIMULATIONS_IN_A_PROGRAM = 20


@dataclass(frozen=True, kw_only=True)
class TriangleConfig:
    """Holds the experiment's settings. The paper gives only the first two."""

    simulations: int = 200
    rows: int = 1000
    test_rows: int = 2000
    consistency_weight: float = 10.0
    restarts: int = 4
    steps: int = 400
    learning_rate: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        check_fields(self, ("simulations", "rows", "test_rows", "restarts", "steps"))


def sample(key: PRNGKeyArray, rows: int, correlation: Any) -> tuple[Triangles, Array]:
    """Draws triangles by Eq. 17. The noise has variance 1 whatever the correlation."""
    corners, own = jax.random.split(key)
    X = jax.random.normal(corners, (rows, 2, 2)) * np.sqrt([1.0, 2.0])
    angle = jnp.abs(jnp.arctan2(X[:, 1].sum(-1), X[:, 0].sum(-1)))
    tell = ndtri(jnp.clip(angle / np.pi, 1e-6, 1 - 1e-6))
    noise = (correlation * tell + jax.random.normal(own, (rows,))) / jnp.sqrt(correlation**2 + 1)
    return X, jnp.abs(jnp.linalg.det(X)) + noise


def transformed(X: Triangles) -> Float[Array, "6 rows 2 2"]:
    """Applies the six transformations, from T₀, the identity, to T₅."""
    cos, sin = np.cos(np.pi / 12), np.sin(np.pi / 12)
    right = (np.diag([1.1, 1 / 1.1]), np.diag([-1.0, 1]), np.array([[1.0, 1], [0, 1]]), -np.eye(2))
    return jnp.stack([X, np.array([[cos, -sin], [sin, cos]]) @ X, *(X @ each for each in right)])


def _monomials(X: Array) -> Float[Array, "15 *rows"]:
    entries = [jnp.ones(X.shape[:-2]), *(X[..., row, column] for row, column in np.ndindex(2, 2))]
    return jnp.stack([entries[i] * entries[j] for i, j in zip(*np.triu_indices(5), strict=True)])


def _model(beta: Float[Array, "2 15"], monomials: Array) -> Array:
    first, second = (jnp.tensordot(part, monomials, 1) for part in beta)
    return jax.nn.relu(first) + second


def _risks(outputs: Outputs, y: Array) -> Array:
    return jnp.square(outputs - y).mean(-1)


def _maximal_risk(outputs: Outputs, y: Array, weight: float) -> Scalar:
    return jax.nn.softmax(_SHARPNESS * _risks(outputs, y)) @ _risks(outputs, y)


def _rice(outputs: Outputs, y: Array, weight: float) -> Scalar:
    own, views = outputs[0, :, None], outputs.T[..., None]
    gap = consistency_loss(own, views, squared=True, maximum="batch", sharpness=_SHARPNESS)
    return _risks(outputs[0], y) + weight * gap


LOSSES: dict[str, Callable[[Outputs, Array, float], Scalar]] = {
    "empirical risk": lambda outputs, y, _: _risks(outputs[0], y),
    "average risk": lambda outputs, y, _: _risks(outputs, y).mean(),
    "maximal risk": _maximal_risk,
    "RICE": _rice,
}


def _simulate(config: TriangleConfig, name: str, number: Array) -> Float[Array, " correlations"]:
    """Runs one repetition. `number` alone seeds it, so every loss gets the same data."""
    data, starts, test = jax.random.split(
        jax.random.fold_in(jax.random.key(config.seed), number), 3
    )
    X, y = sample(data, config.rows, _TRAINING_CORRELATION)
    monomials = _monomials(transformed(X)[: 1 if name == "empirical risk" else None])
    adam = optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps), b2=0.99)

    @jax.vmap
    def losses(beta: Array) -> Scalar:
        return LOSSES[name](_model(beta, monomials), y, config.consistency_weight)

    def step(_: Any, carried: Any) -> Any:
        betas, moments = carried
        updates, moments = adam.update(jax.grad(lambda each: losses(each).sum())(betas), moments)
        return betas + updates, moments

    betas = 0.1 * jax.random.normal(starts, (config.restarts, 2, 15))
    betas, _ = jax.lax.fori_loop(0, config.steps, step, (betas, adam.init(betas)))
    best = betas[jnp.argmin(losses(betas))]
    X, y = jax.vmap(lambda correlation: sample(test, config.test_rows, correlation))(CORRELATIONS)
    return _risks(_model(best, _monomials(X)), y)


def _figure(errors: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, own in errors.items():
        axes.plot(CORRELATIONS, own.mean(0), marker="o", label=name)
    axes.axhline(1, color="grey", linestyle=":", label="the noise's variance")
    axes.set(xlabel="a, which is −3 in training", ylabel="squared error", ylim=(0, None))
    axes.legend()
    return figure


def run(config: TriangleConfig, saved: SavedFigures, out: Path) -> Table:
    errors = {}
    for name in LOSSES:
        simulate = jax.jit(jax.vmap(functools.partial(_simulate, config, name)))
        size, found = min(config.simulations, _SIMULATIONS_IN_A_PROGRAM), []
        with counting(name, config.simulations) as advance:
            for start in range(0, config.simulations, size):
                numbers = start + np.arange(size)
                found += saved.once(f"{name} {start}", lambda: simulate(numbers).tolist())  # noqa: B023
                advance(min(len(found), config.simulations), "")
        errors[name] = np.array(found[: config.simulations])
    write_figure(out / "figure-2.png", _figure(errors), 110)
    rows = [
        [name, *(f"{mean:.2f}" for mean in (*own.mean(0), own.mean(0).max()))]
        for name, own in errors.items()
    ]
    header = ["loss", *(f"a = {a:.0f}" for a in CORRELATIONS), "worst"]
    title = f"Squared error, as the mean of {config.simulations} simulations"
    return Table(title, header, rows, [f"Figure 2 is {out / 'figure-2.png'}"])
