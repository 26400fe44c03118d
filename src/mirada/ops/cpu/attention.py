"""Tiled attention with an online softmax, the FlashAttention algorithm: no n × n matrix exists.

A task takes one span of a sequence's queries and one key-value head. Each query of each head in that group is a
"line". The keys come in tiles of 64 that start at fixed positions, so a query's result does not depend on its span.
"""

import math

import numpy as np

from mirada.ops.cpu.compiler import inlined, subroutine
from mirada.ops.cpu.functions import exp
from mirada.ops.cpu.kernel import Kernel
from mirada.ops.cpu.memory import Pointer, address_of, fields, floats, integers, prefetch, record_at
from mirada.ops.cpu.rowwise import copy
from mirada.ops.cpu.target import LANES, PANEL, TILE_ROWS
from mirada.ops.cpu.tile import multiply_floats
from mirada.ops.cpu.vectors import if_less, lane_numbers, largest, load, maximum, splat, store, total, transpose
from mirada.ops.interface import Heads

# Key j of a head starts at keys + head × head_stride + slots[j] × slot_stride, in floats; values likewise.
# A query at position p sees the keys from p - behind to p + ahead.
ATTENTION = fields(
    "q keys values y spans slots head_stride slot_stride heads group size behind ahead"
    " bias bias_columns bias_origin bias_relative",
    floats="scale",
)
SPAN = fields("row queries position first_slot keys")
SPAN_BYTES = SPAN.itemsize
SPAN_LINES = 192  # enough to repay gathering a tile
LOWEST = -1e30  # the running maximum before any key; finite, so that differences are never NaN


def queries_per_span(heads: Heads) -> int:
    return max(1, SPAN_LINES * heads.kv_count // heads.count)


def plan_spans(lengths: list[int], starts: list[int], keys: list[int], most: int) -> np.ndarray:
    """Cut each sequence's queries into spans of at most `most`, as SPAN records."""
    spans, row, first_slot = [], 0, 0
    for length, start, count in zip(lengths, starts, keys, strict=True):
        for done in range(0, length, most):
            spans.append((row + done, min(most, length - done), start + done, first_slot, count))
        row, first_slot = row + length, first_slot + count
    return np.array(spans, SPAN)


def scratch_bytes(heads: Heads) -> int:
    lines, padded = max(SPAN_LINES, heads.count), LANES * math.ceil(heads.size / LANES)
    return 4 * (PANEL * (2 + TILE_ROWS + 2 * padded) + lines * (2 * padded + 2 * LANES))


def _attend(address: int, span_number: int, _: int, kv_head: int, scratch: int) -> None:
    op = record_at(address, ATTENTION)
    span = record_at(op.spans + span_number * SPAN_BYTES, SPAN)
    size, group = op.size, op.group
    padded, lines = (size + LANES - 1) // LANES * LANES, span.queries * group

    offsets = integers(scratch)  # [key]
    scores = floats(scratch) + 2 * PANEL  # [line of the tile, key]
    keys = scores + TILE_ROWS * PANEL  # [dimension, key]
    values = keys + padded * PANEL  # [key, dimension]
    queries = values + PANEL * padded  # [line, dimension]
    mixed = queries + lines * padded  # [line, dimension]: the weighted sum of values so far
    running = mixed + lines * padded  # [line, 2, lane]: the highest score so far, and the sum of weights

    first_head = (span.row * op.heads + kv_head * group) * size
    for line in range(lines):
        place = first_head + (line // group * op.heads + line % group) * size
        for d in range(0, size, LANES):
            store(queries + (line * padded + d), load(floats(op.q) + (place + d), size - d) * op.scale, LANES)
            store(mixed + (line * padded + d), splat(0.0), LANES)
        store(running + 2 * line * LANES, splat(LOWEST), LANES)
        store(running + (2 * line + 1) * LANES, splat(0.0), LANES)

    end = min(span.keys, span.position + span.queries + op.ahead)
    for start in range(max(0, span.position - op.behind) // PANEL * PANEL, end, PANEL):
        slots = integers(op.slots) + (span.first_slot + start)
        _gather(address, kv_head, slots, end - start, offsets, keys, values, padded)
        for line in range(0, lines, TILE_ROWS):
            rows = min(TILE_ROWS, lines - line)
            count = min(PANEL, end - start, span.position + (line + rows - 1) // group + op.ahead + 1 - start)
            if count <= 0 or start + PANEL <= span.position + line // group - op.behind:
                continue
            _multiply(queries + line * padded, padded, keys, PANEL, scores, PANEL, rows, size, count, 0)
            for row in range(rows):
                at = line + row
                position, head = span.position + at // group, kv_head * group + at % group
                _bias_and_mask(address, scores + row * PANEL, start, count, position, head)
                _soften(scores + row * PANEL, count, running + 2 * at * LANES, mixed + at * padded, padded)
            _multiply(scores, PANEL, values, padded, mixed + line * padded, padded, rows, count, padded, 1)

    for line in range(lines):
        place = first_head + (line // group * op.heads + line % group) * size
        share = splat(1.0) / total(load(running + (2 * line + 1) * LANES, LANES))
        for d in range(0, size, LANES):
            store(floats(op.y) + (place + d), load(mixed + (line * padded + d), LANES) * share, size - d)


@subroutine
def _gather(
    address: int, head: int, slots: Pointer, left: int, offsets: Pointer, keys: Pointer, values: Pointer, padded: int
) -> None:
    """Bring one tile together from its slots, with the keys transposed. `left` counts this tile and later ones."""
    op = record_at(address, ATTENTION)
    size, slot_stride, count = op.size, op.slot_stride, min(left, PANEL)
    all_keys, all_values = floats(op.keys) + head * op.head_stride, floats(op.values) + head * op.head_stride
    for block in range(0, count, LANES):
        for key in range(block, block + LANES):
            offsets[key] = slots[min(key, count - 1)] * slot_stride
            coming = slots[min(key + LANES, left - 1)] * slot_stride
            for d in range(0, size, LANES):
                prefetch(all_keys + (coming + d))
                prefetch(all_values + (coming + d))
            copy(all_values + offsets[key], size, values + key * padded, padded)
        for d in range(0, size, LANES):
            transpose(all_keys + d, offsets + block, size - d, keys + (d * PANEL + block), PANEL)


@subroutine
def _multiply(
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_stride: int,
    c: Pointer,
    c_stride: int,
    rows: int,
    depth: int,
    columns: int,
    resume: int,
) -> None:
    for start in range(0, columns, PANEL):
        vectors = (min(PANEL, columns - start) + LANES - 1) // LANES
        at_a, at_b, at_c = address_of(a), address_of(b + start), address_of(c + start)
        multiply_floats(rows, vectors, (at_a, 4 * a_stride, at_b, 4 * b_stride, at_c, 4 * c_stride, depth, resume))


@inlined
def _bias_and_mask(address: int, scores: Pointer, start: int, count: int, position: int, head: int) -> None:
    op = record_at(address, ATTENTION)
    if op.bias:  # the table has a tile's width of its end values at each end, so only the start needs clamping
        column = min(max(op.bias_origin + start - op.bias_relative * position, 0), op.bias_columns - PANEL)
        bias = floats(op.bias) + (head * op.bias_columns + column)
        for key in range(0, count, LANES):
            store(scores + key, load(scores + key, LANES) + load(bias + key, LANES), LANES)
    first, end = position - op.behind - start, min(count, position + op.ahead + 1 - start)
    if first > 0 or end < PANEL:
        for key in range(0, count, LANES):
            seen = if_less(lane_numbers(), end - key, load(scores + key, LANES), -np.inf)
            store(scores + key, if_less(lane_numbers(), first - key, -np.inf, seen), LANES)


@inlined
def _soften(scores: Pointer, count: int, running: Pointer, mixed: Pointer, padded: int) -> None:
    """Turn one line's scores into weights relative to the highest so far, and rescale what earlier tiles summed."""
    old_peak = load(running, LANES)
    peaks = old_peak
    for key in range(0, count, LANES):
        peaks = maximum(peaks, load(scores + key, LANES))
    peak = splat(largest(peaks))
    shrink = exp(old_peak - peak)
    weight_sum = load(running + LANES, LANES) * shrink
    for key in range(0, count, LANES):
        weights = exp(load(scores + key, LANES) - peak)
        store(scores + key, weights, LANES)
        weight_sum = weight_sum + weights
    store(running, peak, LANES)
    store(running + LANES, weight_sum, LANES)
    for d in range(0, padded, LANES):
        store(mixed + d, load(mixed + d, LANES) * shrink, LANES)


ATTEND = Kernel(_attend, ATTENTION)
