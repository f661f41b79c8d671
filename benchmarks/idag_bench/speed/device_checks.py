"""`idag doctor`'s checks that the devices agree with a CPU. Each returns a relative error."""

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


def _relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest difference between two pytrees, over the largest expected value."""
    a, b = (_flat(hosts.local(tree)) for tree in (actual, expected))
    return float(np.abs(a - b).max() / np.abs(b).max())


def _flat(tree: Any) -> Any:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)


def max_over_processes(error: float) -> float:
    return float(np.max(hosts.all_gather(error)))


def dag_layer() -> float:
    """Compares the layer with SciPy on a near-DAG, where h needs full-precision products."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(129, 129)) * np.where(np.tri(129, k=-1), 0.1, 1e-4)
    A = A.astype(np.float32).astype(float)
    exponential = scipy.linalg.expm(A * A)
    expected = np.trace(exponential) - len(A), 2 * A * exponential.T, exponential

    @jax.jit
    def layer(A: Any) -> Any:
        return *jax.value_and_grad(idag_jax.acyclicity)(A), idag_jax.total_effects(A)

    results = (layer(jax.device_put(A.astype("f"), device)) for device in jax.local_devices())
    return float(np.max([list(map(_relative_error, actual, expected)) for actual in results]))


def collectives() -> float:
    """Gives each device one number, and checks their sum and their gathered order."""
    layout, numbers = Layout(), np.arange(1, jax.device_count() + 1, dtype=np.float32)

    @jax.jit
    @jax.shard_map(
        mesh=layout.replicated.mesh, out_specs=PartitionSpec(), in_specs=PartitionSpec("batch")
    )
    def exchange(local: Any) -> Any:
        gap = jnp.abs(jax.lax.all_gather(local, "batch", tiled=True) - numbers).max()
        return jax.lax.psum(local, "batch") + jax.lax.pmax(gap, "batch")

    sharded = layout.shard(numbers[hosts.local_rows(len(numbers))])
    return _relative_error(exchange(sharded), numbers.sum())


def training_step(precision: str | None = "highest") -> float:
    """Compares the update of one iDAG step on all devices with that on one CPU."""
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
    def update(state: Any, batch: Any) -> Any:
        return jax.tree.map(jnp.subtract, algorithm.step(state, batch)[0].params, state.params)

    with jax.default_matmul_precision("highest"):
        state = jax.device_get(jax.jit(algorithm.init)(jax.random.key(0), batch))
        expected = update(*jax.device_put((state, batch), cpu))
    local = jax.tree.map(lambda whole: whole[hosts.local_rows(rows)], batch)
    with jax.default_matmul_precision(precision):
        sharded_update = jax.jit(update, out_shardings=layout.replicated)
        actual = sharded_update(layout.replicate(state), layout.shard(local))
    return _relative_error(actual, expected)


def step_at_training_precision() -> float:
    """Checks that step at training's precision: TF32 on recent GPUs, and bfloat16 on TPUs."""
    return training_step(jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


CHECKS: dict[str, tuple[Callable[[], float], float]] = {
    "the DAG layer, against SciPy in float64": (dag_layer, 1e-4),
    "the collectives": (collectives, 1e-6),
    "a step on all devices, against one CPU": (training_step, 1e-3),
    "that step, at the precision that training uses": (step_at_training_precision, 1e-1),
}
"""Each check and its tolerance, by description."""
