"""Weights and activations in 8 bits, with one scale a row, and without calibration data.

One scale a row lets a whole dot product stay in integers, but only works if no few numbers dwarf the rest. Four exact
rearrangements of x Wᵀ see to that before anything is rounded:

- What all outputs share, each input channel's mean weight, is taken out and added back as one float.
- The few channels with a huge weight stay in float. They carry the huge activations of an attention sink.
- Channels are rescaled towards equal norms. A channel with small weights tends to have large activations.
- A Hadamard rotation spreads each 64 channels over one another, in x and in W alike.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from mirada.kernels.dots import SHORT_SUMS, WEIGHT_OFFSET, WEIGHT_WORDS, X_WORDS, emit_dot, store_x, x_words
from mirada.kernels.formats.floats import FLOAT32, STORAGE, FloatMatrix
from mirada.kernels.formats.matrix import InputStep, Matrix, Packer
from mirada.kernels.jit import inlined
from mirada.kernels.kernel import Kernel
from mirada.kernels.linear import linear_kernel
from mirada.kernels.memory import I32, I64, Pointer, address_of, fields, floats, integers, record_at, words
from mirada.kernels.program import run_once
from mirada.kernels.slabs import Slabs
from mirada.kernels.target import LANES, PLANES
from mirada.kernels.tile import INNER_PRODUCTS, InnerProduct, Strip
from mirada.kernels.vectors import (
    FLOATS,
    INTS,
    ITEM_BYTES,
    Vector,
    absolute,
    emit_multiply_add,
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
OUTLIER_SIZE, CHANNELS_PER_OUTLIER = 10, 128  # a weight this many times the typical one, in at most 1 channel of 128
SCALE, OFFSET, COMMON, OUTLIERS = range(4)  # the words that follow a row of activations
ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits

# A short sum is at most the product of its two runs' lengths, and rounding adds under 1.5 to each: 171 × 191 < 2¹⁵.
LONGEST_X, LONGEST_WEIGHTS = 169.5, 189.5

Four = tuple[Vector, Vector, Vector, Vector]
MEASURING = fields("panels count inputs y")
WEIGHTS = fields("panels y inputs padded means factors outliers outlier_count")
ACTIVATIONS = fields("x y inputs padded y_stride means factors outliers outlier_count")


@dataclass(frozen=True)
class Int8Matrix(Matrix):
    """A step is a word of four weights. A panel's tail is a row of scales, and then a row for each outlier."""

    means: np.ndarray  # [padded]
    factors: np.ndarray  # [padded], for the activations
    outliers: np.ndarray

    @classmethod
    def pack(cls, weight: Tensor, packer: Packer) -> Self:
        return cls.of_floats(FloatMatrix.pack(weight, Packer(packer.threads, Slabs(0))), packer)

    @classmethod
    def of_floats(cls, exact: FloatMatrix, packer: Packer) -> Self:
        storage, inputs, count = exact.inner_product, exact.inputs, exact.panels.shape[1]
        source: dict[str, Any] = {"panels": exact.panels, "inputs": inputs}
        measured = np.zeros((inputs, 3, LANES), np.float32)
        strips = PLANES * count
        run_once(measure_kernel(storage), packer.threads, rows=inputs, block=64, count=strips, y=measured, **source)
        means, squares = measured[:, :2].sum(-1, np.float64).T / exact.outputs
        spreads, peaks = np.sqrt(np.maximum(squares - means**2, 0)), measured[:, 2].max(-1)
        typical = max(float(np.sqrt(np.mean(spreads**2))), TINY)
        outliers = np.argsort(-peaks, kind="stable")[: inputs // CHANNELS_PER_OUTLIER]
        outliers = outliers[peaks[outliers] > OUTLIER_SIZE * typical].astype(np.int64)

        balance = np.sqrt(np.maximum(spreads / typical, 1e-3))
        padded = inputs + -inputs % GROUP
        table = np.zeros((3, padded), np.float32)
        table[:, :inputs] = means, balance, 1 / balance
        table[1:, outliers] = 0
        panels = packer.slabs.take((PLANES, count, padded // 4 + 1 + len(outliers), LANES), torch.int32)
        parts = {**source, **_channels(table[0], table[2], outliers)}
        run_once(weights_kernel(storage), packer.threads, 4 * padded * LANES, rows=strips, y=panels, **parts)
        return cls(panels, exact.outputs, inputs, padded // 4, "int8", table[0], table[1], outliers)

    @staticmethod
    def kernels() -> list[Kernel]:
        packing = (make(storage) for make in (measure_kernel, weights_kernel) for storage in STORAGE.values())
        return [QUANTISE, linear_kernel("int8"), *packing]

    def input_step(self) -> InputStep:
        width = x_words(len(self.means)) + OUTLIERS + len(self.outliers)
        width += -width % LANES
        arguments = {"inputs": self.inputs, "y_stride": width, **_channels(self.means, self.factors, self.outliers)}
        return InputStep(QUANTISE, width, 4 * len(self.means), arguments)


def _channels(means: np.ndarray, factors: np.ndarray, outliers: np.ndarray) -> dict[str, Any]:
    counts = {"padded": len(means), "outlier_count": len(outliers)}
    return {"means": means, "factors": factors, "outliers": outliers, **counts}


class Int8Product(InnerProduct):
    b_bytes, a_bytes, steps_at_once, sums_in_memory = 4, 4 * X_WORDS // WEIGHT_WORDS, WEIGHT_WORDS, SHORT_SUMS

    def emit_step(self, strip: Strip, a: Any, b: Any, step: Any) -> None:
        builder = strip.builder
        rows_of_b = [strip.vectors_of_b(b, builder.add(step, I64(n)), INTS, 4 * LANES) for n in range(WEIGHT_WORDS)]
        places = [strip.address(a, (step, self.a_bytes), (word, 4)) for word in range(X_WORDS)]
        for row in range(strip.rows):
            x = [strip.of_row(place, row, I32) for place in places]
            for vector, weights in enumerate(zip(*rows_of_b, strict=True)):
                sums = strip.sums[row, vector]
                new = emit_dot(builder, x, list(weights), builder.bitcast(builder.load(sums), INTS))
                builder.store(builder.bitcast(new, FLOATS), sums)

    def emit_end(self, strip: Strip, b: Any) -> None:
        """Scale the sums to floats, and add what was kept out of the 8 bits."""
        builder, at = strip.builder, strip.at
        with builder.if_then(builder.icmp_signed(">", at.tail, I64(0))):
            a, b = strip.address(at.a, (at.depth, self.a_bytes)), strip.address(b, (at.depth, 4 * LANES))
            for row in range(strip.rows):
                scale, common = (strip.of_row(strip.address(a, (n, 4)), row, ir.FloatType()) for n in (SCALE, COMMON))
                offset = strip.of_row(strip.address(a, (OFFSET, 4)), row, I32)
                for vector, scales in enumerate(strip.vectors_of_b(b, I64(0), FLOATS, 0)):
                    sums = strip.sums[row, vector]
                    exact = builder.sitofp(builder.sub(builder.bitcast(builder.load(sums), INTS), offset), FLOATS)
                    builder.store(emit_multiply_add(builder, builder.fmul(exact, scales), scale, common), sums)
            outliers = builder.sub(at.tail, I64(1))
            strip.multiply(FLOAT32, strip.address(a, (OUTLIERS, 4)), strip.address(b, (4, LANES)), outliers, False)


INNER_PRODUCTS["int8"] = Int8Product()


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
