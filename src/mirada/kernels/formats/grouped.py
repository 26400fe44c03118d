"""Weights in 4 or 6 bits, with a scale for each group of 64. They are what the precision int4 is made of.

A weight is its level × its group's scale, a signed byte, × its row's scale, a float: 4⅛ or 6⅛ bits in all. Given what
the matrix's inputs are like, rotation.py's rearrangements are fitted to those, and so is the rounding.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numba.core import cgutils
from torch import Tensor

from mirada.kernels.dots import corrected_words, emit_corrected, emit_products, x_words
from mirada.kernels.formats import rounding
from mirada.kernels.formats.bit_fields import (
    BYTES,
    FIELDS,
    QUARTERS,
    VECTOR_BYTES,
    emit_scales,
    emit_word,
    group_bytes,
    load_lane,
    load_scale,
    quarter_bytes,
)
from mirada.kernels.formats.error_feedback import Feedback, InputStatistics
from mirada.kernels.formats.floats import FloatMatrix
from mirada.kernels.formats.matrix import Packer
from mirada.kernels.formats.rotation import (
    GROUP,
    MEASURE,
    Columns,
    Rearrangement,
    RotatedMatrix,
    activations_kernel,
    channels,
    emit_tail,
    rotate_across,
    source,
)
from mirada.kernels.kernel import Kernel
from mirada.kernels.linear import linear_kernel
from mirada.kernels.memory import I32, I64, emit_opaque, emit_read, fields, floats, integers, record_at
from mirada.kernels.program import run_once
from mirada.kernels.slabs import Slabs
from mirada.kernels.target import LANES, PANEL, PLANES
from mirada.kernels.tile import INNER_PRODUCTS, InnerProduct, Strip
from mirada.kernels.vectors import FLOATS, INTS, emit_multiply_add, emit_splat, load, store

WEIGHTS_AT_ONCE = 2**22  # bounds the memory that packing takes
LOOKING_UP = fields(
    "ids table y width plane panel_bytes plus padded means factors outliers outlier_count", floats="scale"
)


@dataclass(frozen=True)
class GroupedMatrix(RotatedMatrix):
    """A step is a group, and `panels` are bytes."""

    @classmethod
    def pack(cls, weight: Tensor, packer: Packer, bits: int = 4, inputs: InputStatistics | None = None) -> Self:
        (outputs, width), threads = weight.shape, packer.threads
        rows = -(-WEIGHTS_AT_ONCE // (width * PANEL)) * PANEL
        whole = [FloatMatrix.pack(weight, Packer(threads, Slabs(0)))] if outputs <= rows else []

        def parts() -> Iterable[FloatMatrix]:
            return whole or (FloatMatrix.pack(part, Packer(threads, Slabs(0))) for part in weight.split(rows))

        chosen = Rearrangement.choose(Columns.of(parts(), width, threads), inputs.sizes if inputs else None, bits)
        (means, factors, outliers, _), inputs = chosen, inputs or InputStatistics.unknown(width)

        steps, rank = len(means) // GROUP, len(inputs.directions)
        panel_bytes = steps * group_bytes(bits) + (1 + len(outliers)) * VECTOR_BYTES
        panels = packer.slabs.take((PLANES, -(-outputs // PANEL), panel_bytes), torch.uint8)
        arguments = chosen.for_weights() | Feedback.plan(inputs, factors)._asdict()
        arguments |= {"plane": panels.stride(0), "panel_bytes": panel_bytes, "bits": bits, "directions": rank}
        arguments["offsets"], scratch = PANEL * np.arange(max(rank, GROUP)), rounding.scratch_bytes(len(means), rank)
        for part, y in zip(parts(), panels.split(rows // PANEL, dim=1), strict=True):
            run_once(
                rounding.ROUND, threads, scratch, rows=y.shape[1], count=y.shape[1], y=y, **source(part), **arguments
            )
        return cls(panels, outputs, width, steps, f"int{bits}", bits, means, factors, outliers)

    @staticmethod
    def kernels() -> list[Kernel]:
        running = [(activations_kernel(bits), linear_kernel(f"int{bits}")) for bits in FIELDS]
        return [MEASURE, rounding.ROUND, look_up_kernel(6), *(kernel for pair in running for kernel in pair)]

    def look_up(self) -> tuple[Kernel, dict[str, Any]]:
        layout = {"plane": self.panels.stride(0), "panel_bytes": self.panels.stride(1), "width": self.inputs}
        arguments = {"table": self.panels, **layout, **channels(self.means, self.factors, self.outliers)}
        return look_up_kernel(self.bits), arguments


class GroupedProduct(InnerProduct):
    """A group's products are summed as integers, in registers, and then scaled and added to floats in memory.

    This reads a byte for each weight and a float for each scale, which is what the packed form is unpacked to.
    """

    sums_in_memory, prefetches = True, True
    b_bytes, quarter_bytes = GROUP + 4, 4 * VECTOR_BYTES

    def __init__(self, bits: int) -> None:
        self.bits, self.a_bytes = bits, 4 * x_words(GROUP, bits)

    def weights(self, builder: Any, quarter: Any, word: int) -> Any:
        return emit_read(builder, builder.add(quarter, I64(word * VECTOR_BYTES)), INTS)

    def scales(self, builder: Any, place: Any) -> Any:
        return emit_read(builder, place, FLOATS)

    def emit_step(self, strip: Strip, a: Any, b: Any, step: Any) -> None:
        builder = strip.builder
        a, b = strip.address(a, (step, self.a_bytes)), strip.address(b, (step, LANES * self.b_bytes))
        rows = [emit_opaque(builder, strip.address(a, (row, strip.at.a_stride))) for row in range(strip.rows)]
        planes = [strip.address(b, (vector, strip.at.plane)) for vector in range(strip.vectors)]
        held = {place: cgutils.alloca_once(builder, INTS, zfill=True) for place in strip.sums}
        by_quarter = corrected_words(self.bits) == 4  # otherwise the whole group has one correction

        with cgutils.for_range(builder, I64(QUARTERS)) as loop:
            if strip.at.ahead is not None:
                strip.prefetch(strip.address(loop.index, (step, QUARTERS)), QUARTERS, self.b_bytes)
            x = [strip.address(row, (loop.index, 4 * (4 + by_quarter))) for row in rows]
            sums = {place: INTS(0) if by_quarter else builder.load(own) for place, own in held.items()}
            self._add_quarter(strip, x, [strip.address(b, (loop.index, self.quarter_bytes)) for b in planes], sums)
            for place, own in held.items():
                if by_quarter:
                    corrected = emit_corrected(builder, sums[place], _word_of_x(strip, x[place[0]], 4))
                    sums[place] = builder.add(builder.load(own), corrected)
                builder.store(sums[place], own)

        scales = [self.scales(builder, strip.address(b, (QUARTERS, self.quarter_bytes))) for b in planes]
        corrections = [] if by_quarter else [_word_of_x(strip, row, 16) for row in rows]
        for (row, vector), total in strip.sums.items():
            whole = builder.load(held[row, vector])
            whole = builder.sitofp(whole if by_quarter else emit_corrected(builder, whole, corrections[row]), FLOATS)
            builder.store(emit_multiply_add(builder, whole, scales[vector], builder.load(total)), total)

    def _add_quarter(self, strip: Strip, x: list[Any], quarters: list[Any], sums: dict[tuple[int, int], Any]) -> None:
        for word in range(4):
            weights = [self.weights(strip.builder, quarter, word) for quarter in quarters]
            for row, start in enumerate(x):
                inputs = _word_of_x(strip, start, word)
                for vector, own in enumerate(weights):
                    sums[row, vector] = emit_products(strip.builder, inputs, own, sums[row, vector])


class PackedProduct(GroupedProduct):
    """The same, from the bit fields in which the weights are stored."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits)
        self.b_bytes, self.quarter_bytes = group_bytes(bits) // LANES, quarter_bytes(bits)
        self.unpacked = GroupedProduct(bits)

    def weights(self, builder: Any, quarter: Any, word: int) -> Any:
        """They are read anew for each word, since no register is free to keep them in."""
        stored = [GroupedProduct.weights(self, builder, quarter, number) for number in range(self.bits // 2)]
        return emit_word(builder, self.bits, stored, word)

    def scales(self, builder: Any, place: Any) -> Any:
        return emit_scales(builder, emit_read(builder, place, BYTES))

    def emit_unpack(self, builder: Any, source: Any, target: Any) -> None:
        *quarters, last = (builder.add(source, I64(n * self.quarter_bytes)) for n in range(QUARTERS + 1))
        vectors = [self.weights(builder, quarter, word) for quarter in quarters for word in range(4)]
        for number, vector in enumerate([*vectors, self.scales(builder, last)]):
            place = builder.add(target, I64(number * VECTOR_BYTES))
            builder.store(vector, builder.inttoptr(place, vector.type.as_pointer()), align=4)

    def emit_end(self, strip: Strip, b: Any) -> None:
        builder, at = strip.builder, strip.at
        with builder.if_then(builder.icmp_signed(">", at.tail, I64(0))):
            a, b = strip.address(at.a, (at.depth, self.a_bytes)), strip.address(b, (at.depth, group_bytes(self.bits)))
            emit_tail(strip, a, b, lambda sums, _: sums)


def _word_of_x(strip: Strip, start: Any, word: int) -> Any:
    return emit_splat(strip.builder, strip.read(strip.address(start, (word, 4)), I32))


INNER_PRODUCTS.update({f"int{bits}": PackedProduct(bits) for bits in FIELDS})


@cache
def look_up_kernel(bits: int) -> Kernel:
    """An embedding's rows, with the rearrangements undone."""
    group_size = group_bytes(bits)

    def look_up(address: int, first: int, last: int, _: int, scratch: int) -> None:
        op = record_at(address, LOOKING_UP)
        width = op.width
        for row in range(first, last):
            panel, column = divmod(integers(op.ids)[row], PANEL)
            group, lane = op.table + column // LANES * op.plane + panel * op.panel_bytes, column % LANES
            tail, y = floats(group + op.padded // GROUP * group_size) + lane, floats(op.y) + row * width
            for start in range(0, op.padded, GROUP):
                a, b, c, d = load_lane(bits, group + 4 * lane)
                group += group_size
                step, levels = load_scale(group - LANES + lane) * tail[0], rotate_across(a, b, c, d)
                for part in range(4):
                    i = start + part * LANES
                    store(y + i, levels[part] * step * load(floats(op.factors) + i, LANES), width - i)
            for number in range(op.outlier_count):
                y[integers(op.outliers)[number]] = tail[(1 + number) * LANES]
            for i in range(0, width, LANES):
                whole = (load(y + i, width - i) + load(floats(op.means) + i, LANES)) * op.scale
                if op.plus:
                    whole = whole + load(floats(op.plus) + (row * width + i), width - i)
                store(y + i, whole, width - i)

    return Kernel(look_up, LOOKING_UP)
