"""The PyTorch operations for one decoding step, in a form that a GPU can record once and replay.

All that differs between steps is in one tensor of fixed shape, so nothing waits for the host or depends on it.
"""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from mirada.ops.batch import Batch, Context
from mirada.ops.batched import KEY_ALIGNMENT, Rectangle, padded, paired
from mirada.ops.interface import Heads, ScoreBias
from mirada.ops.unpadded import RowOps

FEWEST_KEYS = 128


def step_shape(batch: Batch) -> tuple[int, int, int]:
    """Sequences, own keys and memory keys, each rounded up to a power of two, so that few shapes occur."""
    assert batch.past and batch.memory
    own, memory = (max(map(len, context.slots)) for context in (batch.past, batch.memory))
    return (
        _round_up(len(batch.lengths)),
        _round_up(max(own, FEWEST_KEYS)),
        memory and _round_up(max(memory, KEY_ALIGNMENT)),
    )


class StepTable:
    """A row for each sequence of a step, for batches of one `step_shape`: its token, and where its keys are."""

    def __init__(self, like: Batch, device: torch.device) -> None:
        assert like.past and like.memory
        self.caches = like.past.cache, like.memory.cache
        rows, self._own, self._memory = step_shape(like)
        widths = [1, 1, 1, self._own, 1, self._memory]
        self._table = torch.zeros(rows, sum(widths), dtype=torch.int64, device=device)
        ids, newest, own_count, own_slots, memory_count, memory_slots = self._table.split(widths, dim=1)
        self.ids, self.newest = ids[:, 0], newest[:, 0]
        self.seen = [(own_slots, own_count), (memory_slots, memory_count)]

    def load(self, batch: Batch, ids: np.ndarray) -> None:
        """Spare rows repeat real ones, and so write the same values to the same slots."""
        assert batch.past and batch.memory

        def columns(context: Context, width: int) -> list[np.ndarray]:
            return [np.array([[len(slots)] for slots in context.slots]), padded(context.slots, width)]

        own, memory = columns(batch.past, self._own), columns(batch.memory, self._memory)
        table = np.hstack([ids[:, None], batch.past.newest(batch.lengths)[:, None], *own, *memory])
        self._table.copy_(torch.from_numpy(table[np.arange(len(self._table)) % len(table)]))


class StepOps(RowOps):
    """For one pass, with one token in each sequence."""

    def __init__(self, table: StepTable) -> None:
        super().__init__()
        self._caches, self._newest = table.caches, table.newest.contiguous()
        positions = table.seen[0][1] - 1
        self._positions = positions[:, 0]
        self._rectangles = [
            Rectangle(positions, torch.arange(slots.shape[1], device=slots.device), slots, counts)
            for slots, counts in table.seen
        ]

    def positions(self, x: Tensor) -> Tensor:
        return self._positions

    def attend(
        self,
        layer: Hashable,
        heads: Heads,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cross: bool = False,
        bias: ScoreBias | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        storage = self._caches[cross].storage(layer, heads, q.dtype, q.device)
        if not cross:
            storage.index_copy_(1, self._newest, paired(k, v, heads))
        return self._rectangles[cross].attend(heads, bias, q[:, None], storage)[:, 0]

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
