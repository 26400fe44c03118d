"""The PyTorch operations for one decoding step, in a form that a GPU can record once and replay.

All that differs between steps is in a few tensors of fixed shape, so nothing waits for the host or depends on it.
"""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from mirada.ops.batch import Batch, Context
from mirada.ops.interface import Heads, ScoreBias
from mirada.ops.plain import PlainOps, mix, score_mask, split_heads

FEWEST_KEYS = 128


def step_shape(batch: Batch) -> tuple[int, int, int]:
    """Sequences, own keys and memory keys, each rounded up to a power of two, so that few shapes occur."""
    assert batch.past and batch.memory
    own, memory = (max(map(len, context.slots)) for context in (batch.past, batch.memory))
    return _round_up(len(batch.lengths)), _round_up(max(own, FEWEST_KEYS)), _round_up(memory) if memory else 0


class StepOps(PlainOps):
    """For batches with one token in each sequence, and of one `step_shape`."""

    def __init__(self, like: Batch, device: torch.device) -> None:
        super().__init__()
        assert like.past and like.memory
        self._caches = like.past.cache, like.memory.cache
        rows, own, memory = step_shape(like)
        self._widths = [1, 1, 1, own, 1, memory]
        self._table = torch.zeros(rows, sum(self._widths), dtype=torch.int64, device=device)
        ids, self._newest, own_count, own_slots, memory_count, memory_slots = self._table.split(self._widths, dim=1)
        self.ids, self._seen = ids[:, 0], [(own_count, own_slots), (memory_count, memory_slots)]

    def load(self, batch: Batch, ids: np.ndarray) -> None:
        """Spare rows repeat real ones, and so write the same values to the same slots."""
        assert batch.past and batch.memory

        def columns(context: Context, width: int) -> list[np.ndarray]:
            return [np.array([[len(s)] for s in context.slots]), np.stack([np.resize(s, width) for s in context.slots])]

        own, memory = columns(batch.past, self._widths[3]), columns(batch.memory, self._widths[5])
        table = np.hstack([ids[:, None], batch.past.newest(batch.lengths)[:, None], *own, *memory])
        self._table.copy_(torch.from_numpy(table[np.arange(len(self._table)) % len(table)]))

    def positions(self, x: Tensor) -> Tensor:
        return self._seen[0][0][:, 0] - 1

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
        storage, (counts, slots) = self._caches[cross].storage(layer, heads, q.dtype, q.device), self._seen[cross]
        if not cross:
            storage[:, self._newest[:, 0]] = torch.stack([split_heads(k, heads), split_heads(v, heads)], 2)
        keys, values = storage[:, slots].transpose(0, 1).unbind(3)  # [sequence, kv head, key, size]
        key_positions = torch.arange(slots.shape[1], device=q.device)
        mask = score_mask(heads, bias, self.positions(q)[:, None], key_positions, key_positions < counts, q.dtype)
        return mix(split_heads(q[:, None], heads), keys, values, heads, attn_mask=mask)[:, 0]

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
