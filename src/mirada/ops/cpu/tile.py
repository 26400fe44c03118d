"""The register tile: the one matrix product behind linear layers and attention, on every target.

It multiplies a few rows of A by up to 64 columns of B, with the sums held in registers. Each sum runs over the inner
dimension in order, whatever the tile's shape, which is why a row gives the same bits alone and in a batch.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mirada.ops.cpu.memory import I64, emit_prefetch
from mirada.ops.cpu.target import LANES, PANEL, TARGET, TILE_ROWS
from mirada.ops.cpu.vectors import FLOATS, ITEM_BYTES, emit_multiply_add, emit_splat, emit_widen, stored_vector

CACHE_LINE = 64


class Operands(NamedTuple):
    """c = a b, or c += a b with `resume`. Addresses and row strides are in bytes."""

    a: Any
    a_stride: Any
    b: Any
    b_stride: Any
    c: Any
    c_stride: Any
    depth: Any  # the inner dimension
    resume: Any
    ahead: Any = None  # memory to prefetch meanwhile
    pace: Any = None  # bytes of it for each cache line of b


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, storage: Any, rows: Any, operands: Any) -> Any:
    """A tile across one whole panel of stored weights."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[2]))
        _emit_any_shape(builder, args[1], I64(PANEL // LANES), [PANEL // LANES], storage.literal_value, values)

    return types.void(storage, types.int64, types.UniTuple(types.int64, 10)), emit


@intrinsic
def multiply_floats(_: Any, rows: Any, vectors: Any, operands: Any) -> Any:
    """A tile across one to four vectors of float32."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[2]))
        _emit_any_shape(builder, args[0], args[1], [1, 2, 3, 4], "float32", values)

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, 8)), emit


def _emit_any_shape(builder: Any, rows: Any, vectors: Any, widths: list[int], storage: str, at: Operands) -> None:
    """Registers have no index, so each shape is its own code, behind a switch."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(builder.add(builder.mul(vectors, I64(TILE_ROWS)), rows), end)
    for width in widths:
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"tile.{height}x{width}")
            switch.add_case(I64(width * TILE_ROWS + height), case)
            builder.position_at_end(case)
            _emit_tile(builder, height, width, storage, at)
            builder.branch(end)
    builder.position_at_end(end)


def _vectors_at_once(rows: int, vectors: int) -> int:
    """The widest strip that fits the registers: its sums, a row of b unless that is used only once, and one of a."""
    held = rows + (rows > 1)
    return max(n for n in range(1, vectors + 1) if vectors % n == 0 and (n == 1 or held * n < TARGET.registers))


def _emit_tile(builder: Any, rows: int, vectors: int, storage: str, at: Operands) -> None:
    strip = _vectors_at_once(rows, vectors)
    stored, vector_bytes = stored_vector(storage), LANES * ITEM_BYTES[storage]

    def offset(base: Any, *terms: tuple[Any, Any]) -> Any:
        for factors in terms:
            base = builder.add(base, builder.mul(*(I64(f) if isinstance(f, int) else f for f in factors)))
        return base

    def read(address: Any, kind: Any) -> Any:
        return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)

    with cgutils.for_range(builder, I64(vectors // strip)) as strips:
        b, c = offset(at.b, (strips.index, strip * vector_bytes)), offset(at.c, (strips.index, strip * LANES * 4))
        homes = {(r, v): offset(c, (r, at.c_stride), (v, LANES * 4)) for r in range(rows) for v in range(strip)}
        sums = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in homes}
        with builder.if_then(builder.icmp_signed("!=", at.resume, I64(0))):
            for place, home in homes.items():
                builder.store(read(home, FLOATS), sums[place])

        with cgutils.for_range(builder, at.depth) as steps:
            if at.ahead is not None:
                strip_bytes = strip * vector_bytes
                done = builder.mul(offset(steps.index, (strips.index, at.depth)), I64(strip_bytes))
                reached = builder.lshr(builder.mul(done, at.pace), I64(CACHE_LINE.bit_length() - 1))
                for line in range(-(-strip_bytes // CACHE_LINE)):
                    emit_prefetch(builder, offset(builder.add(at.ahead, reached), (line, at.pace)))
            row_of_b = offset(b, (steps.index, at.b_stride))
            bs = [emit_widen(builder, read(offset(row_of_b, (v, vector_bytes)), stored), storage) for v in range(strip)]
            for r in range(rows):
                a = emit_splat(builder, read(offset(at.a, (r, at.a_stride), (steps.index, 4)), ir.FloatType()))
                for v in range(strip):
                    builder.store(emit_multiply_add(builder, a, bs[v], builder.load(sums[r, v])), sums[r, v])

        for place, home in homes.items():
            builder.store(builder.load(sums[place]), builder.inttoptr(home, FLOATS.as_pointer()), align=4)
