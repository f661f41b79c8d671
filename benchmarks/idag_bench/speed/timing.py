"""How every benchmark measures."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_SECONDS_FOR_A_SLOW_CASE = 3.0
_FEWEST_REPEATS = 3


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def median_milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """`call` must wait for its result and must have run once. A slow one is repeated less."""
    times: list[float] = []
    while len(times) < repeats:
        times.append(milliseconds(call))
        if len(times) >= _FEWEST_REPEATS and sum(times) > 1e3 * _SECONDS_FOR_A_SLOW_CASE:
            break
    return statistics.median(times)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """JAX's and PyTorch's thread pools disturb each other, so each gets a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
