"""RICE's appendix C.1: the area of a triangle, with noise that depends on its direction."""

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

from idag_bench.output.figures import new_figure
from idag_bench.output.files import write_figure
from idag_bench.output.progress import progress_bar
from idag_bench.output.table import Table
from idag_bench.settings.parsing import Settings, build_config, settings_of
from idag_bench.studies.reproduce.experiment import Overrides, SavedResults
from idag_jax.core.config import check_fields
from rice_jax import consistency_loss

Triangles = Float[Array, "rows 2 2"]
Outputs = Float[Array, "transformations rows"]

FIGURE = "figure-2.png"
CORRELATIONS = np.arange(-3.0, 4.0)
_TRAINING_CORRELATION = -3.0
_SHARPNESS = 0.2
_SIMULATIONS_AT_ONCE = 20


@dataclass(frozen=True, kw_only=True)
class TriangleConfig:
    """The experiment's settings. The paper gives only the first two."""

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
    corner_key, noise_key = jax.random.split(key)
    X = jax.random.normal(corner_key, (rows, 2, 2)) * np.sqrt([1.0, 2.0])
    angle = jnp.abs(jnp.arctan2(X[:, 1].sum(-1), X[:, 0].sum(-1)))
    direction = ndtri(jnp.clip(angle / np.pi, 1e-6, 1 - 1e-6))  # A standard normal variable.
    noise = correlation * direction + jax.random.normal(noise_key, (rows,))
    return X, jnp.abs(jnp.linalg.det(X)) + noise / jnp.sqrt(correlation**2 + 1)


def transformed(X: Triangles) -> Float[Array, "6 rows 2 2"]:
    """Applies the six transformations, from T₀, the identity, to T₅."""
    cos, sin = np.cos(np.pi / 12), np.sin(np.pi / 12)
    right = (np.diag([1.1, 1 / 1.1]), np.diag([-1.0, 1]), np.array([[1.0, 1], [0, 1]]), -np.eye(2))
    return jnp.stack([X, np.array([[cos, -sin], [sin, cos]]) @ X, *(X @ M for M in right)])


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
    originals, views = outputs[0, :, None], outputs.T[..., None]
    gap = consistency_loss(originals, views, squared=True, maximum="batch", sharpness=_SHARPNESS)
    return _risks(outputs[0], y) + weight * gap


LOSSES: dict[str, Callable[[Outputs, Array, float], Scalar]] = {
    "empirical risk": lambda outputs, y, _: _risks(outputs[0], y),
    "average risk": lambda outputs, y, _: _risks(outputs, y).mean(),
    "maximal risk": _maximal_risk,
    "RICE": _rice,
}


def _simulate(config: TriangleConfig, name: str, number: Array) -> Float[Array, " correlations"]:
    """Returns one simulation's test errors. `number` seeds it, so every loss gets the same data."""
    key = jax.random.fold_in(jax.random.key(config.seed), number)
    data_key, start_key, test_key = jax.random.split(key, 3)
    X, y = sample(data_key, config.rows, _TRAINING_CORRELATION)
    monomials = _monomials(transformed(X)[: 1 if name == "empirical risk" else None])
    adam = optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps), b2=0.99)

    @jax.vmap
    def losses(beta: Array) -> Scalar:
        return LOSSES[name](_model(beta, monomials), y, config.consistency_weight)

    def step(_: Any, carried: Any) -> Any:
        betas, moments = carried
        updates, moments = adam.update(jax.grad(lambda b: losses(b).sum())(betas), moments)
        return betas + updates, moments

    betas = 0.1 * jax.random.normal(start_key, (config.restarts, 2, 15))
    betas, _ = jax.lax.fori_loop(0, config.steps, step, (betas, adam.init(betas)))
    best = betas[jnp.argmin(losses(betas))]
    X, y = jax.vmap(lambda a: sample(test_key, config.test_rows, a))(CORRELATIONS)
    return _risks(_model(best, _monomials(X)), y)


def _figure(errors: dict[str, Any]) -> Figure:
    figure = new_figure(7, 4.5)
    axes = figure.subplots()
    for name, means in errors.items():
        axes.plot(CORRELATIONS, means, marker="o", label=name)
    axes.axhline(1, color="grey", linestyle=":", label="the noise's variance")
    axes.set(xlabel="a, which is −3 in training", ylabel="squared error", ylim=(0, None))
    axes.legend()
    return figure


def _mean_errors(config: TriangleConfig, name: str, saved: SavedResults) -> Any:
    """Returns a loss's test error at each correlation, as the mean over the simulations."""
    simulate = jax.jit(jax.vmap(functools.partial(_simulate, config, name)))
    size, errors = min(config.simulations, _SIMULATIONS_AT_ONCE), []
    with progress_bar(name, config.simulations) as advance:
        for start in range(0, config.simulations, size):
            numbers = start + np.arange(size)
            errors += saved.once(f"{name} {start}", lambda n: simulate(n).tolist(), numbers)
            advance(min(len(errors), config.simulations), "")
    return np.mean(errors[: config.simulations], axis=0)


def run(tables: Settings, changes: Overrides, out: Path) -> list[Table]:
    config = build_config(changes.applied_to(tables), TriangleConfig)
    saved = SavedResults(out, settings_of(config))
    errors = {name: _mean_errors(config, name, saved) for name in LOSSES}
    write_figure(out / FIGURE, _figure(errors), 110)
    rows = [[name, *map("{:.2f}".format, (*means, max(means)))] for name, means in errors.items()]
    header = ["loss", *(f"a = {a:.0f}" for a in CORRELATIONS), "worst"]
    title = f"Squared error, as the mean of {config.simulations} simulations"
    return [Table(title, header, rows, [f"Figure 2 is {out / FIGURE}"])]
