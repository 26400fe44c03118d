"""How many processors and how much memory this process may really use."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mirada.errors import ResourceError

if sys.platform == "linux":
    import resource

CGROUP = Path("/sys/fs/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota. A core's second thread adds no arithmetic."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _cgroup("cpu.max")
    if quota and quota[0] != "max":
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def free_memory() -> int:
    """Bytes that can be allocated without swapping, within a container's limit and that of `ulimit -v`."""
    free = psutil.virtual_memory().available
    if sys.platform == "linux" and (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, max(0, cap - psutil.Process().memory_info().vms))
    limit, usage = _cgroup("memory.max"), _cgroup("memory.stat")
    if limit and limit[0] != "max" and "anon" in usage:
        free = min(free, int(limit[0]) - int(usage[usage.index("anon") + 1]))
    return int(free)


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuse in words, before the operating system refuses by killing the process."""
    if needed > (free := free_memory()):
        raise ResourceError(f"{what} needs {size(needed)} of memory, and {size(free)} is free; {advice}")


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands large blocks back to the system when they are freed, so a loop would pay for new pages each turn."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # to the values that glibc's own adjustment ends at, since setting any turns that off
        for setting, value in ((M_MMAP_MAX, 65_536), (M_MMAP_THRESHOLD, 2**25), (M_TRIM_THRESHOLD, 2**26)):
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def size(count: int) -> str:
    if count >= 1e18:
        return "over a billion GB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _cgroup(name: str) -> list[str]:
    path = CGROUP / name
    return path.read_text().split() if path.exists() else []
