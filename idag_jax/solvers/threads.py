"""Limits the threads of NumPy and scikit-learn to what the work and the machine can use.

OpenMP's and BLAS's threads spin while they wait for each other. On little work they gain nothing,
and where one has to share its core with another job they can cost tenfold.
"""

import hashlib
import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

ThreadPool = Literal["blas", "openmp"]
"""BLAS runs linear algebra, and OpenMP grows trees."""

_LOADED_BY = {"blas": "scipy.linalg", "openmp": "sklearn.ensemble"}
_MIN_VALUES_FOR_THREADS = 1_000_000
_PROBE_SECONDS = 0.15  # Longer than the period over which a container's quota is enforced.


def is_small(values: int) -> bool:
    """Tests whether an array of so many values is too small to gain from several threads."""
    return values < _MIN_VALUES_FOR_THREADS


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


def idle_cores(cores: int) -> int:
    """Estimates how many of so many cores no other job is using. It returns at least 1."""
    if cores == 1:
        return 1
    # Beside r busy threads, n threads on n cores are granted n² / (n + r) of them.
    rivals = cores**2 / max(_cores_granted(cores), 1e-3) - cores
    return min(cores, max(1, int(cores - rivals + 0.3)))


def limit_threads(values: int, kind: ThreadPool) -> Any:
    """Returns a context for work on an array of so many values.

    In it, pools of one `kind` get the idle cores, within their present limit. Others get one.
    """
    from threadpoolctl import ThreadpoolController

    importlib.import_module(_LOADED_BY[kind])  # Only a library that is loaded can be limited.
    pools = ThreadpoolController()
    allowed = min((pool["num_threads"] for pool in pools.select(user_api=kind).info()), default=1)
    threads = 1 if is_small(values) else idle_cores(allowed)
    return pools.limit(limits={"blas": 1, "openmp": 1} | {kind: threads})
