"""Products of float32 matrices that change at every step, so that nothing can be packed ahead.

A task packs a panel of b into its scratch, a slab at a time, and multiplies many rows of a by it. Meanwhile it
prefetches the slab that is likely to come next.
"""

from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mirada.kernels.formats.floats import FLOAT32
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import I64, address_of, fields, floats, integers, prefetch, record_at
from mirada.kernels.target import LANES, PANEL, PLANES, TILE_ROWS
from mirada.kernels.tile import Operands, emit_any_shape
from mirada.kernels.training.launch import empty, launch, require_floats
from mirada.kernels.training.tiles import flip, row_starts
from mirada.kernels.vectors import load, store

FEWEST_ROWS, MOST_ROWS, TASKS_FOR_A_THREAD = 96, 1024, 3  # a task's rows repay its packing, and stay in the cache
SLAB_DEPTH = 768
PLANE = (SLAB_DEPTH + 1) * LANES  # floats; the planes then fall in different cache sets
# b is [depth, columns], or with `b_rows`, a table of where 16 rows start, [columns, depth].
MULTIPLYING = fields("a a_stride b b_rows bias c depth columns")
FLIPPING = fields("x x_rows count width y y_stride")


def fits(*sizes: int) -> bool:
    """Whether a layer of these sizes is whole panels in all its three products."""
    return not any(size % PANEL for size in sizes)


def times(a: Tensor, b: Tensor) -> Tensor:
    """a b"""
    require_floats(a, b, fitting=a.shape[1] == len(b) and fits(b.shape[1]))
    return _product(a, b, b.shape[1])


def times_transposed(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a bᵀ + bias"""
    require_floats(
        a, b, fitting=a.shape[1] == b.shape[1] and fits(*b.shape) and (bias is None or bias.shape == b.shape[:1])
    )
    bias = None if bias is None else bias.to(a).contiguous()
    return _product(a, b, len(b), b_rows=row_starts(LANES, b.shape[1]), bias=bias)


def transposed_times(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b"""
    count, width = a.shape
    require_floats(a, b, fitting=count == len(b) and fits(width, b.shape[1]))
    if not count:  # an idle expert's
        return a.new_zeros(width, b.shape[1])
    flipped = empty(width, (-(-count // LANES) | 1) * LANES)  # rows then fall in different cache sets
    source = {"x": a, "x_rows": row_starts(LANES, width), "count": count, "width": width}
    launch(FLIP, rows=width // PANEL, y=flipped, y_stride=flipped.shape[1], **source)
    return _product(flipped[:, :count], b, b.shape[1])


def _product(a: Tensor, b: Tensor, columns: int, **more: Any) -> Tensor:
    c, parts = empty(len(a), columns), columns // PANEL
    block = min(MOST_ROWS, max(FEWEST_ROWS, len(a) * parts // (TASKS_FOR_A_THREAD * torch.get_num_threads())))
    operands = {"a": a, "a_stride": a.stride(0), "b": b, "c": c, "depth": a.shape[1], "columns": columns, **more}
    launch(MULTIPLY, 4 * PLANES * PLANE, rows=len(a), block=block, parts=parts, **operands)
    return c


@intrinsic
def _tile(_: Any, rows: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[1]))._replace(plane=4 * PLANE, unrolled=4)
        emit_any_shape(builder, args[0], I64(PLANES), [PLANES], FLOAT32, values)

    return types.void(types.int64, types.UniTuple(types.int64, 7)), emit


def _multiply(address: int, first: int, last: int, panel: int, scratch: int) -> None:
    op = record_at(address, MULTIPLYING)
    slab, b, c, column = floats(scratch), floats(op.b), floats(op.c) + panel * PANEL, panel * PANEL
    whole, columns, tiles = op.depth, op.columns, (last - first + TILE_ROWS - 1) // TILE_ROWS
    for start in range(0, whole, SLAB_DEPTH):
        depth = min(SLAB_DEPTH, whole - start)
        if op.b_rows:
            for plane in range(PLANES):
                source = b + ((column + plane * LANES) * whole + start)
                flip(source, integers(op.b_rows), LANES, depth, slab + plane * PLANE, LANES)
        else:
            for step in range(depth):
                for plane in range(PLANES):
                    x = load(b + ((start + step) * columns + column + plane * LANES), LANES)
                    store(slab + (plane * PLANE + step * LANES), x, LANES)
        next_start, next_column = (start + depth, column) if start + depth < whole else (0, column + PANEL)
        lines = PLANES * min(SLAB_DEPTH, whole - next_start)
        for tile in range(tiles):
            row = first + tile * TILE_ROWS
            rows = min(TILE_ROWS, last - row)
            for line in range(lines * tile // tiles, lines * (tile + 1) // tiles):
                if op.b_rows:
                    prefetch(b + ((next_column + line % PANEL) * whole + next_start + line // PANEL * LANES))
                else:
                    prefetch(b + ((next_start + line // PLANES) * columns + next_column + line % PLANES * LANES))
            for line in range(TILE_ROWS * PLANES):
                prefetch(c + ((row + TILE_ROWS + line // PLANES) * columns + line % PLANES * LANES))
            if op.bias and not start:
                for line in range(rows * PLANES):
                    x = load(floats(op.bias) + (column + line % PLANES * LANES), LANES)
                    store(c + ((row + line // PLANES) * columns + line % PLANES * LANES), x, LANES)
            a, own = op.a + 4 * (row * op.a_stride + start), address_of(c + row * columns)
            _tile(rows, (a, 4 * op.a_stride, scratch, own, 4 * columns, depth, start + op.bias))


def _flip_panel(address: int, panel: int, _: int, __: int, scratch: int) -> None:
    op = record_at(address, FLIPPING)
    x, y, whole = floats(op.x) + panel * PANEL, floats(op.y) + panel * PANEL * op.y_stride, op.count // LANES * LANES
    for row in range(0, whole, LANES):
        flip(x + row * op.width, integers(op.x_rows), LANES, PANEL, y + row, op.y_stride)
    for row in range(whole, op.count):
        for column in range(PANEL):
            y[column * op.y_stride + row] = x[row * op.width + column]


MULTIPLY, FLIP = Kernel(_multiply, MULTIPLYING), Kernel(_flip_panel, FLIPPING)
