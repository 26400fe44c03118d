"""How many processors and how much memory this process may really use."""

import math
import os
from pathlib import Path

import psutil

from mirada.errors import ResourceError

CGROUP = Path("/sys/fs/cgroup")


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
    """Bytes that can be allocated without swapping, within a container's limit."""
    free = psutil.virtual_memory().available
    limit, usage = _cgroup("memory.max"), _cgroup("memory.stat")
    if limit and limit[0] != "max" and "anon" in usage:
        free = min(free, int(limit[0]) - int(usage[usage.index("anon") + 1]))
    return int(free)


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuse in words, before the operating system refuses by killing the process."""
    if needed > (free := free_memory()):
        raise ResourceError(f"{what} needs {size(needed)} of memory, and {size(free)} is free; {advice}")


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _cgroup(name: str) -> list[str]:
    path = CGROUP / name
    return path.read_text().split() if path.exists() else []
