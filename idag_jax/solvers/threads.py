"""How many threads NumPy and scikit-learn get.

OpenMP's and BLAS's threads spin while they wait for each other. On little work they gain nothing,
and where one has to share its core with another job they can cost tenfold.
"""

import contextlib
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_LEAST_VALUES_TO_SHARE = 1_000_000
_PROBE_SECONDS = 0.15  # Longer than the period over which a container's quota is enforced.


def is_small(values: int) -> bool:
    return values < _LEAST_VALUES_TO_SHARE


def _cores_granted(threads: int) -> float:
    """Keeps so many threads busy for a moment, and measures how many cores' time they get."""
    block, end = bytes(2**20), time.perf_counter() + _PROBE_SECONDS

    def work(_: int) -> float:
        began = time.thread_time()
        while time.perf_counter() < end:
            hashlib.sha256(block)  # It releases the GIL.
        return time.thread_time() - began

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads))) / _PROBE_SECONDS


def idle_cores(most: int) -> int:
    """Estimates how many of `most` cores no other job is using, and gives at least 1."""
    if most == 1:
        return 1
    # Beside r busy threads, n threads on n cores are granted n² / (n + r) of them.
    rivals = most**2 / max(_cores_granted(most), 1e-3) - most
    return min(most, max(1, int(most - rivals + 0.3)))


def _limited(values: int, kind: str) -> Any:
    """Gives one `kind` of thread pool the idle cores, within its present limit, and others one."""
    from threadpoolctl import ThreadpoolController

    pools = ThreadpoolController()
    most = min((pool["num_threads"] for pool in pools.select(user_api=kind).info()), default=1)
    own = 1 if is_small(values) else idle_cores(most)
    return pools.limit(limits={"blas": 1, "openmp": 1} | {kind: own})


def threads_for(values: int) -> Any:
    """Gives a context for fitting a table of so many values. Only trees use several threads."""
    import sklearn.ensemble  # noqa: F401  Only the libraries that are loaded can be limited.

    return _limited(values, "openmp")


def threads_again(values: int) -> Any:
    """Within `threads_for`, gives up the cores that other jobs have taken since."""
    return contextlib.nullcontext() if is_small(values) else threads_for(values)


def blas_threads_for(values: int) -> Any:
    """Gives a context for linear algebra on an array of so many values."""
    import scipy.linalg  # noqa: F401  It has a BLAS of its own.

    return _limited(values, "blas")
