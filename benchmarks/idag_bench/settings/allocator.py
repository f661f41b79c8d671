"""The memory allocator's settings, which the command and the benchmarks change.

A step on a CPU allocates its scratch space anew. By default the kernel takes large blocks back and
then zeroes them again page by page, which can cost as much as the arithmetic. So glibc is told to
keep freed blocks. Its heap can come to hold three copies of a block that it keeps, so the largest
still go back, and huge pages make those cheap to get again.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.
_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _is_ours_to_tune() -> bool:
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    tuned |= os.environ.get(_TUNABLES, _HUGE_PAGES) != _HUGE_PAGES
    return platform.libc_ver()[0] == "glibc" and not tuned


def restart_with_huge_pages() -> None:
    """Runs this program again from its start, as glibc reads that setting at no other time.

    It returns where the setting is already made, or would do nothing.
    """
    if _TUNABLES in os.environ or not _is_ours_to_tune():
        return
    version = tuple(int(part) for part in platform.libc_ver()[1].split(".")[:2])
    offered = _KERNEL_SETTING.exists() and "[never]" not in _KERNEL_SETTING.read_text()
    if offered and version >= (2, 35):
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {_TUNABLES: _HUGE_PAGES})


def reuse_memory() -> None:
    """Has glibc keep freed memory, unless the user has tuned it. Call it before threads start."""
    if _is_ours_to_tune():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, -1)
        largest_kept = 2**28 if _TUNABLES in os.environ else 2**31 - 1
        if not mallopt(_MMAP_THRESHOLD, largest_kept):  # An old glibc allows no more than 32 MiB.
            mallopt(_MMAP_MAX, 0)


def release_after_compiling() -> None:
    """Gives the kept memory back after each long compilation, which can leave hundreds of MB."""
    from jax import monitoring

    def release(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > 1:
            ctypes.CDLL(None).malloc_trim(0)

    if _is_ours_to_tune():
        monitoring.register_event_duration_secs_listener(release)
