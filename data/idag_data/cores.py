"""The number of CPU cores available for thread pools."""

import os
import sys


def usable_cores() -> int:
    """Counts the cores that this process may use. A scheduler often gives it only some."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
