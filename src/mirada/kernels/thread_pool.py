"""The threads that run programs, and the working memory that they reuse."""

import atexit
import ctypes
import os
import sys
import threading
from functools import cache

import numpy as np

from mirada.kernels import schedule
from mirada.kernels.jit import compiled
from mirada.kernels.memory import address
from mirada.kernels.slabs import ALIGNMENT, HUGE_PAGE, aligned_bytes

KEPT_WORKSPACE = 64 * 2**20

if sys.platform == "win32":
    give_way = ctypes.windll.kernel32.SwitchToThread
else:
    give_way = ctypes.CDLL(None).sched_yield


class ThreadPool:
    """The calling thread and `threads - 1` helpers. Hold `lock` from `workspace` to the end of `run`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.count = threads
        self._work = compiled(schedule.work, "void(int64, int64, int64)").ctypes
        self._workspace = self._scratch = aligned_bytes(0)
        self._board = aligned_bytes(8 * (schedule.RUNS + threads * schedule.LINE)).view(np.int64)
        self._board[:] = 0
        self._board[schedule.THREADS] = threads
        self._board[schedule.YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._address = self._board.ctypes.data
        self._alarms = [threading.Event() for _ in range(1, threads)]
        self._helpers = [
            threading.Thread(target=self._help, args=(number, alarm), name=f"mirada-{number}", daemon=True)
            for number, alarm in enumerate(self._alarms, 1)
        ]
        for helper in self._helpers:
            helper.start()
        atexit.register(self._close)

    def workspace(self, count: int) -> int:
        """The address of at least `count` bytes for a program's activations."""
        if not count <= len(self._workspace) <= max(2 * count, KEPT_WORKSPACE):
            self._workspace = aligned_bytes(count + -count % HUGE_PAGE)
        return address(self._workspace)

    def run(self, instructions: np.ndarray, scratch_bytes: int) -> None:
        if scratch_bytes > self._board[schedule.SCRATCH_BYTES]:
            each = scratch_bytes + -scratch_bytes % ALIGNMENT
            self._scratch = aligned_bytes(each * self.count)
            self._board[[schedule.SCRATCH, schedule.SCRATCH_BYTES]] = self._scratch.ctypes.data, each
        start = address(instructions)
        self._board[schedule.END] = start + instructions.nbytes
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        self._work(self._address, 0, start)

    def _help(self, number: int, alarm: threading.Event) -> None:
        while not self._board[schedule.CLOSING]:
            alarm.wait()
            alarm.clear()
            self._work(self._address, number, 0)

    def _close(self) -> None:
        """No helper may be inside compiled code when the interpreter frees it."""
        self._board[schedule.CLOSING] = 1
        for helper, alarm in zip(self._helpers, self._alarms, strict=True):
            if helper.is_alive():
                alarm.set()
                helper.join()


@cache
def thread_pool(threads: int) -> ThreadPool:
    """Models that ask for as many threads share them, and take turns."""
    return ThreadPool(threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=thread_pool.cache_clear)  # a child has none of its parent's threads
