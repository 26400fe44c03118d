"""Attention and its gradient, for sequences laid end to end. One head of one sequence is a task.

As in FlashAttention (Dao et al. 2022), the backward pass works the weights out again, a tile at a time, from each
query's log-sum. Dropout is a hash of a weight's place, so no mask is kept either.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mirada.efficient_attention import AttentionConfig
from mirada.kernels.functions import exp
from mirada.kernels.jit import inlined
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import I32, fields, floats, integers, record_at
from mirada.kernels.target import LANES, PANEL
from mirada.kernels.training.launch import empty, launch, require_floats
from mirada.kernels.training.tiles import flip, gather, product, row_starts, scatter, whole_vectors
from mirada.kernels.vectors import (
    FLOATS,
    INTS,
    Vector,
    emit_splat,
    if_less,
    lane_numbers,
    largest,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    total,
    vector,
)

TILE = PANEL  # queries, and keys
LOWEST = -3e38
# `by_token` and `by_channel` are the row starts of tiles [token, channel] and [channel, token].
ATTENDING = fields(
    "q k v y log_sums dy dq dk dv query_starts key_starts heads kv_heads size causal seed by_token by_channel",
    floats="scale dropout",
)


class Attending(NamedTuple):
    """Tensors are float32, contiguous and [row, head, size]. Sequence n has the rows from `starts[n]` to the next."""

    config: AttentionConfig
    query_starts: np.ndarray
    key_starts: np.ndarray
    dropout: float = 0.0
    seed: int = 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sums [row, head]."""
        y, log_sums = empty(*q.shape), empty(*q.shape[:2])
        self._run(FORWARD, q=q, k=k, v=v, y=y, log_sums=log_sums)
        return y, log_sums

    def backward(self, q: Tensor, k: Tensor, v: Tensor, y: Tensor, log_sums: Tensor, dy: Tensor) -> list[Tensor]:
        """The gradients of q, k and v."""
        dq, (dk, dv) = empty(*q.shape), (empty(len(k), *q.shape[1:]) for _ in range(2))
        self._run(BACKWARD, q=q, k=k, v=v, y=y, log_sums=log_sums, dy=dy, dq=dq, dk=dk, dv=dv)
        shared = k.shape[1] < q.shape[1]
        return [dq, *(each.unflatten(1, (k.shape[1], -1)).sum(2) if shared else each for each in (dk, dv))]

    def _run(self, kernel: Kernel, **tensors: Tensor) -> None:
        config, (q, k, v) = self.config, (tensors[name] for name in "qkv")
        size, heads, kv_heads = config.head_size, config.heads, config.kv_heads
        fits = q.shape == (self.query_starts[-1], heads, size) and len(self.query_starts) == len(self.key_starts)
        fits = fits and k.shape == v.shape == (self.key_starts[-1], kv_heads, size)
        require_floats(*tensors.values(), fitting=fits)
        wide, keys = whole_vectors(size), int(np.diff(self.key_starts).max()) + TILE
        arguments: dict[str, Any] = {"query_starts": self.query_starts, "key_starts": self.key_starts, **tensors}
        arguments |= {"heads": heads, "kv_heads": kv_heads, "size": size, "causal": config.causal}
        arguments |= {"scale": config.scale, "dropout": self.dropout, "seed": self.seed}
        arguments |= {"by_token": row_starts(TILE, wide), "by_channel": row_starts(max(TILE, wide), TILE)}
        scratch = 4 * (keys * (5 * wide + TILE) + TILE * (5 * wide + 3 * TILE))
        launch(kernel, scratch, rows=len(self.query_starts) - 1, parts=heads, **arguments)


@intrinsic
def _uniform(_: Any, stream: Any, first: Any) -> Any:
    """Numbers `first` to `first` + 15 of a stream, from 0 to 1. Streams are mixed as in SplitMix64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def mixed(x: Any, *rounds: tuple[int, int]) -> Any:
            for shift, factor in rounds:
                x = builder.mul(builder.xor(x, builder.lshr(x, x.type(shift))), x.type(factor))
            return x

        key = mixed(args[0], (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
        start = builder.trunc(builder.add(builder.lshr(key, key.type(32)), args[1]), I32)
        counters = builder.add(emit_splat(builder, start), INTS(list(range(LANES))))
        bits = mixed(counters, (16, 0x7FEB352D), (15, 0x846CA68B - 2**32))
        return builder.fmul(builder.sitofp(builder.lshr(bits, INTS(8)), FLOATS), FLOATS(2.0**-24))

    return vector(types.int64, types.int64), emit


@inlined
def _kept(op: Any, place: int, key: int) -> Vector:
    """What dropout multiplies the weights of 16 keys by. `place` is that of the query's log-sum."""
    if op.dropout == 0:
        return splat(1.0)
    return if_less(_uniform(op.seed + place, key), op.dropout, 0.0, 1 / (1 - op.dropout))


@inlined
def _run_of(starts: int, sequence: int) -> tuple[int, int]:
    return integers(starts)[sequence], integers(starts)[sequence + 1] - integers(starts)[sequence]


def _forward(address: int, sequence: int, _: int, head: int, scratch: int) -> None:
    op = record_at(address, ATTENDING)
    (first_query, queries), (first_key, keys) = _run_of(op.query_starts, sequence), _run_of(op.key_starts, sequence)
    size, wide, room = op.size, whole_vectors(op.size), (keys + TILE - 1) // TILE * TILE
    stride, key_stride, score_stride = op.heads * size, op.kv_heads * size, room + LANES
    by_token, by_channel = integers(op.by_token), integers(op.by_channel)
    tile = floats(scratch)
    flipped_k = tile + TILE * wide
    v, scores = flipped_k + room * wide, flipped_k + 2 * room * wide

    for key in range(0, keys, TILE):
        count, at = min(TILE, keys - key), (first_key + key) * key_stride + head * op.kv_heads // op.heads * size
        gather(floats(op.k) + at, key_stride, count, size, 1.0, tile)
        flip(tile, by_token, count, size, flipped_k + key * wide, TILE)
        gather(floats(op.v) + at, key_stride, count, size, 1.0, v + key * wide)

    for query in range(0, queries, TILE):
        rows, at = min(TILE, queries - query), (first_query + query) * stride + head * size
        reach = min(keys, query + rows) if op.causal else keys
        gather(floats(op.q) + at, stride, rows, size, op.scale, tile)
        for key in range(0, reach, TILE):
            shape = rows, size, min(TILE, reach - key)
            product(tile, wide, flipped_k + key * wide, by_channel, scores + key, score_stride, shape, 0)
        for row in range(rows):
            own, seen = scores + row * score_stride, min(reach, query + row + 1) if op.causal else reach
            place, peaks, sums = (first_query + query + row) * op.heads + head, splat(LOWEST), splat(0.0)
            for key in range(0, seen, LANES):
                peaks = maximum(peaks, if_less(lane_numbers(), seen - key, load(own + key, LANES), LOWEST))
            peak = largest(peaks)
            for key in range(0, seen, LANES):
                weights = if_less(lane_numbers(), seen - key, exp(load(own + key, LANES) - peak), 0.0)
                sums = sums + weights
                store(own + key, weights, LANES)
            share = 1 / total(sums)
            for key in range(0, reach, LANES):
                weights = load(own + key, LANES) * share * _kept(op, place, key) if key < seen else splat(0.0)
                store(own + key, weights, LANES)
            floats(op.log_sums)[place] = peak - math.log(share)
        for key in range(0, reach, TILE):
            shape = rows, min(TILE, reach - key), size
            product(scores + key, score_stride, v + key * wide, by_token, tile, wide, shape, key)
        scatter(tile, rows, size, 1.0, floats(op.y) + at, stride)


def _backward(address: int, sequence: int, _: int, head: int, scratch: int) -> None:
    """The gradients of keys and values are summed transposed, so that no tile of weights has to be."""
    op = record_at(address, ATTENDING)
    (first_query, queries), (first_key, keys) = _run_of(op.query_starts, sequence), _run_of(op.key_starts, sequence)
    size, wide, room = op.size, whole_vectors(op.size), (keys + TILE - 1) // TILE * TILE
    stride, key_stride, one, every = op.heads * size, op.kv_heads * size, TILE * wide, room * wide
    by_token, by_channel = integers(op.by_token), integers(op.by_channel)
    q = floats(scratch)
    dy, dq, flipped_q, flipped_dy, k = q + one, q + 2 * one, q + 3 * one, q + 4 * one, q + 5 * one
    flipped_k, flipped_v, flipped_dk, flipped_dv = k + every, k + 2 * every, k + 3 * every, k + 4 * every
    weights = k + 5 * every
    slopes, means = weights + TILE * TILE, weights + 2 * TILE * TILE  # the scores' gradients; dy · y for each query

    for key in range(0, keys, TILE):
        count, at = min(TILE, keys - key), (first_key + key) * key_stride + head * op.kv_heads // op.heads * size
        gather(floats(op.k) + at, key_stride, count, size, 1.0, k + key * wide)
        flip(k + key * wide, by_token, count, size, flipped_k + key * wide, TILE)
        gather(floats(op.v) + at, key_stride, count, size, 1.0, q)
        flip(q, by_token, count, size, flipped_v + key * wide, TILE)
    for i in range(0, 2 * every, LANES):
        store(flipped_dk + i, splat(0.0), LANES)

    for query in range(0, queries, TILE):
        rows, at = min(TILE, queries - query), (first_query + query) * stride + head * size
        reach = min(keys, query + rows) if op.causal else keys
        gather(floats(op.q) + at, stride, rows, size, op.scale, q)
        gather(floats(op.dy) + at, stride, rows, size, 1.0, dy)
        gather(floats(op.y) + at, stride, rows, size, 1.0, dq)
        flip(q, by_token, rows, size, flipped_q, TILE)
        flip(dy, by_token, rows, size, flipped_dy, TILE)
        for row in range(rows):
            sums = splat(0.0)
            for i in range(row * wide, (row + 1) * wide, LANES):
                sums = multiply_add(load(dy + i, LANES), load(dq + i, LANES), sums)
            means[row] = total(sums)
        for key in range(0, reach, TILE):
            count, own = min(TILE, reach - key), key * wide
            product(q, wide, flipped_k + own, by_channel, weights, TILE, (rows, size, count), 0)
            product(dy, wide, flipped_v + own, by_channel, slopes, TILE, (rows, size, count), 0)
            for row in range(rows):
                seen = (min(reach, query + row + 1) if op.causal else reach) - key
                place = (first_query + query + row) * op.heads + head
                log_sum, mean = floats(op.log_sums)[place], means[row]
                for column in range(0, count, LANES):
                    i, kept = row * TILE + column, _kept(op, place, key + column)
                    weight = if_less(lane_numbers(), seen - column, exp(load(weights + i, LANES) - log_sum), 0.0)
                    store(slopes + i, weight * (load(slopes + i, LANES) * kept - mean), LANES)
                    store(weights + i, weight * kept, LANES)
            product(slopes, TILE, k + own, by_token, dq, wide, (rows, count, size), key)
            product(flipped_q, TILE, slopes, by_channel, flipped_dk + own, TILE, (size, rows, count), 1)
            product(flipped_dy, TILE, weights, by_channel, flipped_dv + own, TILE, (size, rows, count), 1)
        scatter(dq, rows, size, op.scale, floats(op.dq) + at, stride)

    for key in range(0, keys, TILE):
        count, at = min(TILE, keys - key), (first_key + key) * stride + head * size
        flip(flipped_dk + key * wide, by_channel, size, count, q, wide)
        scatter(q, count, size, 1.0, floats(op.dk) + at, stride)
        flip(flipped_dv + key * wide, by_channel, size, count, q, wide)
        scatter(q, count, size, 1.0, floats(op.dv) + at, stride)


FORWARD, BACKWARD = Kernel(_forward, ATTENDING), Kernel(_backward, ATTENDING)
