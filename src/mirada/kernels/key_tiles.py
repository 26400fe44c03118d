"""Makes a tile of one head's keys and values ready to be multiplied. `op` holds the arguments of attention."""

from typing import Any

from mirada.kernels.jit import inlined, subroutine
from mirada.kernels.memory import Pointer, address_of, floats, prefetch, touch
from mirada.kernels.rowwise import copy
from mirada.kernels.target import LANES, PANEL, PLANES
from mirada.kernels.vectors import load_stored, load_strided, store, transpose


@subroutine
def gather(op: Any, head: int, slots: Pointer, count: int, offsets: Pointer, keys: Pointer, spare: Pointer) -> int:
    """Transpose a tile's keys. Its values lie at `offsets` from the returned address."""
    size, slot_stride = op.size, op.slot_stride
    padded, whole = (size + LANES - 1) & -LANES, (count + LANES - 1) & -LANES
    from_keys, from_values = floats(op.keys) + head * op.head_stride, floats(op.values) + head * op.head_stride
    for key in range(whole):
        offsets[key] = slots[min(key, count - 1)] * slot_stride
    quarter = (count + 3) // 4
    if op.halves:
        for key in range(quarter):  # from four places at once, as below
            for each in range(key, 4 * quarter, quarter):
                _widen(from_keys + offsets[each], spare + 2 * each * padded, size)
                _widen(from_values + offsets[each], spare + (2 * each + 1) * padded, size)
        for key in range(whole):
            offsets[key] = 2 * min(key, count - 1) * padded
        _transpose_keys(spare, offsets, keys, whole, padded)
        return address_of(spare + padded)
    for key in range(quarter):  # memory arrives fastest if it is first read in order, from four places at once
        places = offsets[key], offsets[key + quarter], offsets[key + 2 * quarter], offsets[key + 3 * quarter]
        _touch_four(from_keys, places, size)
        _touch_four(from_values, places, size)
    if size != padded:  # whole vectors would reach past the head, so they are read from a copy
        for key in range(whole):
            copy(from_keys + offsets[key], size, spare + 2 * key * padded, padded)
            copy(from_values + offsets[key], size, spare + (2 * key + 1) * padded, padded)
            offsets[key] = 2 * key * padded
        from_keys, from_values = spare, spare + padded
    _transpose_keys(from_keys, offsets, keys, whole, padded)
    return address_of(from_values)


@subroutine
def gather_halves(
    op: Any, head: int, slots: Pointer, count: int, offsets: Pointer, keys: Pointer, ahead: tuple[int, int, int]
) -> int:
    """The same, with nothing widened. It prefetches as a product with the keys would."""
    place, pace, quarter = ahead
    whole, from_keys = (count + LANES - 1) & -LANES, floats(op.keys) + head * op.head_stride
    for key in range(whole):
        offsets[key] = slots[min(key, count - 1)] * op.slot_stride
    for block in range(0, whole, LANES):
        for word in range(0, op.size // 2, 4):
            transpose("float16", from_keys + word, offsets + block, keys + (2 * word * PANEL + block // 2), PANEL)
            for number in range(PLANES):
                prefetch(floats(place + number * quarter))
            place += pace
    return op.values + 4 * head * op.head_stride


@inlined
def next_tile(op: Any, head: int, slots: Pointer, start: int, end: int) -> tuple[int, int]:
    """Where the tile after this one probably lies, and a quarter of its bytes. After the last comes the next head."""
    start += PANEL
    if start >= end:
        start, head = max(end - 1 - max(op.reach, 0), 0), head + 1
    place = op.keys + 4 * (head * op.head_stride + slots[start] * op.slot_stride)
    return place, min(PANEL, end - start) * op.slot_stride


@inlined
def _transpose_keys(source: Pointer, offsets: Pointer, keys: Pointer, count: int, size: int) -> None:
    for block in range(0, count, 8):
        for d in range(0, size, 4):
            transpose("float32", source + d, offsets + block, keys + (d * PANEL + block), PANEL)


@inlined
def _widen(source: Pointer, target: Pointer, count: int) -> None:
    whole = count & -LANES
    for i in range(0, whole, LANES):
        store(target + i, load_stored("float16", address_of(source) + 2 * i), LANES)
    if whole < count:
        store(target + whole, load_strided("float16", address_of(source) + 2 * whole, 2, count - whole), LANES)


@inlined
def _touch_four(start: Pointer, places: tuple[int, int, int, int], size: int) -> None:
    a, b, c, d = places
    for i in range(0, size, LANES):
        touch(start + (a + i))
        touch(start + (b + i))
        touch(start + (c + i))
        touch(start + (d + i))
