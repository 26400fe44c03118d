"""Runs one kernel between two of PyTorch's operations.

PyTorch's OpenMP threads spin for milliseconds after each operation, on the cores that threads of our own would need.
So where they can be borrowed, they do the work.
"""

import ctypes
import math
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.kernels import schedule
from mirada.kernels.jit import compiled
from mirada.kernels.kernel import HEADER, INSTRUCTION_WORDS, Kernel
from mirada.kernels.memory import address, atomic_add, call_address, integers
from mirada.kernels.program import word
from mirada.kernels.target import LANES
from mirada.kernels.thread_pool import ThreadPool, thread_pool


@cache
def openmp() -> Any:
    """PyTorch's OpenMP library, if it has GNU's interface. Otherwise None."""
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in the libraries that this one needs
    if not hasattr(library, "GOMP_parallel"):
        return None
    library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    library.GOMP_parallel.restype = None
    return library


def suits_kernels(x: Tensor) -> bool:
    """Whether a kernel should do what PyTorch could. Beside threads that spin and can't be borrowed, it would lose."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and bool(openmp())


def require_floats(*tensors: Tensor, fitting: bool) -> None:
    """Kernels work on raw addresses."""
    if not fitting or not all(x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in tensors):
        raise ValueError("A tensor's shape, type or layout doesn't fit the kernel")


def empty(*shape: int) -> Tensor:
    """Floats from plain `malloc`.

    PyTorch asks for aligned blocks, and glibc can't fit one into the hole that another of its size has left. With
    temporaries between the activations that are kept, a large model's heap would grow by a gigabyte.
    """
    count = math.prod(shape)
    memory = np.empty(count + LANES, np.float32)
    start = -address(memory) // 4 % LANES
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def launch(kernel: Kernel, scratch_bytes: int = 0, /, **arguments: Any) -> None:
    """As `run_once`, in a tenth of its time. An argument that is left out is 0."""
    code, layout, names = _described(kernel)
    given = {"code": code, "block": 1, "parts": 1, "ends_phase": 1, **arguments}
    instruction = np.zeros(INSTRUCTION_WORDS, np.int64)
    instruction[: len(names)].view(layout)[0] = tuple(word(given.get(name)) for name in names)
    threads = _threads(torch.get_num_threads())
    with threads.lock:
        threads.run(instruction, scratch_bytes)


def prepare(*kernels: Kernel) -> None:
    """Compiles them now, so that no step does."""
    for kernel in kernels:
        _described(kernel)
    _threads(torch.get_num_threads())


@cache
def _described(kernel: Kernel) -> tuple[int, np.dtype, tuple[str, ...]]:
    layout = np.dtype(HEADER.descr + kernel.arguments.descr)
    return kernel.code, layout, layout.names or ()


def _threads(count: int) -> ThreadPool:
    return _borrowed(count) if count > 1 and openmp() else thread_pool(count)


class BorrowedThreads(ThreadPool):
    """A pool that is closed has no helpers of its own, and whoever joins it leaves as soon as the program ends."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._close()
        self._work = self._work_in_team
        self._join = compiled(_join, "void(int64)").address
        self._schedule = compiled(schedule.work, "void(int64, int64, int64)").address

    def _work_in_team(self, board: int, _: int, program: int) -> None:
        self._board[schedule.RUNNING] = 1  # or the second to come might leave before the first has begun
        meeting = np.array([0, self._schedule, board, program], np.int64)
        openmp().GOMP_parallel(self._join, address(meeting), self.count, 0)


_borrowed = cache(BorrowedThreads)


def _join(address: int) -> None:
    """Threads are numbered as they come."""
    meeting = integers(address)
    call_address(meeting[1], (meeting[2], atomic_add(meeting, 1), meeting[3]))
