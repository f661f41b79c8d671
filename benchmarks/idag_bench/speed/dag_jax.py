"""Times a constraint with its gradient in JAX: ours, and the plain form by autodiff."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from idag_bench.settings import plugins
from idag_bench.speed.dag_cases import MOST_NODES_BY_AUTODIFF, OURS, Timing, Workload
from idag_bench.speed.timing import milliseconds, repeated_milliseconds
from idag_jax import dag
from idag_jax.dag.matrices import Precision, exact_matmul

Method = Callable[[jax.Array], tuple[jax.Array, Any]]
"""From a graph to h and its gradient."""

_WITH_MASK = f"{OURS}, with the mask"


def _users_function(reference: str) -> Callable[[jax.Array], jax.Array]:
    return plugins.load(reference, "constraint").value


def _exponentials(nodes: int, precision: Precision) -> dict[str, Method]:
    def with_mask(A: jax.Array) -> tuple[jax.Array, jax.Array]:
        h, mask = dag.acyclicity_and_mask(A, precision=precision)
        return h + jnp.sum(jnp.square(mask)), h

    ours = functools.partial(dag.acyclicity, precision=precision)
    methods: dict[str, Method] = {
        OURS: jax.value_and_grad(ours),
        _WITH_MASK: lambda A: jax.grad(with_mask, has_aux=True)(A)[::-1],
        f"{OURS}, fixed schedule": jax.value_and_grad(functools.partial(ours, schedule="fixed")),
    }
    plain = jax.value_and_grad(lambda A: jnp.trace(jax.scipy.linalg.expm(A * A)) - nodes)
    return methods | (
        {"jax.scipy expm, autodiff": plain} if nodes <= MOST_NODES_BY_AUTODIFF else {}
    )


def _methods(work: Workload, precision: Precision) -> dict[str, Method]:
    """Returns the methods to time. The first is the one that the others are compared with."""
    if work.constraint == "exponential":
        return _exponentials(work.nodes, precision)
    built_in: dict[str, Any] = {
        "log_det": functools.partial(dag.log_det, precision=precision),
        "polynomial": functools.partial(dag.polynomial, precision=precision),
        "spectral": dag.spectral,
        "sparse": lambda weights: dag.spectral(
            BCOO((weights, jnp.asarray(work.edges)), shape=(work.nodes,) * 2)
        ),
        "low_rank": lambda factors: dag.low_rank(*factors, precision=precision),
    }
    function = built_in.get(work.constraint) or _users_function(work.constraint)
    return {f"{OURS}, {work.constraint}": jax.value_and_grad(function)}


def _product_milliseconds(work: Workload, example: jax.Array, repeats: int) -> float:
    """Times one product. Of matrices it times a chain of 4, to leave out the dispatch."""

    def square_4_times(X: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, 4, lambda _, X: exact_matmul(X, X), X, unroll=4)

    if work.edges is not None:
        matrix = BCOO((example, jnp.asarray(work.edges)), shape=(work.nodes,) * 2)
        count, call = 1, functools.partial(jax.jit(BCOO.__matmul__), matrix, jnp.ones(work.nodes))
    elif work.constraint == "low_rank":
        count, call = 1, functools.partial(jax.jit(lambda U, V: exact_matmul(V.T, U)), *example)
    else:  # These powers neither grow nor vanish.
        mean = jnp.full_like(example, 1 / work.nodes)
        count, call = 4, functools.partial(jax.jit(square_4_times), mean)
    call().block_until_ready()
    times = repeated_milliseconds(lambda: call().block_until_ready(), repeats)
    return float(np.median(times)) / count


def time_jax(work: Workload, repeats: int, precision: Precision) -> list[Timing]:
    graphs, device = jax.device_put(work.graphs), jax.devices()[0].device_kind
    example = next(iter(graphs.values()))
    product = _product_milliseconds(work, example, repeats)
    is_stack = example.ndim == 3 and work.constraint != "low_rank"

    def measure(name: str, method: Method) -> Iterator[Timing]:
        function = jax.jit(jax.vmap(method) if is_stack else method)
        with plugins.user_errors(f"{work.constraint} fails as a function of A under jit and grad"):
            compile_ms = milliseconds(lambda: function.lower(example).compile())
        memory: Any = function.lower(example).compile().memory_analysis()
        held = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / example.nbytes
        for graph, A in graphs.items():
            h, gradient = jax.device_get(function(A))
            times = repeated_milliseconds(lambda: function(A)[1].block_until_ready(), repeats)  # noqa: B023
            gradient = None if name == _WITH_MASK else gradient
            yield Timing(name, graph, device, times, product, h, gradient, compile_ms, held)

    return [timing for entry in _methods(work, precision).items() for timing in measure(*entry)]


def users_truth(work: Workload, name: str) -> tuple[Any, Any]:
    """Computes a user's constraint and its gradient in float64, on the CPU."""
    function, A = jax.value_and_grad(_users_function(work.constraint)), work.graphs[name]
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get((jax.vmap(function) if A.ndim == 3 else function)(A.astype(float)))
