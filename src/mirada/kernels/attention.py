"""Tiled attention with an online softmax, the FlashAttention algorithm: no n × n matrix exists.

A task takes one span of a sequence's queries, and the heads that share a key-value head, or some of them. Each query of
each of those is a "line". The keys come in tiles of 64 that start at fixed positions, so a query's result does not
depend on its span. A tile that the mask hides from a span is never read. Scores are scaled to base 2, whose
powers are cheaper.
"""

import math
from typing import Any

import numpy as np
import torch.nn.functional as F

from mirada.efficient_attention.config import AttentionConfig, DistanceBias, ScoreBias
from mirada.kernels import distances, masking
from mirada.kernels.formats.floats import multiply_full
from mirada.kernels.functions import LOG2_E, exp2, tanh
from mirada.kernels.jit import inlined, subroutine
from mirada.kernels.kernel import Kernel
from mirada.kernels.key_tiles import gather, gather_halves, next_tile
from mirada.kernels.masking import ALL, all_in_window, bit_length, mask_arguments, seen
from mirada.kernels.memory import CACHE_LINE, Pointer, address_of, fields, floats, integers, record_at
from mirada.kernels.pairs import multiply_pairs, pair_across, pair_along
from mirada.kernels.product import multiply, multiply_halves
from mirada.kernels.spans import SPAN, SPAN_BYTES
from mirada.kernels.target import LANES, PANEL, TARGET, TILE_ROWS
from mirada.kernels.vectors import (
    any_greater,
    if_bit,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)

# Key j of a head starts at keys + head × head_stride + slots[j] × slot_stride, in floats; values likewise.
# With `halves`, both are float16, so a float's place holds two numbers.
ATTENTION = fields(
    f"q keys values y spans slots head_stride slot_stride halves heads group splits size {masking.FIELDS}"
    " bias bias_columns bias_origin bias_relative distances may_round",
    floats="scale softcap",
)
SPAN_LINES = 192  # enough to repay gathering a tile
LONG_SPAN_LINES, PLENTY_OF_SPANS = 384, 128  # a little quicker, where that leaves plenty of tasks to share
BAND = 4 * TILE_ROWS  # lines whose scores are computed together, while the keys are in the first-level cache
MARGIN = 8.0  # a score may pass the running maximum by this much; moving that costs more than a weight of 256
MULTIPLIES_PAIRS = TARGET.multiplies_pairs
MOST_EXACT_KEYS = 512  # up to here attention is a small part of the work, so it is never rounded
LOWEST = np.float32(-1e30)  # the running maximum before any key; finite, so that differences are never NaN


def queries_per_span(config: AttentionConfig, rows: int = 0) -> int:
    lines = LONG_SPAN_LINES if rows * config.heads >= PLENTY_OF_SPANS * LONG_SPAN_LINES else SPAN_LINES
    return max(1, lines * config.kv_heads // config.heads)


def arguments(config: AttentionConfig, may_round: bool = False) -> dict[str, Any]:
    """`may_round` allows bfloat16 products in a long text, whose bits then depend on how it is cut into spans."""
    shape = {"heads": config.heads, "group": config.heads // config.kv_heads, "size": config.head_size}
    return {
        "block": 1,
        "parts": config.kv_heads,
        "splits": 1,
        "scale": config.scale * LOG2_E,
        "softcap": (config.softcap or 0.0) * LOG2_E,
        "may_round": may_round,
        **shape,
        **mask_arguments(config.mask),
    }


def splits(config: AttentionConfig, spans: int, threads: int) -> int:
    """Into how many tasks to cut each group of heads. Each reads the keys again, so only idle threads repay that."""
    return min(max(threads // max(spans * config.kv_heads, 1), 1), config.heads // config.kv_heads)


def bias_arguments(bias: ScoreBias | None) -> dict[str, Any]:
    nothing = dict.fromkeys(("bias", "bias_columns", "bias_origin", "bias_relative", "distances"))
    if bias is None:
        return nothing
    if isinstance(bias, DistanceBias):
        record, arrays = distances.table(bias)
        return nothing | {"distances": record, "kept": arrays}
    table = F.pad(bias.table.detach().float() * LOG2_E, (PANEL, PANEL), mode="replicate").contiguous()
    columns = {"bias_columns": table.shape[1], "bias_origin": bias.origin + PANEL, "bias_relative": bias.relative}
    return nothing | {"bias": table, **columns}


def scratch_bytes(config: AttentionConfig, bias: ScoreBias | None = None) -> int:
    lines, padded = max(LONG_SPAN_LINES, config.heads), LANES * math.ceil(config.head_size / LANES)
    extra = distances.scratch_bytes(bias) if isinstance(bias, DistanceBias) else 4 * padded * (PANEL + lines)
    return 4 * (PANEL * (2 + BAND + 3 * padded) + 2 * padded + lines * (2 * padded + 2 * LANES + 4)) + extra


def _attend(address: int, span_number: int, _: int, part: int, scratch: int) -> None:
    op = record_at(address, ATTENTION)
    span = record_at(op.spans + span_number * SPAN_BYTES, SPAN)
    size, heads, scale, kv_head = op.size, op.heads, splat(op.scale), part // op.splits
    first_head, last_head = op.group * part // op.splits, op.group * (part + 1) // op.splits
    group = last_head - first_head
    padded, lines, q, y = (size + LANES - 1) & -LANES, span.queries * group, floats(op.q), floats(op.y)

    offsets = integers(scratch)  # [key]
    scores = floats(scratch) + 2 * PANEL  # [line of the band, key]
    keys = scores + BAND * PANEL  # [dimension, key]
    key_rows = integers(address_of(keys + padded * PANEL))  # [dimension]
    spare = keys + padded * (PANEL + 2)  # [key, key or value, dimension]
    queries = spare + 2 * PANEL * padded  # [line, dimension]
    mixed = queries + lines * padded  # [line, dimension]: the weighted sum of values so far
    running = mixed + lines * padded  # [line, 2, lane]: the highest score so far, and the sum of weights
    positions = integers(address_of(running + 2 * lines * LANES))  # [line]
    head_of = positions + lines  # [line]
    extra = floats(address_of(head_of + lines)) + (-4 * lines) % LANES  # for distances, or for rounded copies

    for d in range(size):
        key_rows[d] = d * PANEL
    line = 0
    for query in range(span.queries):
        for head in range(first_head, last_head):
            positions[line], head_of[line] = span.position + query, head
            source = q + ((span.row + query) * heads + head) * size
            for d in range(0, size, LANES):
                store(queries + (line * padded + d), load(source + d, size - d) * scale, LANES)
                store(mixed + (line * padded + d), splat(0.0), LANES)
            store(running + 2 * line * LANES, splat(LOWEST), LANES)
            store(running + (2 * line + 1) * LANES, splat(0.0), LANES)
            line += 1

    first, last = span.position, span.position + span.queries - 1
    # Few lines widen the cache's 16 bits as they multiply, which gives the same sums as widening a tile once for all.
    narrow = op.halves != 0 and size == padded and lines <= BAND
    start, end = 0, min(span.keys, last + 1) if op.causal else span.keys
    plain = not (op.bias or op.softcap or op.distances) and padded % PANEL == 0
    rounds = MULTIPLIES_PAIRS and plain and size == padded and op.may_round != 0 and span.keys > MOST_EXACT_KEYS
    if rounds:
        _round_rows(queries, lines * size, extra + size * PANEL)
    while start < end:
        gathered = bit_length(seen(op, first, last, start, end - start))
        if gathered:
            slots = integers(op.slots) + (span.first_slot + start)
            # Gathering and each of the products prefetch a share of the next tile, so that memory never rests.
            place, quarter = next_tile(op, kv_head, integers(op.slots) + span.first_slot, start, end)
            portion = quarter // (1 + 2 * ((lines + TILE_ROWS - 1) // TILE_ROWS))
            pace = min(CACHE_LINE, 2 * CACHE_LINE * portion // (gathered * size) + 1)
            if narrow:
                values = floats(gather_halves(op, kv_head, slots, gathered, offsets, keys, (place, pace, quarter)))
            else:
                values = floats(gather(op, kv_head, slots, gathered, offsets, keys, spare))
            unmasked = gathered == PANEL and all_in_window(op, first, last, start)
            # The lines from `begin` to `done` see the whole tile. Beside a causal text's diagonal, the first don't.
            begin = done = lines - lines % TILE_ROWS if plain and gathered == PANEL and not narrow else 0
            while begin and all_in_window(op, positions[begin - TILE_ROWS], last, start):
                begin -= TILE_ROWS
            if op.distances:
                distances.multiply_keys(op.distances, kv_head, start - first, lines, keys, key_rows, gathered, extra)
            if done and rounds and not begin:
                _unmasked_rounded((keys, values, offsets), (extra, scores, mixed, running), done, size)
            elif begin < done:
                by_line = queries, scores, mixed, running
                _unmasked((keys, key_rows, values, offsets), by_line, begin, done, size, padded)
            for line in range(0, lines, TILE_ROWS):
                if begin <= line < done:
                    continue
                rows, count = min(TILE_ROWS, lines - line), PANEL
                if not unmasked:
                    count = bit_length(seen(op, positions[line], positions[line + rows - 1], start, gathered))
                    if not count:
                        continue
                asking, place = queries + line * padded, place + portion
                _multiply(
                    narrow,
                    (asking, padded, keys, key_rows, scores, PANEL, rows, size, count, 0, (place, pace, quarter)),
                )
                if op.softcap:
                    _cap(scores, rows, count, op.softcap)
                if op.distances:
                    own, ahead = q + ((span.row + line) * heads + kv_head) * size, start - positions[line]
                    distances.add_terms(op.distances, kv_head, ahead, rows, own, heads * size, count, scores, extra)
                for at in range(line, line + rows):
                    row, so_far = scores + (at - line) * PANEL, running + 2 * at * LANES
                    if op.bias:
                        _add_bias(address, row, start, positions[at], head_of[at])
                    bits = ALL if unmasked else seen(op, positions[at], positions[at], start, count)
                    if bits == ALL:
                        _soften(row, PANEL, so_far, mixed + at * padded, padded)
                    else:
                        _hide(row, count, bits)
                        _soften(row, count, so_far, mixed + at * padded, padded)
                sums, place = mixed + line * padded, place + portion
                _multiply(
                    narrow,
                    (scores, PANEL, values, offsets, sums, padded, rows, count, padded, 1, (place, pace, quarter)),
                )
        start += PANEL
        if not op.period and min(first, start) >= op.global_tokens:  # only the window is left
            start, end = max(start, (first - op.reach) & -PANEL), min(end, last + op.reach + 1)

    for line in range(lines):
        target = y + ((span.row + positions[line] - span.position) * heads + head_of[line]) * size
        share = splat(np.float32(1) / total(load(running + (2 * line + 1) * LANES, LANES)))
        for d in range(0, size, LANES):
            store(target + d, load(mixed + (line * padded + d), LANES) * share, size - d)


@inlined
def _multiply(halves: bool, operands: tuple[Any, ...]) -> None:
    if halves:
        multiply_halves(*operands)
    else:
        multiply(*operands)


@subroutine
def _unmasked(
    tile: tuple[Pointer, ...], by_line: tuple[Pointer, ...], begin: int, lines: int, size: int, padded: int
) -> None:
    """The same sums as for any tile, in the one shape that takes nearly all the time of a long text."""
    (keys, key_rows, values, offsets), (queries, scores, mixed, running) = tile, by_line
    for first in range(begin, lines, BAND):
        last = min(lines, first + BAND)
        for line in range(first, last, TILE_ROWS):
            a, c = address_of(queries + line * padded), address_of(scores + (line - first) * PANEL)
            multiply_full((a, 4 * padded, address_of(keys), c, 4 * PANEL, size, 0, address_of(key_rows)))
        for line in range(first, last):
            _soften(scores + (line - first) * PANEL, PANEL, running + 2 * line * LANES, mixed + line * padded, padded)
        for d in range(0, padded, PANEL):
            for line in range(first, last, TILE_ROWS):
                a, c = address_of(scores + (line - first) * PANEL), address_of(mixed + (line * padded + d))
                multiply_full((a, 4 * PANEL, address_of(values + d), c, 4 * padded, PANEL, 1, address_of(offsets)))


@subroutine
def _unmasked_rounded(tile: tuple[Pointer, ...], by_line: tuple[Pointer, ...], lines: int, size: int) -> None:
    """`_unmasked` in bfloat16. `pairs` has room for the keys and the values, and then holds the queries."""
    if MULTIPLIES_PAIRS:
        (keys, values, offsets), (pairs, scores, mixed, running) = tile, by_line
        value_pairs, queries, half = pairs + size // 2 * PANEL, pairs + size * PANEL, PANEL // 2
        for word in range(size // 2):
            _round_two_rows(keys + 2 * word * PANEL, keys + (2 * word + 1) * PANEL, pairs + word * PANEL)
        for d in range(0, size, PANEL):
            for word in range(half):
                first, second = values + (offsets[2 * word] + d), values + (offsets[2 * word + 1] + d)
                _round_two_rows(first, second, value_pairs + (d * half + word * PANEL))
        for band in range(0, lines, BAND):
            end = min(lines, band + BAND)
            for line in range(band, end, TILE_ROWS):
                a, c = address_of(queries + line * size // 2), address_of(scores + (line - band) * PANEL)
                multiply_pairs((a, 2 * size, address_of(pairs), c, 4 * PANEL, size // 2, 0))
            for line in range(band, end):
                row = scores + (line - band) * PANEL
                _soften(row, PANEL, running + 2 * line * LANES, mixed + line * size, size)
                _round_rows(row, PANEL, row)
            for d in range(0, size, PANEL):
                for line in range(band, end, TILE_ROWS):
                    a, c = address_of(scores + (line - band) * PANEL), address_of(mixed + (line * size + d))
                    multiply_pairs((a, 4 * PANEL, address_of(value_pairs + d * half), c, 4 * size, half, 1))


@inlined
def _round_rows(source: Pointer, count: int, target: Pointer) -> None:
    if MULTIPLIES_PAIRS:
        for i in range(0, count // 2, LANES):
            store(target + i, pair_along(load(source + 2 * i, LANES), load(source + (2 * i + LANES), LANES)), LANES)


@inlined
def _round_two_rows(first: Pointer, second: Pointer, target: Pointer) -> None:
    for i in range(0, PANEL, LANES):
        store(target + i, pair_across(load(first + i, LANES), load(second + i, LANES)), LANES)


@subroutine
def _cap(scores: Pointer, rows: int, count: int, softcap: float) -> None:
    inverse = splat(1 / softcap)
    for row in range(rows):
        for place in range(row * PANEL, row * PANEL + count, LANES):
            store(scores + place, tanh(load(scores + place, LANES) * inverse) * softcap, LANES)


@inlined
def _add_bias(address: int, scores: Pointer, start: int, position: int, head: int) -> None:
    """The table has a tile's width of its end values at each end, so only the start needs clamping."""
    op = record_at(address, ATTENTION)
    column = min(max(op.bias_origin + start - op.bias_relative * position, 0), op.bias_columns - PANEL)
    bias = floats(op.bias) + (head * op.bias_columns + column)
    for key in range(0, PANEL, LANES):
        store(scores + key, load(scores + key, LANES) + load(bias + key, LANES), LANES)


@inlined
def _hide(scores: Pointer, count: int, bits: int) -> None:
    for key in range(0, count, LANES):
        store(scores + key, if_bit(bits >> key, load(scores + key, LANES), splat(-np.inf)), LANES)


@inlined
def _soften(scores: Pointer, count: int, running: Pointer, mixed: Pointer, size: int) -> None:
    """Turn one line's scores into weights relative to the running maximum."""
    highest, weight_sum = load(scores, LANES), load(running + LANES, LANES)
    for key in range(LANES, count, LANES):
        highest = maximum(highest, load(scores + key, LANES))
    peak = load(running, LANES)
    if any_greater(highest, peak + MARGIN):
        top = largest(highest)
        if running[0] > LOWEST:  # what earlier tiles added must shrink
            factor = exp2(peak - top)
            weight_sum = weight_sum * factor
            for d in range(0, size, LANES):
                store(mixed + d, load(mixed + d, LANES) * factor, LANES)
        peak = splat(top)
        store(running, peak, LANES)
    for key in range(0, count, LANES):
        weights = exp2(load(scores + key, LANES) - peak)
        store(scores + key, weights, LANES)
        weight_sum = weight_sum + weights
    store(running + LANES, weight_sum, LANES)


ATTEND = Kernel(_attend, ATTENTION)
