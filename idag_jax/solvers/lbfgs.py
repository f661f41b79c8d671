"""L-BFGS on the host, which says why it stopped."""

import enum
from collections.abc import Callable

from idag_jax.solvers.progress import tick
from idag_jax.solvers.training_set import Floats


class Status(enum.IntEnum):
    """Why a numerical solve stopped. The numbers are those of SciPy's L-BFGS-B."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    LINE_SEARCH_FAILED = 2


def lbfgs(
    function: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    scale: Floats | float = 1.0,
    **options: float,
) -> tuple[Floats, Status]:
    """Minimises a function, and returns the last point and why the search stopped there.

    Args:
        function: Maps an array like `start` to its value and gradient.
        start: The first point, of any shape.
        scale: A diagonal preconditioner, about `1 / √curvature`, that broadcasts against `start`.
        **options: For SciPy's L-BFGS-B, such as `maxiter` and `ftol`.
    """
    from scipy.optimize import minimize  # Slow to import, and most training does not need it.

    def scaled(flat: Floats) -> tuple[float, Floats]:
        tick()
        value, gradient = function(flat.reshape(start.shape) * scale)
        return value, (gradient * scale).ravel()

    result = minimize(scaled, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(start.shape) * scale, Status(result.status)
