"""The PyTorch operations for inference on a `Batch`. A GPU waits for launches, so what layers share is made once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.batch import Batch, Context
from mirada.ops.interface import Heads, ScoreBias
from mirada.ops.linear_attention import attend_linearly
from mirada.ops.mask import Mask
from mirada.ops.plain import mix, mix_masked, needs_no_matrix, score_mask, split_heads
from mirada.ops.tiles import LONG_CHUNK, Keys, seen_keys
from mirada.ops.unpadded import RowOps

KEY_ALIGNMENT = 16  # of a mask's rows, or fused attention would copy the mask in each layer
SHORT = 64  # tokens; padding up to here costs less than another launch


class Rectangle:
    """Sequences whose attention is computed together, with queries and keys padded at the end.

    `queries` [sequence, query] and `keys` [key] are positions. `slots` [sequence, key] hold the keys, which are real
    below `counts` [sequence, 1]. `from_start` says that each sequence's keys are just those of its queries.
    """

    def __init__(self, queries: Tensor, keys: Tensor, slots: Tensor, counts: Tensor, from_start: bool = False) -> None:
        self._queries, self._keys, self._real, self._slots = queries, keys, keys < counts, slots.flatten()
        self._from_start = from_start
        self._masks: dict[Hashable, Tensor] = {}

    def attend(self, heads: Heads, bias: ScoreBias | None, q: Tensor, pairs: Tensor) -> Tensor:
        """q [sequence, query, width] and pairs [kv head, slot, key or value, size] -> [sequence, query, width]"""
        k, v = pairs.index_select(1, self._slots).unflatten(1, self._real.shape).transpose(0, 1).unbind(3)
        q, queries = split_heads(q, heads), q.shape[1]
        if self._from_start and bias is None and heads.mask.causal and needs_no_matrix(heads.mask, q, q, 0.0):
            return mix(q, k[:, :, :queries], v[:, :, :queries], heads, is_causal=True)
        if queries > LONG_CHUNK:
            return mix_masked(heads, q, self._queries, Keys(k, v, self._keys, self._real), bias)
        mask = self._mask(heads, bias, q.dtype)
        if queries > 1:
            return mix(q, k, v, heads, attn_mask=mask)
        # The heads that share keys pass for several queries of one head, so the keys are read once.
        grouped = (len(q), heads.kv_count, heads.count // heads.kv_count, -1)
        mask = mask.view(grouped) if bias else mask
        mixed = F.scaled_dot_product_attention(q.reshape(grouped), k, v, mask, scale=heads.scale)
        return mixed.reshape(len(q), 1, -1)

    def _mask(self, heads: Heads, bias: ScoreBias | None, dtype: torch.dtype) -> Tensor:
        if (key := (heads.mask, bias, dtype)) not in self._masks:
            mask = score_mask(heads, bias, self._queries, self._keys, self._real, dtype)
            self._masks[key] = (mask if bias else torch.where(mask, 0.0, -torch.inf).to(dtype)).contiguous()
        return self._masks[key]


class Tiling(NamedTuple):
    rectangles: list[tuple[Tensor, Rectangle]]  # each with the rows of its queries, [sequence, query]
    places: Tensor  # of each row among all the rectangles' queries


class BatchOps(RowOps):
    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
        self._positions: Tensor | None = None
        self._tilings: dict[tuple[bool, Mask], Tiling] = {}
        self._newest: Tensor | None = None  # a pass stores either its own keys or an encoder's, never both

    def positions(self, x: Tensor) -> Tensor:
        if self._positions is None:
            self._positions = torch.as_tensor(self.batch.positions, device=x.device)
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
        if heads.linear:
            return self._attend_linearly(layer, heads, q, k, v)
        context = self.batch.memory if cross else self.batch.past
        if context is None:
            pairs = paired(k, v, heads)
        else:
            if not cross:
                self._store(context, layer, heads, k, v)
            pairs = context.cache.storage(layer, heads, q.dtype, q.device)
        if (key := (cross, heads.mask)) not in self._tilings:
            self._tilings[key] = self._tiling(context.slots if context else self.batch.own_rows, *key, q.device)
        rectangles, places = self._tilings[key]
        mixed = [rectangle.attend(heads, bias, q[rows], pairs).flatten(0, 1) for rows, rectangle in rectangles]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).index_select(0, places)

    def remember(self, layer: Hashable, heads: Heads, k: Tensor, v: Tensor) -> None:
        assert self.batch.memory
        self._store(self.batch.memory, layer, heads, k, v)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x

    def wanted(self, x: Tensor) -> Tensor:
        return x if self.batch.wanted is None else x[torch.as_tensor(self.batch.wanted, device=x.device)]

    def _store(self, context: Context, layer: Hashable, heads: Heads, k: Tensor, v: Tensor) -> None:
        if self._newest is None:
            self._newest = torch.as_tensor(context.newest(self.batch.lengths), device=k.device)
        context.cache.storage(layer, heads, k.dtype, k.device).index_copy_(1, self._newest, paired(k, v, heads))

    def _attend_linearly(self, layer: Hashable, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed, past = torch.empty_like(q), self.batch.past
        for group in _grouped(self.batch.lengths):
            rows = torch.as_tensor(np.stack([self.batch.own_rows[sequence] for sequence in group]), device=q.device)
            kept = [past.sums_of(sequence).of(layer, heads, q.device) for sequence in group] if past else []
            queries, keys, values = (split_heads(x[rows], heads) for x in (q, k, v))
            earlier = torch.stack(kept) if kept else None
            mixed[rows], sums = attend_linearly(queries, keys, values, heads.mask.causal, sums=earlier)
            for old, new in zip(kept, sums, strict=False):
                old.copy_(new)
        return mixed

    def _tiling(self, slots: list[np.ndarray], cross: bool, mask: Mask, device: torch.device) -> Tiling:
        """Sequences go together if their numbers of queries, and of keys, are within a factor of two."""
        batch, tensor = self.batch, partial(torch.as_tensor, device=device)
        rectangles, places, done = [], np.empty(batch.rows, np.int64), 0
        for group in _grouped(
            (n == 1, _size(n), _size(len(keys))) for n, keys in zip(batch.lengths, slots, strict=True)
        ):
            rows, counts = padded([batch.own_rows[each] for each in group]), [len(slots[each]) for each in group]
            real = np.arange(rows.shape[1]) < np.array([batch.lengths[each] for each in group])[:, None]
            places[rows[real]], done = done + np.flatnonzero(real), done + rows.size
            queries, width = batch.positions[rows], max(counts) + -max(counts) % KEY_ALIGNMENT
            keys = seen_keys(mask, queries.min(), queries.max(), width)
            seen = padded([slots[each] for each in group], width)[:, keys]
            from_start = not cross and not queries[:, 0].any()
            rectangle = Rectangle(tensor(queries), tensor(keys), tensor(seen), tensor(counts)[:, None], from_start)
            rectangles.append((tensor(rows), rectangle))
        return Tiling(rectangles, tensor(places))


def _size(count: int) -> int:
    return (max(count, SHORT) - 1).bit_length()


def _grouped(kinds: Iterable[Hashable]) -> list[list[int]]:
    """The numbers of the items of each kind."""
    groups = defaultdict(list)
    for number, kind in enumerate(kinds):
        groups[kind].append(number)
    return list(groups.values())


def paired(k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """[row, width] twice -> [kv head, row, key or value, size], as in the cache"""
    return torch.stack([split_heads(k, heads), split_heads(v, heads)], 2)


def padded(lists: list[np.ndarray], width: int | None = None) -> np.ndarray:
    """Each repeats its last item: a mask hides padding only if its numbers are finite, which a free slot's aren't."""
    table = np.empty((len(lists), max(map(len, lists)) if width is None else width), np.int64)
    for row, items in zip(table, lists, strict=True):
        row[: len(items)], row[len(items) :] = items, items[-1:]
    return table
