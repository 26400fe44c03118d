"""The time and the peak memory of one call."""

import itertools
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable

import torch

MOST_RUNS, ENOUGH_SECONDS = 9, 1.0


def seconds(work: Callable[[], object]) -> float:
    """The median of as many runs as fit in about a second."""
    times: list[float] = []
    while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that PyTorch held at once for it, plus the most that NumPy did.

    Allocations are counted, because the size of the process also depends on what the allocator kept from earlier.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    traced_before = tracemalloc.is_tracing()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            work()
            in_numpy = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not traced_before:
                tracemalloc.stop()
    assert profile.kineto_results
    changes = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.nbytes())
    return in_numpy + max(itertools.accumulate((change for _, change in changes), initial=0))
