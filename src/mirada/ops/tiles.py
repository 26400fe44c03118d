"""Masked attention in PyTorch, a chunk of queries at a time, each against only the tiles of keys that it sees."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mirada.ops.mask import BLOCK, Mask

LONG_CHUNK = 1024  # queries; where little can be skipped, or a call costs more than its arithmetic, as on a GPU
KEPT_KEYS_PER_QUERY = 6  # past this, a chunk is computed again for the backward pass, or memory would grow as n²


class Keys(NamedTuple):
    k: Tensor  # [..., kv head, key, size]
    v: Tensor
    positions: Tensor  # [..., key]
    real: Tensor | None = None  # [..., key], False at padding

    def tiles(self) -> list["Keys"]:
        """Split, not sliced: each slice's gradient would be as long as the whole."""
        k, v, positions = self.k.split(BLOCK, -2), self.v.split(BLOCK, -2), self.positions.split(BLOCK, -1)
        return list(map(Keys, k, v, positions, [None] * len(k) if self.real is None else self.real.split(BLOCK, -1)))

    @staticmethod
    def join(tiles: list["Keys"]) -> "Keys":
        k, v, positions, real = zip(*tiles, strict=True)
        joined = torch.cat(k, -2), torch.cat(v, -2), torch.cat(positions, -1)
        return Keys(*joined, None if real[0] is None else torch.cat(real, -1))


def in_chunks(
    attend: Callable[[Tensor, Tensor, Keys], Tensor], mask: Mask, q: Tensor, positions: Tensor, keys: Keys
) -> Tensor:
    """`attend(q, positions, keys)`, which must apply the mask, for queries [..., head, query, size] of any number."""
    size = _chunk_size(mask, q)
    if q.shape[-2] <= max(size, 2 * BLOCK):
        return attend(q, positions, keys)

    def attend_to(chunk: Tensor, places: Tensor, seen: list[Keys]) -> Tensor:
        return attend(chunk, places, Keys.join(seen))

    tiles, tile_ranges, mixed = keys.tiles(), _ranges(keys.positions, BLOCK), []
    chunks = q.split(size, -2), positions.split(size, -1), *_ranges(positions, size)
    for chunk, places, first, last in zip(*chunks, strict=True):
        seen = [tiles[number] for number in np.flatnonzero(mask.reaches(first, last, *tile_ranges))] or tiles[:1]
        if torch.is_grad_enabled() and len(seen) * BLOCK > min(KEPT_KEYS_PER_QUERY * size, 2 * LONG_CHUNK):
            mixed.append(checkpoint(attend_to, chunk, places, seen, use_reentrant=False))
        else:
            mixed.append(attend_to(chunk, places, seen))
    return torch.cat(mixed, -2)


def seen_keys(mask: Mask, first: int, last: int, count: int) -> np.ndarray:
    """The positions below `count`, in whole tiles, that the queries from `first` to `last` may see."""
    starts = np.arange(0, count, BLOCK)
    positions = (starts[mask.reaches(first, last, starts, starts + BLOCK - 1), None] + np.arange(BLOCK)).ravel()
    return positions[positions < count]


def _chunk_size(mask: Mask, q: Tensor) -> int:
    """A longer chunk makes fewer calls, but each of its queries meets the keys that only the others see."""
    if not mask.sparse or not q.is_cpu:
        return LONG_CHUNK
    span = mask.block if mask.stride else (mask.window or LONG_CHUNK) // 2
    return min(max(BLOCK, span - span % BLOCK), LONG_CHUNK)


def _ranges(positions: Tensor, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest position in each run of `size` tokens, over all sequences."""
    table = positions.reshape(-1, positions.shape[-1]).cpu().numpy()
    starts = np.arange(0, table.shape[1], size)
    return np.minimum.reduceat(table.min(0), starts), np.maximum.reduceat(table.max(0), starts)
