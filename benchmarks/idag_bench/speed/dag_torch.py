"""Times each constraint with its gradient in PyTorch, in its usual and its fastest forms."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from idag_bench.speed.dag_cases import MOST_NODES_BY_AUTODIFF, Timing, Workload
from idag_bench.speed.timing import repeated_milliseconds

Method = Callable[[Any], Any]
"""From a graph to h and its gradient."""

_POWER_ITERATIONS = 15


def _trace(E: Any) -> Any:
    return E.trace() if E.ndim == 2 else E.diagonal(0, 1, 2).sum(1)


def _identity(A: Any) -> Any:
    return torch.eye(A.shape[-1], device=A.device)


def _exponential_by_autograd(A: Any) -> Any:
    A = A.detach().requires_grad_()
    h = _trace(torch.linalg.matrix_exp(A * A)) - A.shape[-1]
    return h.detach(), torch.autograd.grad(h.sum(), A)[0]


def _exponential(A: Any) -> Any:
    E = torch.linalg.matrix_exp(A * A)
    return _trace(E) - A.shape[-1], 2 * A * E.mT


def _as_the_authors(A: Any) -> Any:
    """Takes an exponential each for h, the prototypes' mask, and the batch's mask."""
    A = A.detach().requires_grad_()
    h, mask = (torch.linalg.matrix_exp(A * A) for _ in range(2))
    h = _trace(h) - A.shape[-1]
    detached = torch.linalg.matrix_exp((A * A).detach())
    torch.autograd.grad(h.sum() + (mask[..., -1, :-1] * detached[..., -1, :-1]).sum(), A)
    return h.detach(), None


def _taylor_series(A: Any) -> Any:
    """Computes exp − I to degree 9 in four products, with scaling and squaring."""
    M = A * A
    squarings = max(math.ceil(math.log2(float(M.sum(-2).max()) or 1)), 0)
    X = M / 2**squarings
    X2 = X @ X
    X3 = X2 @ X

    def terms(first: int) -> Any:
        a, b, c = (1 / math.factorial(first + at) for at in range(3))
        return (a * X).add_(X2, alpha=b).add_(X3, alpha=c)

    add_product = torch.Tensor.addmm_ if A.ndim == 2 else torch.Tensor.baddbmm_
    F = add_product(terms(1), X3, add_product(terms(4), X3, terms(7)))
    for _ in range(squarings):
        F = (torch.addmm if A.ndim == 2 else torch.baddbmm)(F, F, F, beta=2)
    h = _trace(F)
    F.diagonal(0, -2, -1).add_(1)
    return h, 2 * A * F.mT


def _slogdet_and_inverse(A: Any) -> Any:
    shifted = _identity(A) - A * A
    return -torch.linalg.slogdet(shifted)[1], 2 * A * torch.linalg.inv(shifted).mT


def _one_factorisation(A: Any) -> Any:
    LU, pivots = torch.linalg.lu_factor(_identity(A) - A * A)
    inverse = torch.linalg.lu_solve(LU, pivots, _identity(A).expand_as(A), adjoint=True)
    return -LU.diagonal(0, -2, -1).abs().log().sum(-1), 2 * A * inverse


def _matrix_power(A: Any) -> Any:
    base = _identity(A) + A * A / A.shape[-1]
    transposed = torch.linalg.matrix_power(base, A.shape[-1] - 1).mT
    return (transposed * base).sum((-2, -1)) - A.shape[-1], 2 * A * transposed


def _power_iteration(M: Any, Mt: Any) -> Any:
    """Returns the eigenvalue, and the two eigenvectors as columns whose inner product is 1."""
    x = y = torch.ones(*M.shape[:-1], 1, device=M.device)
    for _ in range(_POWER_ITERATIONS):
        x, y = (torch.nn.functional.normalize(v, dim=-2) for v in (M @ x, Mt @ y))
    y = y / (y.mT @ x).clamp(min=1e-30)
    return (y.mT @ (M @ x))[..., 0, 0], y, x


def _spectral(A: Any) -> Any:
    h, y, x = _power_iteration(M := A * A, M.mT)
    return h, 2 * A * y * x.mT


def _sparse_spectral(edges: Any, nodes: int) -> Method:
    """Sorts the edges both ways once, outside the timing, for products in CSR form."""
    effects, causes = edges.T.contiguous()
    by_cause = causes.argsort(stable=True)
    rows, columns = (
        torch.bincount(ends + 1, minlength=nodes + 1).cumsum(0).int() for ends in edges.T
    )
    sorted_effects = effects[by_cause]

    def method(weights: Any) -> Any:
        squares = weights * weights
        M = torch.sparse_csr_tensor(rows, causes, squares, (nodes, nodes))
        Mt = torch.sparse_csr_tensor(columns, sorted_effects, squares[by_cause], (nodes, nodes))
        h, y, x = _power_iteration(M, Mt)
        return h, 2 * weights * y[effects, 0] * x[causes, 0]

    return method


def _low_rank(factors: Any) -> Any:
    U, V = factors
    E = torch.linalg.matrix_exp(V.T @ U)
    return E.trace() - len(E), torch.stack([V @ E.T, U @ E])


def _methods(work: Workload, device: str) -> dict[str, Method]:
    if work.edges is not None:
        edges = torch.from_numpy(work.edges).to(device)
        return {f"{_POWER_ITERATIONS} iterations in CSR": _sparse_spectral(edges, work.nodes)}
    exponentials: dict[str, Method] = {
        "closed form": _exponential,
        "Taylor by hand": _taylor_series,
    }
    if work.nodes <= MOST_NODES_BY_AUTODIFF:
        exponentials["autograd"] = _exponential_by_autograd
        exponentials["with the authors' masks"] = _as_the_authors
    forms: dict[str, dict[str, Method]] = {
        "exponential": exponentials,
        "log_det": {"slogdet and inv": _slogdet_and_inverse, "one LU": _one_factorisation},
        "polynomial": {"matrix_power": _matrix_power},
        "spectral": {f"{_POWER_ITERATIONS} iterations": _spectral},
        "low_rank": {"matrix_exp of VᵀU": _low_rank},
    }
    return forms.get(work.constraint, {})


def _product(work: Workload, example: Any) -> tuple[Callable[[], Any], int]:
    """Returns a call that takes some of the workload's products, and their number."""
    if work.edges is not None:
        ends, ones = torch.from_numpy(work.edges.T).to(example.device), example.new_ones(work.nodes)
        M = torch.sparse_coo_tensor(ends, example, (work.nodes,) * 2).to_sparse_csr()
        return lambda: M @ ones, 1
    if work.constraint == "low_rank":
        return lambda: example[1].T @ example[0], 1
    mean = torch.full_like(example, 1 / work.nodes)
    return lambda: mean @ mean @ mean @ mean @ mean, 4


def time_torch(work: Workload, repeats: int) -> list[Timing]:
    warnings.filterwarnings("ignore", "Sparse")  # That its CSR form is in beta.
    on_gpu = torch.cuda.is_available()
    device, device_name = ("cuda", torch.cuda.get_device_name()) if on_gpu else ("cpu", "cpu")

    def times(call: Callable[[], Any]) -> list[float]:
        call()
        return repeated_milliseconds(lambda: (call(), on_gpu and torch.cuda.synchronize()), repeats)

    graphs = {name: torch.from_numpy(A).to(device) for name, A in work.graphs.items()}
    chain, count = _product(work, next(iter(graphs.values())))
    product, timings = float(np.median(times(chain))) / count, []
    for name, method in _methods(work, device).items():
        for graph, A in graphs.items():
            h, gradient = method(A)
            h, gradient = h.cpu().numpy(), None if gradient is None else gradient.cpu().numpy()
            measured = times(functools.partial(method, A))
            timings.append(
                Timing(f"PyTorch, {name}", graph, device_name, measured, product, h, gradient)
            )
    return timings
