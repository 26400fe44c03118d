"""Both products of a frozen matrix in int8 or int4: x Wᵀ on the way forward, and g W on the way back.

g W sums over the outputs, which a packed matrix has side by side. A second copy would double the memory, so each
backward product makes its own: it transposes the levels, rotates them along the outputs, and rounds them to int8.
The gradient is rotated in the same way, which spreads its outliers, and the ordinary int8 kernel multiplies the two.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mirada.kernels import linear
from mirada.kernels.dots import WEIGHT_OFFSET
from mirada.kernels.formats import Int8Matrix
from mirada.kernels.formats.bit_fields import (
    BYTES,
    QUARTERS,
    VECTOR_BYTES,
    emit_scales,
    emit_word,
    group_bytes,
    quarter_bytes,
)
from mirada.kernels.formats.rotation import (
    GROUP,
    LONGEST_WEIGHTS,
    TINY,
    RotatedMatrix,
    four,
    peak_of,
    rotate_across,
    rounded,
    within_short_sums,
)
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import I64, fields, floats, integers, prefetch, record_at
from mirada.kernels.target import LANES, PANEL, PLANES
from mirada.kernels.tile import CACHE_LINE
from mirada.kernels.training.launch import empty, launch, require_floats
from mirada.kernels.training.tiles import flip, row_starts
from mirada.kernels.vectors import (
    FLOATS,
    INTS,
    interleave_bytes,
    largest,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    sums_of_four,
)

TRANSPOSED_BYTES = 2**25  # a larger matrix is transposed a part at a time
ROWS_IN_A_TASK = 16
SMALL_SHARE = 1 / 32  # of a row's largest gradient of a logit; those below it get a scale of their own
# With no `y`, it only fills in `peaks`: the size that is to become 127, for each rotated input channel.
TRANSPOSING = fields("panels plane panel_bytes count outputs first_group peaks y y_plane word_starts")
TRANSPOSING_SCRATCH = 4 * GROUP * (PANEL + LANES)
UNROTATING = fields("x width factors y y_stride left")


class RoundedProducts:
    """Rows are float32, contiguous and on the CPU."""

    def __init__(self, matrix: RotatedMatrix, gives_logits: bool = False) -> None:
        self.matrix, self._gives_logits, self._groups = matrix, gives_logits, len(matrix.means) // GROUP
        self.means, self.outliers = torch.tensor(matrix.means[: matrix.inputs]), torch.tensor(matrix.outliers)

    def kernels(self) -> list[Kernel]:
        return [transposing_kernel(self.matrix.bits), UNROTATE]

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _multiplied(self.matrix, _rounded_rows(self.matrix, x), bias)

    def backward(self, g: Tensor) -> Tensor:
        """g W, but for the part that is kept in floats: g's sums × `means`, and g `outlier_weights` at `outliers`."""
        if not self._gives_logits:
            return self._transposed_product(g)
        # Beside the few likeliest tokens all others would round to 0, though together they weigh as much.
        large, small = both = empty(2, *g.shape)
        torch.abs(g, out=large).gt_(SMALL_SHARE * large.amax(1, keepdim=True)).mul_(g)
        torch.sub(g, large, out=small)
        return self._transposed_product(both.flatten(0, 1)).unflatten(0, (2, len(g))).sum(0)

    def _transposed_product(self, g: Tensor) -> Tensor:
        matrix, (scales, factors) = self.matrix, self._factors
        dx, steps, rows = empty(len(g), matrix.inputs), len(scales) // 4, None
        at_once = max(1, TRANSPOSED_BYTES // (len(scales) * GROUP))
        for first in range(0, self._groups if len(g) else 0, at_once):
            count, start = min(at_once, self._groups - first), first * GROUP
            panels = empty(PLANES, count, steps + 1, LANES).view(torch.int32)
            self._transpose(rows=count, first_group=first, peaks=self._peaks, y=panels, y_plane=panels.stride(0))
            channels = np.zeros_like(scales), scales, matrix.outliers[:0]
            transposed = Int8Matrix(panels, count * GROUP, matrix.outputs, steps, "int8", 8, *channels)
            rows = _rounded_rows(transposed, g) if rows is None else rows
            part = {"x": _multiplied(transposed, rows), "width": count * GROUP, "factors": factors[start:]}
            place = {"y": dx[:, start:], "y_stride": matrix.inputs, "left": matrix.inputs - start}
            launch(UNROTATE, rows=len(g), block=ROWS_IN_A_TASK, **part, **place)
        return dx

    @cached_property
    def outlier_weights(self) -> Tensor:
        """[output, outlier]"""
        return self._tail()[1:, : self.matrix.outputs].T.clone()

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """For the gradient's channels before the product, and for the input's after it."""
        scales = self._tail()[0].numpy()
        usual = scales[: self.matrix.outputs].mean()  # keeps a small gradient clear of underflow
        return scales / usual, self.matrix.factors * usual

    @cached_property
    def _peaks(self) -> np.ndarray:
        peaks = np.full(self._groups * GROUP, TINY, np.float32)
        self._transpose(rows=self._groups, peaks=peaks)
        return peaks

    def _tail(self) -> Tensor:
        """[row of the tail, output]"""
        panels, rows = self.matrix.panels.view(torch.uint8).flatten(2), self.matrix.tail
        tail = panels[..., -rows * VECTOR_BYTES :].contiguous().view(torch.float32)
        return tail.unflatten(2, (rows, LANES)).permute(2, 1, 0, 3).flatten(1)

    def _transpose(self, **arguments: Any) -> None:
        panels, kernel = self.matrix.panels, transposing_kernel(self.matrix.bits)
        layout = {"plane": panels[0].nbytes, "panel_bytes": panels[0, 0].nbytes, "count": panels.shape[1]}
        layout["outputs"] = self.matrix.outputs
        launch(kernel, TRANSPOSING_SCRATCH, panels=panels, word_starts=row_starts(LANES, LANES), **layout, **arguments)


def _rounded_rows(matrix: RotatedMatrix, x: Tensor) -> Tensor:
    require_floats(x, fitting=x.shape[1:] == (matrix.inputs,))
    step = matrix.input_step()
    y = empty(len(x), step.width)
    launch(step.kernel, step.scratch_bytes, rows=len(x), block=ROWS_IN_A_TASK, x=x, y=y, **step.arguments)
    return y


def _multiplied(matrix: RotatedMatrix, x: Tensor, bias: Tensor | None = None) -> Tensor:
    y, panels = empty(len(x), matrix.outputs), matrix.panels
    tasks = {"rows": len(x), "block": linear.BLOCK_ROWS, "parts": panels.shape[1]}
    weight = {"weight": panels, "plane": panels[0].nbytes, "steps": matrix.steps, "tail": matrix.tail, "bias": bias}
    kernel = linear.linear_kernel(matrix.inner_product)
    launch(kernel, linear.SCRATCH_BYTES, x=x, x_stride=x.shape[1], y=y, outputs=matrix.outputs, **tasks, **weight)
    return y


@intrinsic(prefer_literal=True)
def _unpack_quarter(_: Any, bits: Any, group: Any, quarter: Any, levels: Any) -> Any:
    """A quarter of a group, for 16 outputs, to its rows of `levels` [channel, 64]. The row's scale is left out."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def read(offset: int, kind: Any, base: Any) -> Any:
            return builder.load(builder.inttoptr(builder.add(base, I64(offset)), kind.as_pointer()), align=1, typ=kind)

        count = bits.literal_value
        start = builder.add(args[1], builder.mul(args[2], I64(quarter_bytes(count))))
        words = [read(n * VECTOR_BYTES, INTS, start) for n in range(count // 2)]
        offset, scales = WEIGHT_OFFSET, None
        if count < 8:
            words, offset = [emit_word(builder, count, words, word) for word in range(4)], 2 ** (count - 1)
            scales = emit_scales(builder, read(QUARTERS * quarter_bytes(count), BYTES, args[1]))
        first = builder.gep(args[3], [builder.mul(args[2], I64(4 * PANEL))])
        for word, byte in np.ndindex(4, 4):
            high = builder.sub(
                builder.shl(words[word], INTS(24 - 8 * byte)), INTS(int(np.uint32(offset << 24).astype(np.int32)))
            )
            level = builder.sitofp(builder.ashr(high, INTS(24)), FLOATS)
            place = builder.bitcast(builder.gep(first, [I64((byte * LANES + word) * PANEL)]), FLOATS.as_pointer())
            builder.store(level if scales is None else builder.fmul(level, scales), place, align=4)

    return types.void(bits, types.int64, types.int64, levels), emit


@cache
def transposing_kernel(bits: int) -> Kernel:
    """A group of inputs becomes a panel, and each panel becomes a group."""
    size = GROUP * LANES if bits == 8 else group_bytes(bits)

    def transposing(address: int, number: int, _: int, __: int, scratch: int) -> None:
        op = record_at(address, TRANSPOSING)
        group, steps, levels = op.first_group + number, op.count * LANES, floats(scratch)
        peaks, words = floats(op.peaks) + group * GROUP, levels + GROUP * PANEL
        y = floats(op.y) + number * (steps + 1) * LANES
        for panel in range(op.count):
            for plane in range(PLANES):
                source = op.panels + plane * op.plane + panel * op.panel_bytes + group * size
                for line in range(0, size + CACHE_LINE, CACHE_LINE):
                    prefetch(floats(source + op.panel_bytes + line))
                for quarter in range(QUARTERS):
                    _unpack_quarter(bits, source, quarter, levels + plane * LANES)
            # Rows that only fill the last panel are all alike, so the rotation would pile them into one high peak.
            for output in range(op.outputs - panel * PANEL, PANEL):
                for channel in range(GROUP):
                    levels[channel * PANEL + output] = 0
            measuring = op.y == 0
            for channel in range(GROUP):
                a, b, c, d = four(levels + channel * PANEL, LANES)
                a, b, c, d = rotate_across(a, b, c, d)
                if measuring:
                    low, high = sums_of_four(multiply_add(a, a, b * b)), sums_of_four(multiply_add(c, c, d * d))
                    sizes = within_short_sums(peak_of(a, b, c, d), maximum(low, high), LONGEST_WEIGHTS)
                    peaks[channel] = max(peaks[channel], largest(sizes))
                else:
                    a, b, c, d = rounded((a, b, c, d), splat(np.float32(127) / peaks[channel]), WEIGHT_OFFSET)
                    store(words + channel * LANES, interleave_bytes(a, b, c, d), LANES)
            for plane in range(0 if measuring else PLANES):
                target = y + (plane * op.y_plane + panel * LANES * LANES)
                flip(words + plane * LANES * LANES, integers(op.word_starts), LANES, LANES, target, LANES)
        for plane in range(PLANES if op.y else 0):
            scales = load(peaks + plane * LANES, LANES) * (1 / (127 * GROUP))  # the two rotations' gain too
            store(y + (plane * op.y_plane + steps * LANES), scales, LANES)

    return Kernel(transposing, TRANSPOSING)


def _unrotate(address: int, first: int, last: int, _: int, scratch: int) -> None:
    """The forward pass multiplied x by factors and rotated it, so its gradient takes the same steps backwards."""
    op = record_at(address, UNROTATING)
    for row in range(first, last):
        x, y = floats(op.x) + row * op.width, floats(op.y) + row * op.y_stride
        for start in range(0, op.width, GROUP):
            a, b, c, d = four(x + start, LANES)
            vectors = rotate_across(a, b, c, d)
            for part in range(4):
                i = start + part * LANES
                store(y + i, vectors[part] * load(floats(op.factors) + i, LANES), op.left - i)


UNROTATE = Kernel(_unrotate, UNROTATING)
