"""The ways to compute h and its gradient that `idag bench dag` times."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.speed.timing import median_milliseconds, milliseconds

Matrices = dict[str, NDArray[np.float32]]

LAYER = "idag_jax"
WHOLE_LAYER = "idag_jax, with the mask"


@dataclass(frozen=True)
class Timing:
    """Holds the measurements of one method on one matrix."""

    method: str
    matrix: str
    device: str
    compile_ms: float | None
    median_ms: float
    product_ms: float
    """One matrix product in the same library."""
    h: float
    gradient: NDArray[np.float32] | None


def _per_product(chain: Callable[[], Any], length: int, repeats: int) -> float:
    """Times one product within a chain, as an exponential runs them, to leave out dispatch."""
    chain()
    return median_milliseconds(chain, repeats) / length


def time_jax(matrices: Matrices, repeats: int) -> list[Timing]:
    import jax
    import jax.numpy as jnp

    from idag_jax import dag

    def with_mask(A: jax.Array) -> tuple[jax.Array, jax.Array]:
        h, mask = dag.acyclicity_and_mask(A)
        return h + jnp.sum(jnp.square(mask)), h

    def by_autodiff(A: jax.Array) -> jax.Array:
        return jnp.trace(jax.scipy.linalg.expm(A * A)) - len(A)

    methods: dict[str, Callable[[jax.Array], Any]] = {
        LAYER: jax.value_and_grad(dag.acyclicity),
        WHOLE_LAYER: lambda A: jax.grad(with_mask, has_aux=True)(A)[::-1],
        "jax.scipy expm, autodiff": jax.value_and_grad(by_autodiff),
    }
    example = jnp.asarray(next(iter(matrices.values())))
    mean = jnp.full_like(example, 1 / len(example))  # Its powers neither grow nor vanish.
    square_4_times = jax.jit(
        lambda X: jax.lax.fori_loop(
            0, 4, lambda _, X: jnp.dot(X, X, precision="highest"), X, unroll=4
        )
    )
    product = _per_product(lambda: square_4_times(mean).block_until_ready(), 4, repeats)

    def measure(method: str, compiled: Any, compile_ms: float, name: str) -> Timing:
        A = jnp.asarray(matrices[name])
        h, gradient = jax.device_get(compiled(A))
        median = median_milliseconds(lambda: jax.block_until_ready(compiled(A)), repeats)
        device = jax.devices()[0].device_kind
        gradient = None if method == WHOLE_LAYER else gradient
        return Timing(method, name, device, compile_ms, median, product, float(h), gradient)

    jitted = {method: jax.jit(function) for method, function in methods.items()}
    compile_ms = {
        method: milliseconds(lambda: function.lower(example).compile())  # noqa: B023
        for method, function in jitted.items()
    }
    return [measure(m, jitted[m], compile_ms[m], name) for name in matrices for m in methods]


def time_torch(matrices: Matrices, repeats: int) -> list[Timing]:
    import torch

    on_gpu = torch.cuda.is_available()
    device, device_name = ("cuda", torch.cuda.get_device_name()) if on_gpu else ("cpu", "cpu")

    def finished(result: Any) -> Any:
        if on_gpu:
            torch.cuda.synchronize()
        return result

    def by_autograd(A: Any) -> Any:
        A = A.detach().requires_grad_()
        h = torch.linalg.matrix_exp(A * A).trace() - len(A)
        return h.detach(), torch.autograd.grad(h, A)[0]

    def closed_form(A: Any) -> Any:
        E = torch.linalg.matrix_exp(A * A)
        return E.trace() - len(A), 2 * A * E.T

    def as_the_authors(A: Any) -> Any:
        """Takes an exponential each for h, the prototypes' mask, and the batch's mask."""
        A = A.detach().requires_grad_()
        h, mask = (torch.linalg.matrix_exp(A * A) for _ in range(2))
        h = h.trace() - len(A)
        detached = torch.linalg.matrix_exp((A * A).detach())
        torch.autograd.grad(h + (mask[-1, :-1] * detached[-1, :-1]).sum(), A)
        return h.detach(), None

    def by_hand(A: Any) -> Any:
        """Computes exp − I to degree 9 in four products, with scaling and squaring."""
        M = A * A
        squarings = max(math.ceil(math.log2(float(M.sum(0).max()) or 1)), 0)
        X = M / 2**squarings
        X2 = X @ X
        X3 = X2 @ X

        def terms(first: int) -> Any:
            a, b, c = (1 / math.factorial(first + at) for at in range(3))
            return (a * X).add_(X2, alpha=b).add_(X3, alpha=c)

        F = terms(1).addmm_(X3, terms(4).addmm_(X3, terms(7)))
        for _ in range(squarings):
            F = torch.addmm(F, F, F, beta=2)
        h = F.trace()
        F.diagonal().add_(1)
        return h, 2 * A * F.T

    size = len(next(iter(matrices.values())))
    mean = torch.full((size, size), 1 / size, device=device)
    product = _per_product(lambda: finished(mean @ mean @ mean @ mean @ mean), 4, repeats)

    def measure(method: str, function: Callable[[Any], Any], name: str) -> Timing:
        A = torch.from_numpy(matrices[name]).to(device)
        h, gradient = function(A)
        median = median_milliseconds(lambda: finished(function(A)), repeats)
        gradient = None if gradient is None else gradient.cpu().numpy()
        return Timing(method, name, device_name, None, median, product, float(h), gradient)

    methods = {
        "PyTorch, autograd": by_autograd,
        "PyTorch, closed form": closed_form,
        "PyTorch, Taylor by hand": by_hand,
        "PyTorch, with the authors' masks": as_the_authors,
    }
    return [measure(method, methods[method], name) for name in matrices for method in methods]
