"""Times h and its gradient under `jit`, beside `jax.scipy`, and checks both against float64."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import idag_jax


def by_jax_scipy(A):
    return jnp.trace(jax.scipy.linalg.expm(A * A)) - len(A)


def near_dag(nodes):
    """A random DAG with weak edges backward, as a graph is late in training."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(nodes, nodes)) / np.sqrt(nodes)
    return (np.tril(weights, -1) + 1e-3 * np.triu(weights, 1)).astype(np.float32)


def milliseconds(function, A, repeats=10):
    jax.block_until_ready(function(A))  # The first call compiles.
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function(A))  # JAX returns before the work is done.
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


print(f"On {jax.devices()[0].device_kind}")
print("nodes  function        ms  relative error of h")
for nodes in (65, 257, 513):
    A = near_dag(nodes)
    exact = np.trace(scipy.linalg.expm(A.astype(np.float64) ** 2)) - nodes
    A = jax.device_put(A)
    for name, h in (("idag_jax", idag_jax.acyclicity), ("jax.scipy", by_jax_scipy)):
        with_gradient = jax.jit(jax.value_and_grad(h))
        error = abs(float(with_gradient(A)[0]) / exact - 1)
        print(f"{nodes:5}  {name:9} {milliseconds(with_gradient, A):8.2f}  {error:.0e}")
