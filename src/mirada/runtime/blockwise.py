"""Reads a long text that won't be continued. Each block reads all of it, in chunks, before the next block starts.

So only one block's keys and values exist at a time, where generation has to keep those of all.
"""

from dataclasses import dataclass

import numpy as np

from mirada.nn import LanguageModel, Stack
from mirada.ops import Ops, Rows
from mirada.ops.batch import Batch, Context
from mirada.ops.cache import Cache, CachedSequence, Sums
from mirada.runtime.engine import CHUNK_ROWS, Engine


def suits(engine: Engine, tokens: int) -> bool:
    """A GPU would have to send the hidden states back and forth."""
    return (
        tokens > 2 * CHUNK_ROWS and engine.placement.device.type == "cpu" and isinstance(engine.network, LanguageModel)
    )


@dataclass(frozen=True)
class _Part:
    """One block of a stack, as a forward pass that can be recorded."""

    stack: Stack
    number: int

    def __call__(self, x: Rows, *, ops: Ops) -> Rows:
        return self.stack(x, only=self.number, ops=ops)


def hidden_states(engine: Engine, ids: np.ndarray, first: int) -> np.ndarray:
    """Of position `first` and all later ones."""
    stack = engine.network.decoder
    starts = range(0, len(ids), CHUNK_ROWS)
    chunks = [ids[start : start + CHUNK_ROWS] for start in starts]
    for number in range(len(stack.blocks)):
        cache, sums = Cache(), [Sums()]
        cache.expect(len(ids))
        past = CachedSequence(cache)
        for place, (start, x) in enumerate(zip(starts, chunks, strict=True)):
            wanted = np.arange(max(0, first - start), len(x))  # only the last block drops the others
            batch = Batch([len(x)], Context(cache, [past.extend(len(x))], sums), wanted=wanted)
            (chunks[place],) = engine.run(_Part(stack, number), batch, x)
    return np.concatenate(chunks)
