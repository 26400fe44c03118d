"""What each thread prefetches while it has nothing to do: the weights that its next task will read.

Decoding is bound by memory, which would otherwise rest during every norm, and while Python chooses a token.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from mirada.kernels.target import PLANES

WITHIN_A_PASS = 384 * 2**10  # bytes; they stay in the core's own cache
BETWEEN_PASSES = 8 * 2**20  # bytes; they stay in the cache that cores share


def plan(phases: Sequence[Sequence[Tensor]], threads: int) -> np.ndarray:
    """From the panels that each phase reads, what is to be read after it, as [phase, thread, 3].

    The three are where to start, where to end, and the distance to the same stretch of the next plane.
    """
    later = [_own_share(matrices, thread, threads) for matrices in phases[1:] for thread in range(threads)]
    # The same program usually runs next, and its first matrices lie together. The caller's thread is busy in Python.
    first, plane = phases[0][0].data_ptr(), BETWEEN_PASSES // PLANES
    helpers = [first + plane * helper // max(threads - 1, 1) for helper in range(threads)]
    again = [(0, 0, 0), *((start, end, plane) for start, end in pairwise(helpers))]
    return np.array(later + again, np.int64).reshape(-1, threads, 3)


def _own_share(matrices: Sequence[Tensor], thread: int, threads: int) -> tuple[int, int, int]:
    panel = sum(panels.shape[1] for panels in matrices) * thread // threads
    for panels in matrices:
        if panel < panels.shape[1]:
            break
        panel -= panels.shape[1]
    plane = panels.nbytes // PLANES
    before = plane * panel // panels.shape[1]
    start = panels.data_ptr() + before
    return start, start + min(WITHIN_A_PASS // PLANES, plane - before), plane
