"""Checks that the devices compute what a CPU does. Each gives its largest relative error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax.sharding import PartitionSpec

import idag_jax
from idag_jax.training import hosts
from idag_jax.training.sharding import Layout


def _error(actual: Any, expected: Any) -> float:
    found, wanted = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(hosts.local(each))]).astype(
            float
        )
        for each in (actual, expected)
    )
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


def worst_of_all_processes(error: float) -> float:
    return float(np.max(hosts.from_all(error)))


def dag_layer() -> float:
    """Takes a graph close to a DAG, where h is lost unless the products are in full precision."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(129, 129)) * np.where(np.tri(129, k=-1), 0.1, 1e-4)
    A = A.astype(np.float32).astype(float)
    exponential = scipy.linalg.expm(A * A)
    expected = np.trace(exponential) - len(A), 2 * A * exponential.T, exponential

    @jax.jit
    def layer(A: Any) -> Any:
        return *jax.value_and_grad(idag_jax.acyclicity)(A), idag_jax.total_effects(A)

    on_each = (layer(jax.device_put(A.astype("f"), device)) for device in jax.local_devices())
    return float(np.max([list(map(_error, found, expected)) for found in on_each]))


def collectives() -> float:
    """Each device holds its own number. All must see the sum, and every number in order."""
    layout, numbers = Layout(), np.arange(1, jax.device_count() + 1, dtype=np.float32)

    @jax.jit
    @jax.shard_map(
        mesh=layout.replicated.mesh, out_specs=PartitionSpec(), in_specs=PartitionSpec("batch")
    )
    def exchange(own: Any) -> Any:
        gap = jnp.abs(jax.lax.all_gather(own, "batch", tiled=True) - numbers).max()
        return jax.lax.psum(own, "batch") + jax.lax.pmax(gap, "batch")

    return _error(exchange(layout.shard(numbers[hosts.own_rows(len(numbers))])), numbers.sum())


def training_step(precision: str | None = "highest") -> float:
    """Compares how far the parameters move, in a step of iDAG on a small convolutional network."""
    rng, rows = np.random.default_rng(0), 8 * jax.device_count()
    x, y = rng.random((rows, 2, 12, 12, 3), np.float32), rng.integers(3, size=(rows, 2), dtype="i")
    algorithm = idag_jax.idag(
        idag_jax.backbones.ConvNet((8, 8)),
        task=idag_jax.Classification(3),
        config=idag_jax.IdagConfig(warmup_steps=0),
        optimizer=optax.sgd(1.0),
    )
    batch, cpu, layout = {"x": x, "y": y}, jax.local_devices(backend="cpu")[0], Layout()

    @jax.jit
    def moves(state: Any, batch: Any) -> Any:
        return jax.tree.map(jnp.subtract, algorithm.step(state, batch)[0].params, state.params)

    with jax.default_matmul_precision("highest"):
        state = jax.device_get(jax.jit(algorithm.init)(jax.random.key(0), batch))
        expected = moves(*jax.device_put((state, batch), cpu))
    own = jax.tree.map(lambda whole: whole[hosts.own_rows(rows)], batch)
    with jax.default_matmul_precision(precision):
        found = jax.jit(moves, out_shardings=layout.replicated)(
            layout.replicate(state), layout.shard(own)
        )
    return _error(found, expected)


def step_as_trained() -> float:
    """Takes the step at the precision that training uses: TF32 on recent GPUs, bfloat16 on TPUs."""
    return training_step(jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


CHECKS: dict[str, tuple[Callable[[], float], float]] = {
    "the DAG layer, against SciPy in float64": (dag_layer, 1e-4),
    "the collectives": (collectives, 1e-6),
    "a step on all devices, against one CPU": (training_step, 1e-3),
    "that step, at the precision that training uses": (step_as_trained, 1e-1),
}
"""By name, each check and the error that it allows."""
