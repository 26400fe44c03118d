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
from mirada.ops.cpu.dots import SHORT_SUMS, WEIGHT_OFFSET, store_x, x_words
from mirada.ops.cpu.kernel import Kernel
from mirada.ops.cpu.memory import Pointer, address_of, fields, floats, integers, record_at, words
from mirada.ops.cpu.target import LANES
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
    splat,
    square_root,
    store,
    sums_of_four,
    total,
)

GROUP = 64  # channels that are rotated together; inputs are padded with zeros to a multiple of it
GROUP_WORDS = x_words(GROUP)  # word i has its channels i, 16 + i, 32 + i and 48 + i
TINY = 1e-15
ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits

# A short sum is at most the product of its two runs' lengths, and rounding adds under 1.5 to each: 171 × 191 < 2¹⁵.
LONGEST_X, LONGEST_WEIGHTS = 169.5, 189.5

Four = tuple[Vector, Vector, Vector, Vector]
MEASURING = fields("panels count inputs y")
WEIGHTS = fields("panels y inputs padded means factors outliers outlier_count")
ACTIVATIONS = fields("x y inputs padded y_stride means factors outliers outlier_count")


@cache
def measure_kernel(storage: str) -> Kernel:
    """Each input channel's sum, sum of squares and largest size, as y [channel, 3, lane], which must start at zero."""
    item = ITEM_BYTES[storage]

    def measure(address: int, first: int, last: int, _: int, scratch: int) -> None:
        op = record_at(address, MEASURING)
        for strip in range(op.count):
            for channel in range(first, last):
                y = floats(op.y) + 3 * LANES * channel
                w = load_stored(storage, op.panels + (strip * op.inputs + channel) * LANES * item)
                store(y, load(y, LANES) + w, LANES)
                store(y + LANES, multiply_add(w, w, load(y + LANES, LANES)), LANES)
                store(y + 2 * LANES, maximum(absolute(w), load(y + 2 * LANES, LANES)), LANES)

    return Kernel(measure, MEASURING)


@cache
def weights_kernel(storage: str) -> Kernel:
    """A strip of floats [input, 16] to one of bytes [input / 4, 16, 4], then its scales, then its outliers."""
    row_bytes = LANES * ITEM_BYTES[storage]

    def quantise(address: int, strip: int, _: int, __: int, scratch: int) -> None:
        op = record_at(address, WEIGHTS)
        steps, means, rotated = op.padded // 4, floats(op.means), floats(scratch)
        source = op.panels + strip * op.inputs * row_bytes
        y = floats(op.y) + strip * (steps + 1 + op.outlier_count) * LANES
        for channel in range(op.padded):
            w = splat(0.0)
            if channel < op.inputs:
                w = (load_stored(storage, source + channel * row_bytes) - means[channel]) * floats(op.factors)[channel]
            store(rotated + channel * LANES, w, LANES)
            if channel % GROUP == GROUP - 1:
                _rotate_down(rotated + (channel + 1 - GROUP) * LANES)
        peaks, squares = splat(TINY), splat(0.0)
        for first in range(0, steps, 4):
            low, high = splat(0.0), splat(0.0)
            for step in range(first, first + 4):
                a, b, c, d = _word(rotated, step)
                peaks, low, high = maximum(peaks, _peak(a, b, c, d)), low + (a * a + b * b), high + (c * c + d * d)
            squares = maximum(squares, maximum(low, high))
        peaks = _within_short_sums(peaks, squares, LONGEST_WEIGHTS)
        up = 127.0 / peaks
        for step in range(steps):
            a, b, c, d = _round(_word(rotated, step), up, WEIGHT_OFFSET)
            store(y + step * LANES, interleave_bytes(a, b, c, d), LANES)
        store(y + steps * LANES, peaks * (1 / (127 * GROUP)), LANES)  # the two rotations' gain too
        for number in range(op.outlier_count):
            channel = integers(op.outliers)[number]
            w = load_stored(storage, source + channel * row_bytes) - means[channel]
            store(y + (steps + 1 + number) * LANES, w, LANES)

    return Kernel(quantise, WEIGHTS)


def _activations(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, ACTIVATIONS)
    inputs, padded, rotated = op.inputs, op.padded, floats(scratch)
    means, factors = floats(op.means), floats(op.factors)
    for row in range(first, last):
        x, y = floats(op.x) + row * inputs, floats(op.y) + row * op.y_stride
        common, peaks, squares = splat(0.0), splat(TINY), splat(0.0)
        for i in range(0, padded, GROUP):
            a, b = load(x + i, inputs - i), load(x + (i + LANES), inputs - i - LANES)
            c, d = load(x + (i + 2 * LANES), inputs - i - 2 * LANES), load(x + (i + 3 * LANES), inputs - i - 3 * LANES)
            e, f, g, h = _four(means + i, LANES)
            common = common + (multiply_add(a, e, b * f) + multiply_add(c, g, d * h))
            e, f, g, h = _four(factors + i, LANES)
            a, b, c, d = _butterflies(hadamard(a * e), hadamard(b * f), hadamard(c * g), hadamard(d * h))
            peaks = maximum(peaks, _peak(a, b, c, d))
            if SHORT_SUMS:
                # Two products with unsigned weights must fit in 16 bits too: 255 × 128 < 2¹⁵.
                peaks = maximum(peaks, maximum(absolute(a + b), absolute(c + d)))
                low, high = sums_of_four(multiply_add(a, a, b * b)), sums_of_four(multiply_add(c, c, d * d))
                squares = maximum(squares, maximum(low, high))
            _put_four(rotated + i, LANES, a, b, c, d)
        peak = largest(_within_short_sums(peaks, squares, LONGEST_X))
        up, sums = splat(127.0 / peak), splat(0.0)
        for i in range(0, padded, GROUP):
            a, b, c, d = _round(_four(rotated + i, LANES), up, 0)
            if not SHORT_SUMS:  # those have a correction each
                sums = sums + (((a - ROUNDER) + (b - ROUNDER)) + ((c - ROUNDER) + (d - ROUNDER)))
            store_x(y, interleave_bytes(a, b, c, d))
            y = y + GROUP_WORDS
        y[SCALE], y[COMMON] = peak / 127.0, total(common)
        words(address_of(y))[OFFSET] = WEIGHT_OFFSET * np.int32(total(sums))
        for number in range(op.outlier_count):
            y[OUTLIERS + number] = x[integers(op.outliers)[number]]


@inlined
def _peak(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    return maximum(maximum(absolute(a), absolute(b)), maximum(absolute(c), absolute(d)))


@inlined
def _within_short_sums(peaks: Vector, squares: Vector, longest: float) -> Vector:
    """The size that becomes 127, given the largest number and the largest squared length of a run."""
    return maximum(peaks, square_root(squares) * (127 / longest)) if SHORT_SUMS else peaks


@inlined
def _round(four: Four, scale: Vector, offset: int) -> Four:
    a, b, c, d = four
    rounder = splat(ROUNDER + offset)
    a, b = multiply_add(a, scale, rounder), multiply_add(b, scale, rounder)
    return a, b, multiply_add(c, scale, rounder), multiply_add(d, scale, rounder)


@inlined
def _word(rows: Pointer, step: int) -> Four:
    """The four channels that share a word, from [channel, lane]."""
    return _four(rows + (step // LANES * GROUP + step % LANES) * LANES, LANES * LANES)


@inlined
def _four(start: Pointer, stride: int) -> Four:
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
def _butterflies(a: Vector, b: Vector, c: Vector, d: Vector) -> Four:
    """The Hadamard transform of size 4."""
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@inlined
def _rotate_down(rows: Pointer) -> None:
    """The Hadamard transform of size 64 down the columns of [64, lane], as three of size 4."""
    for distance in (LANES, 4 * LANES, 16 * LANES):
        for start in range(0, GROUP * LANES, 4 * distance):
            for i in range(start, start + distance, LANES):
                a, b, c, d = _four(rows + i, distance)
                a, b, c, d = _butterflies(a, b, c, d)
                _put_four(rows + i, distance, a, b, c, d)


QUANTISE = Kernel(_activations, ACTIVATIONS)
