"""What this process may use of its machine."""

import math
import os
from contextlib import suppress
from pathlib import Path


def cores() -> int:
    """A container may have a quota far below the cores that it sees."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = 1 if count is None else count
    with suppress(OSError, ValueError):  # It says "max" if there is none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def memory() -> int:
    """In bytes, on Linux."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
