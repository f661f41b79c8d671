"""The memory allocator's settings, which the command and the benchmarks change."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.


def reuse_memory() -> None:
    """Has glibc keep freed memory, unless the user has tuned it. Call it before threads start.

    A step on a CPU allocates its scratch space anew. By default the kernel takes large blocks back
    and then zeroes them again page by page, which can cost as much as the arithmetic. Blocks of
    2 GiB still go back, because the heap can come to hold three copies of a block that it keeps.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, -1)
        if not mallopt(_MMAP_THRESHOLD, 2**31 - 1):  # An old glibc allows no more than 32 MiB.
            mallopt(_MMAP_MAX, 0)
