"""The solver of appendix E.5: L-BFGS-B on A⁺ and A⁻ ≥ 0, inside an augmented Lagrangian."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar
from threadpoolctl import threadpool_limits

from idag_jax.dag.acyclicity import acyclicity
from idag_jax.dag.constraints import Constraint, constraint_function
from idag_jax.dag.discovery.model.problem import Edges, Floats
from idag_jax.dag.lagrangian import (
    Lagrangian,
    Schedule,
    constraint_loss,
    init_lagrangian,
    update_lagrangian,
)

_SCHEDULE = Schedule(max_penalty=1e16)
_MAX_UPDATES = 60

Loss = Callable[..., Scalar]


class Solution(NamedTuple):
    """The unpruned weights, whether h met the tolerance, and a record of each outer update."""

    adjacency: Floats
    converged: bool
    history: list[dict[str, float]]


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.value_and_grad, argnums=2, has_aux=True)
def _objective(
    loss: Loss, constraint: Constraint, A: Array, data: Any, lagrangian: Lagrangian
) -> tuple[Scalar, Any]:
    fit, h = loss(A, *data), constraint_function(constraint)(A)
    return fit + constraint_loss(lagrangian, h), (fit, h)


def _float64_device() -> Any:
    """Returns the CPU, since a TPU has no float64 and most GPUs little, or else a GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:  # JAX_PLATFORMS leaves it out.
        if (device := jax.local_devices()[0]).platform == "tpu":
            raise ValueError(
                "Discovery needs float64, which a TPU lacks. Set JAX_PLATFORMS=tpu,cpu."
            ) from error
        return device


def solve(
    loss: Loss,
    data: tuple[Any, ...],
    allowed: Edges,
    sparsity: Floats | float,
    *,
    iterations: int,
    tolerance: float,
    start: Floats | None = None,
    penalty: float = 1.0,
    constraint: Constraint = "exponential",
) -> Solution:
    """Minimises ``loss(A, *data) + sparsity·|A|`` subject to h(A) = 0, in float64.

    Each update of the Lagrangian follows at most `iterations` of L-BFGS-B.
    """
    from scipy.optimize import Bounds, minimize  # Slow to import, and training does not need it.

    l1_weights = np.tile(np.broadcast_to(sparsity, allowed.shape)[allowed], 2)
    edges = (np.zeros(allowed.shape) if start is None else start)[allowed]
    parts = np.maximum(np.concatenate([edges, -edges]), 0)

    def matrix(parts: Floats) -> Floats:
        A = np.zeros(allowed.shape)
        A[allowed] = parts[: len(edges)] - parts[len(edges) :]
        return A

    def value_and_gradient(parts: Floats) -> tuple[float, Floats]:
        (value, _), gradient = _objective(loss, constraint, matrix(parts), data, lagrangian)
        by_edge = np.asarray(gradient)[allowed]
        if not (np.isfinite(value) and np.isfinite(by_edge).all()):
            return 1e100, np.zeros_like(parts)  # The line search overshot; this makes it retreat.
        return float(value) + l1_weights @ parts, np.concatenate([by_edge, -by_edge]) + l1_weights

    history: list[dict[str, float]] = []
    # BLAS threads that spin while waiting would take the cores from XLA's.
    with jax.default_device(_float64_device()), jax.enable_x64(), threadpool_limits(1, "blas"):
        data, lagrangian = jax.device_put(data), init_lagrangian(penalty, jnp.float64)
        while len(edges) and len(history) < _MAX_UPDATES:
            result = minimize(
                value_and_gradient,
                parts,
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(0, np.inf),
                options={"maxiter": iterations, "maxcor": 5},
            )
            parts = result.x
            (_, (fit, h)), _ = _objective(loss, constraint, matrix(parts), data, lagrangian)
            if constraint == "spectral" and (cycles := acyclicity(matrix(parts))) <= tolerance:
                h = cycles  # The radius is a root of a cycle's weight, so it never gets as small.
            record = {"score": fit, "h": h, **lagrangian._asdict(), "iterations": result.nit}
            history.append({k: float(v) for k, v in record.items() if k != "last_violation"})
            if h <= tolerance or lagrangian.penalty >= _SCHEDULE.max_penalty:
                break
            lagrangian = update_lagrangian(lagrangian, h, _SCHEDULE)
    return Solution(matrix(parts), not history or history[-1]["h"] <= tolerance, history)
