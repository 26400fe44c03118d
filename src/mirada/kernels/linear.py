"""The linear layer, over weights packed in panels of 64 outputs, with bias, activation, gate and residual."""

from functools import cache

from mirada.kernels.functions import activate
from mirada.kernels.jit import subroutine
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import CACHE_LINE, Pointer, fields, floats, prefetch, record_at
from mirada.kernels.target import LANES, PANEL, PLANES, TILE_ROWS
from mirada.kernels.tile import INNER_PRODUCTS, ROWS_ACROSS, multiply_panel, multiply_unpacked, unpack_step
from mirada.kernels.vectors import load, store

# A panel is `steps` rows long, and a format may keep `tail` rows more.
LINEAR = fields("x x_stride weight plane steps tail y outputs bias activation times times_stride plus")
BLOCK_ROWS = 192

# A panel is read in slabs. While one is multiplied by every row, the next is prefetched. Few rows wait for memory, and
# want slabs that fit the first-level cache; many rows wait for arithmetic, and want long runs from the second level.
FEW_ROWS = 48
SMALL_SLAB, LARGE_SLAB = 4 * 2**10, 64 * 2**10  # bytes in each plane
# Rows that take the whole panel in one strip need no slabs, and prefetch this far ahead. Where several rows fit, their
# arithmetic leaves the processor no room to look ahead by itself.
NEAR = 2048 if ROWS_ACROSS > 2 else 512
SUMS_BYTES = BLOCK_ROWS * PANEL * 4
SCRATCH_BYTES = SUMS_BYTES + PLANES * LARGE_SLAB


@cache
def linear_kernel(name: str) -> Kernel:
    """For the inner product of this name."""
    inner = INNER_PRODUCTS[name]
    step_bytes, tail_bytes, x_bytes = LANES * inner.b_bytes, LANES * inner.tail_bytes, inner.a_bytes
    unpacks, unpacked_bytes = inner.unpacked is not None, LANES * (inner.unpacked or inner).b_bytes

    def linear(address: int, first: int, last: int, panel: int, scratch: int) -> None:
        op = record_at(address, LINEAR)
        tiles = (last - first + TILE_ROWS - 1) // TILE_ROWS
        across = last - first <= ROWS_ACROSS
        slab_depth = op.steps if across else (SMALL_SLAB if last - first <= FEW_ROWS else LARGE_SLAB) // step_bytes
        unpacking = unpacks and last - first > FEW_ROWS
        slab_depth, spare = LARGE_SLAB // unpacked_bytes if unpacking else slab_depth, scratch + SUMS_BYTES
        pace = (CACHE_LINE + tiles - 1) // tiles
        steps, x_stride, tail = op.steps, op.x_stride * 4, op.tail
        weight = op.weight + panel * (steps * step_bytes + tail * tail_bytes)
        for start in range(0, steps, slab_depth):
            depth = min(slab_depth, steps - start)
            slab, ends = weight + start * step_bytes, start + depth == steps
            if unpacks and unpacking:
                for step in range(depth):
                    for plane in range(PLANES):
                        source = slab + plane * op.plane + step * step_bytes
                        unpack_step(name, source, spare + (plane * depth + step) * unpacked_bytes)
            for tile in range(tiles):
                row = first + tile * TILE_ROWS
                rows = min(TILE_ROWS, last - row)
                x, sums = op.x + row * x_stride + start * x_bytes, scratch + (row - first) * PANEL * 4
                ahead = slab + (NEAR if across else depth * step_bytes + depth * step_bytes * tile // tiles)
                operands = (x, x_stride, slab, sums, PANEL * 4, depth, start, op.plane, ahead, pace, tail * ends)
                if ends:
                    _prefetch_ending(address, row, rows, panel * PANEL)
                if unpacks and unpacking and rows == TILE_ROWS:
                    for line in range(ahead, ahead + depth * step_bytes // tiles + CACHE_LINE, CACHE_LINE):
                        for plane in range(PLANES):
                            prefetch(floats(line + plane * op.plane))
                    multiply_unpacked(name, (x, x_stride, spare, sums, PANEL * 4, depth, start), depth * unpacked_bytes)
                    x, b = x + depth * x_bytes, slab + depth * step_bytes  # only the tail is left
                    operands = (x, x_stride, b, sums, PANEL * 4, 0, 1, op.plane, ahead, pace, tail * ends)
                multiply_panel(name, rows, operands)
                if ends:
                    _finish(address, floats(sums), row, rows, panel * PANEL)

    return Kernel(linear, LINEAR)


@subroutine
def _prefetch_ending(address: int, first: int, rows: int, start: int) -> None:
    """A tile's rows lie far apart in y, so the processor doesn't see them coming."""
    op = record_at(address, LINEAR)
    for row in range(first, first + rows):
        for column in range(start, start + PANEL, LANES):
            prefetch(floats(op.y) + (row * op.outputs + column))
            if op.times:
                prefetch(floats(op.times) + (row * op.times_stride + column))
            if op.plus:
                prefetch(floats(op.plus) + (row * op.outputs + column))


@subroutine
def _finish(address: int, sums: Pointer, first: int, rows: int, start: int) -> None:
    op = record_at(address, LINEAR)
    outputs, activation, bias, times, plus, out = op.outputs, op.activation, op.bias, op.times, op.plus, op.y
    for row in range(first, first + rows):
        for column in range(start, min(start + PANEL, outputs), LANES):
            left, place = outputs - column, row * outputs + column
            y = load(sums + ((row - first) * PANEL + column - start), LANES)
            if bias:
                y = y + load(floats(bias) + column, left)
            y = activate(y, activation)
            if times:
                y = y * load(floats(times) + (row * op.times_stride + column), left)
            if plus:
                y = y + load(floats(plus) + place, left)
            store(floats(out) + place, y, left)
