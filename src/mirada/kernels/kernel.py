"""What all kernels have in common, so that the thread pool can run them without knowing any."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mirada.kernels.jit import compiled
from mirada.kernels.memory import fields

# An instruction is a header and then the kernel's own arguments. Its rows are split evenly into blocks of at most
# `block`, and each block into `parts`, such as panels or heads. One part of one block is a task.
# `read_ahead` is the address of a record for each thread, or 0.
HEADER = fields("code rows block parts ends_phase read_ahead")
HEADER_BYTES = HEADER.itemsize
INSTRUCTION_WORDS = 32


@dataclass(frozen=True)
class Kernel:
    """`task(address of the arguments, first row, row after the last, part, address of the thread's scratch)`"""

    task: Callable[[int, int, int, int, int], None]
    arguments: np.dtype

    @property
    def code(self) -> int:
        return int(compiled(self.task, "void(int64, int64, int64, int64, int64)").address)
