"""Memory in large slabs. Those get huge pages, which spare a streaming kernel a page walk every 4 kB."""

import math

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 128
HUGE_PAGE = 2 * 2**20


def aligned_bytes(count: int) -> np.ndarray:
    """Uninitialised memory. NumPy asks the system for huge pages when it allocates 4 MB or more."""
    alignment = HUGE_PAGE if count >= HUGE_PAGE else ALIGNMENT
    memory = np.empty(count + 2 * alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + count]


class Slabs:
    """Lays tensors one after another. A slab is freed with the last of its tensors."""

    def __init__(self, slab_bytes: int) -> None:
        self._slab_bytes = slab_bytes
        self._free = aligned_bytes(0)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape) * dtype.itemsize
        if count > self._slab_bytes // 4:
            memory = aligned_bytes(count)
        else:
            if count > len(self._free):
                self._free = aligned_bytes(self._slab_bytes)
            memory, self._free = self._free[:count], self._free[count + -count % ALIGNMENT :]
        return torch.from_numpy(memory).view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)
