"""A batch with no padding: the new tokens of several sequences, laid end to end as one run of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mirada.errors import InputError
from mirada.ops.cache import Cache, Sums


@dataclass(frozen=True)
class Context:
    """Where each sequence's keys and values lie in a cache, the batch's own tokens included."""

    cache: Cache
    slots: list[np.ndarray]
    sums: list[Sums] | None = None  # only if there is linear attention

    def sums_of(self, sequence: int) -> Sums:
        if self.sums is None:
            raise InputError("The network's attention became linear while a text was under way; start it again")
        return self.sums[sequence]

    def newest(self, lengths: list[int]) -> np.ndarray:
        """The slot of each row of the batch."""
        if max(lengths) == 1:
            return np.array([slots.item(-1) for slots in self.slots], np.int64)
        return np.concatenate([slots[len(slots) - n :] for slots, n in zip(self.slots, lengths, strict=True)])


@dataclass(frozen=True)
class Batch:
    lengths: list[int]  # rows of each sequence
    past: Context | None = None  # for self-attention; without it a sequence sees only its rows in this batch
    memory: Context | None = None  # for cross-attention
    wanted: np.ndarray | None = None  # the rows whose output is needed; all by default

    @cached_property
    def rows(self) -> int:
        return sum(self.lengths)

    @cached_property
    def starts(self) -> list[int]:
        """The position of each sequence's first row."""
        if self.past is None:
            return [0] * len(self.lengths)
        return [len(slots) - n for slots, n in zip(self.past.slots, self.lengths, strict=True)]

    @cached_property
    def positions(self) -> np.ndarray:
        if self.rows == len(self.lengths):
            return np.array(self.starts, np.int64)
        return np.concatenate([np.arange(start, start + n) for start, n in zip(self.starts, self.lengths, strict=True)])

    @cached_property
    def own_rows(self) -> list[np.ndarray]:
        """The rows of each sequence."""
        return np.split(np.arange(self.rows), np.cumsum(self.lengths[:-1], dtype=np.int64))
