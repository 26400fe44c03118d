"""Turning weights and activations into 8 bits with one scale a row, without calibration data.

One scale a row lets a whole dot product stay in integers, but only works if no few numbers dwarf the rest. Four exact
rearrangements of x Wᵀ see to that before anything is rounded:

- What all outputs share, each input channel's mean weight, is taken out and added back as one float.
- The few channels with a huge weight stay in float. They carry the huge activations of an attention sink.
- Channels are rescaled towards equal norms. A channel with small weights tends to have large activations.
- A Hadamard rotation spreads each 64 channels over one another, in x and in W alike.
"""

from functools import cache

import numpy as np

from mirada.ops.cpu.compiler import inlined
from mirada.ops.cpu.dots import WEIGHT_OFFSET
from mirada.ops.cpu.kernel import Kernel
from mirada.ops.cpu.memory import Pointer, fields, floats, integers, record_at, words
from mirada.ops.cpu.target import LANES, PANEL
from mirada.ops.cpu.tile import COMMON, OFFSET, OUTLIERS, SCALE
from mirada.ops.cpu.vectors import (
    ITEM_BYTES,
    Vector,
    absolute,
    hadamard,
    interleave_bytes,
    largest,
    load,
    load_stored,
    maximum,
    multiply_add,
    rounded,
    splat,
    store,
    store_bytes,
    total,
)

GROUP = 64  # channels that are rotated together; inputs are padded with zeros to a multiple of it
TINY = 1e-30

MEASURING = fields("panels count inputs y")
WEIGHTS = fields("panels y inputs padded means factors outliers outlier_count")
ACTIVATIONS = fields("x y inputs padded y_stride means factors outliers outlier_count")


@cache
def measure_kernel(storage: str) -> Kernel:
    """Each input channel's sum, sum of squares and largest size, as y [channel, 3, lane], which must start at zero."""
    item = ITEM_BYTES[storage]

    def measure(address: int, first: int, last: int, _: int, scratch: int) -> None:
        op = record_at(address, MEASURING)
        for panel in range(op.count):
            for channel in range(first, last):
                y = floats(op.y) + 3 * LANES * channel
                sums, squares, peaks = load(y, LANES), load(y + LANES, LANES), load(y + 2 * LANES, LANES)
                for column in range(0, PANEL, LANES):
                    w = load_stored(storage, op.panels + ((panel * op.inputs + channel) * PANEL + column) * item)
                    sums, squares, peaks = sums + w, multiply_add(w, w, squares), maximum(absolute(w), peaks)
                store(y, sums, LANES)
                store(y + LANES, squares, LANES)
                store(y + 2 * LANES, peaks, LANES)

    return Kernel(measure, MEASURING)


@cache
def weights_kernel(storage: str) -> Kernel:
    """A float panel [input, 64] to an 8-bit one [input / 4, 64, 4], then its scales, then its outliers."""
    item = ITEM_BYTES[storage]

    def quantise(address: int, panel: int, _: int, __: int, scratch: int) -> None:
        op = record_at(address, WEIGHTS)
        steps, means, rotated = op.padded // 4, floats(op.means), floats(scratch)
        source = op.panels + panel * op.inputs * PANEL * item
        y = floats(op.y) + panel * (steps + 1 + op.outlier_count) * PANEL
        for channel in range(op.padded):
            for column in range(0, PANEL, LANES):
                w = splat(0.0)
                if channel < op.inputs:
                    w = load_stored(storage, source + (channel * PANEL + column) * item) - means[channel]
                    w = w * floats(op.factors)[channel]
                store(rotated + (channel * PANEL + column), w, LANES)
            if channel % GROUP == GROUP - 1:
                _rotate_down(rotated + (channel + 1 - GROUP) * PANEL)
        for column in range(0, PANEL, LANES):
            peaks = splat(TINY)
            for channel in range(op.padded):
                peaks = maximum(peaks, absolute(load(rotated + (channel * PANEL + column), LANES)))
            up = 127.0 / peaks
            for step in range(steps):
                a, b, c, d = _four(rotated + (4 * step * PANEL + column), PANEL)
                store(
                    y + (step * PANEL + column), interleave_bytes(a * up, b * up, c * up, d * up, WEIGHT_OFFSET), LANES
                )
            store(y + (steps * PANEL + column), peaks * (1 / (127 * GROUP)), LANES)  # the two rotations' gain too
            for number in range(op.outlier_count):
                channel = integers(op.outliers)[number]
                w = load_stored(storage, source + (channel * PANEL + column) * item) - means[channel]
                store(y + ((steps + 1 + number) * PANEL + column), w, LANES)

    return Kernel(quantise, WEIGHTS)


def _activations(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, ACTIVATIONS)
    inputs, padded, means, factors, rotated = (
        op.inputs,
        op.padded,
        floats(op.means),
        floats(op.factors),
        floats(scratch),
    )
    for row in range(first, last):
        x, y = floats(op.x) + row * inputs, floats(op.y) + row * op.y_stride
        common, peaks = splat(0.0), splat(TINY)
        for i in range(0, padded, GROUP):
            a, b = load(x + i, inputs - i), load(x + (i + LANES), inputs - i - LANES)
            c, d = load(x + (i + 2 * LANES), inputs - i - 2 * LANES), load(x + (i + 3 * LANES), inputs - i - 3 * LANES)
            e, f, g, h = _four(means + i, LANES)
            common = common + (multiply_add(a, e, b * f) + multiply_add(c, g, d * h))
            e, f, g, h = _four(factors + i, LANES)
            a, b, c, d = _butterflies(hadamard(a * e), hadamard(b * f), hadamard(c * g), hadamard(d * h))
            peaks = maximum(peaks, maximum(maximum(absolute(a), absolute(b)), maximum(absolute(c), absolute(d))))
            _put_four(rotated + i, LANES, a, b, c, d)
        peak = largest(peaks)
        up, sums = splat(127.0 / peak), splat(0.0)
        for i in range(0, padded, GROUP):
            a, b, c, d = _four(rotated + i, LANES)
            a, b, c, d = rounded(a * up), rounded(b * up), rounded(c * up), rounded(d * up)
            sums = sums + ((a + b) + (c + d))
            store_bytes(y + i // 4, a, b, c, d)
        tail = y + padded // 4
        tail[SCALE], tail[COMMON] = peak / 127.0, total(common)
        words(op.y)[row * op.y_stride + padded // 4 + OFFSET] = WEIGHT_OFFSET * np.int32(total(sums))
        for number in range(op.outlier_count):
            tail[OUTLIERS + number] = x[integers(op.outliers)[number]]


@inlined
def _four(start: Pointer, stride: int) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        load(start, LANES),
        load(start + stride, LANES),
        load(start + 2 * stride, LANES),
        load(start + 3 * stride, LANES),
    )


@inlined
def _put_four(start: Pointer, stride: int, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    store(start, a, LANES)
    store(start + stride, b, LANES)
    store(start + 2 * stride, c, LANES)
    store(start + 3 * stride, d, LANES)


@inlined
def _butterflies(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """The Hadamard transform of size 4."""
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@inlined
def _rotate_down(rows: Pointer) -> None:
    """The Hadamard transform of size 64 down the columns of [64, PANEL], as three of size 4."""
    for distance in (PANEL, 4 * PANEL, 16 * PANEL):
        for start in range(0, GROUP * PANEL, 4 * distance):
            for i in range(start, start + distance, LANES):
                a, b, c, d = _four(rows + i, distance)
                a, b, c, d = _butterflies(a, b, c, d)
                _put_four(rows + i, distance, a, b, c, d)


QUANTISE = Kernel(_activations, ACTIVATIONS)
