"""Keeps PyTorch's threads from spinning while other programs want the cores.

An OpenMP thread spins for milliseconds while it waits for the others. If one of those has lost its core, the spinning
keeps it from getting this one, and every operation takes a slice of the scheduler's time. GNU's library reads its
settings only as it loads, which may be long before training starts. But its manual promises that threads hardly spin
while there are more of them than processors, and threads that are asleep count.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from mirada.kernels.training.launch import openmp

WATCHED_SECONDS = 0.25
MISSING_CORES = 0.25  # spinning gains a few percent on an idle machine, and stops once this much of a core is lacking


@contextmanager
def giving_way(threads: int) -> Iterator[None]:
    """How threads wait changes no result. A user's own choice of it stands."""
    if threads == 1 or not openmp() or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, ended), name="mirada-load", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


@contextmanager
def without_spinning(threads: int) -> Iterator[None]:
    """A team of OpenMP's lives as long as the thread that started it. This one's only task is `free(NULL)`."""
    team = max(2, openmp().omp_get_num_procs() - threads + 2)
    with ThreadPoolExecutor(1) as starter:
        starter.submit(openmp().GOMP_parallel, ctypes.CDLL(None).free, None, team, 0).result()
        yield


def available_cores(seconds: float, ended: threading.Event) -> float:
    """Over the next `seconds`: what this process gets, and what stays idle of the processors that it may use."""

    def clocks() -> tuple[float, float]:
        own, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
        idle = sum(each.idle + each.iowait for number, each in enumerate(times) if number in own)
        return time.monotonic(), time.process_time() + idle

    start, before = clocks()
    ended.wait(seconds)
    end, after = clocks()
    return (after - before) / max(end - start, seconds)


def _watch(threads: int, ended: threading.Event) -> None:
    def stays(busy: bool) -> bool:
        return (available_cores(WATCHED_SECONDS, ended) < threads - MISSING_CORES) == busy and not ended.is_set()

    while not ended.is_set():
        with without_spinning(threads):
            while stays(busy=True):
                pass
        while stays(busy=False):
            pass
