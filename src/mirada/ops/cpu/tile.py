"""The register tile: the one matrix product behind linear layers and attention, on every target and in every format.

It multiplies a few rows of A by up to 64 columns of B, with the sums held in registers. Each sum runs over the inner
dimension in order, whatever the tile's shape, which is why a row gives the same bits alone and in a batch.
"""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mirada.ops.cpu.dots import SHORT_SUMS, WEIGHT_WORDS, X_WORDS, emit_dot
from mirada.ops.cpu.memory import I32, I64, emit_prefetch
from mirada.ops.cpu.target import LANES, PLANES, TARGET, TILE_ROWS
from mirada.ops.cpu.vectors import FLOATS, INTS, ITEM_BYTES, emit_multiply_add, emit_splat, emit_widen, stored_vector

CACHE_LINE = 64
FLOAT = ir.FloatType()
A_BYTES_PER_STEP = dict.fromkeys(ITEM_BYTES, 4) | {"int8": 4 * X_WORDS // WEIGHT_WORDS}

# A row of 8-bit A is followed by these floats, and a panel of 8-bit B by a row of scales and a row for each outlier.
SCALE, OFFSET, COMMON, OUTLIERS = range(4)


class Operands(NamedTuple):
    """c = a b, or c += a b with `resume`. Addresses and strides are in bytes."""

    a: Any
    a_stride: Any
    b: Any
    c: Any
    c_stride: Any
    depth: Any  # steps along the inner dimension, each over one row of b
    resume: Any
    b_rows: Any = None  # for floats: a table of where each row of b starts, in floats
    plane: Any = None  # for weights: from one vector of a row to the next
    ahead: Any = None  # where in the first plane to prefetch meanwhile
    pace: Any = None  # bytes of that for each cache line of b
    unrolled: int = 1  # steps in one turn of the loop
    outliers: Any = None  # for 8 bits: how many there are, once `depth` reaches the end; until then, -1


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, storage: Any, rows: Any, operands: Any) -> Any:
    """A tile across one whole panel of stored weights. The operands are all but `b_rows` and `unrolled`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        names = [name for name in Operands._fields if name not in ("b_rows", "unrolled")]
        values = Operands(**dict(zip(names, cgutils.unpack_tuple(builder, args[2]), strict=True)))
        _emit_any_shape(builder, args[1], I64(PLANES), [PLANES], storage.literal_value, values)

    return types.void(storage, types.int64, types.UniTuple(types.int64, 11)), emit


@intrinsic
def multiply_floats(_: Any, rows: Any, vectors: Any, operands: Any) -> Any:
    """A tile across one to four vectors of float32, whose rows may lie anywhere."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[2]))._replace(plane=4 * LANES)
        _emit_any_shape(builder, args[0], args[1], [1, 2, 3, 4], "float32", values)

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, 8)), emit


@intrinsic
def multiply_full(_: Any, operands: Any) -> Any:
    """`multiply_floats` for the largest tile only, which is small enough to be compiled in place."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[0]))._replace(plane=4 * LANES, unrolled=4)
        _emit_shape(builder, TILE_ROWS, PLANES, "float32", values)

    return types.void(types.UniTuple(types.int64, 8)), emit


def _emit_any_shape(builder: Any, rows: Any, vectors: Any, widths: list[int], storage: str, at: Operands) -> None:
    """Registers have no index, so each shape is its own code, behind a switch."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(builder.add(builder.mul(vectors, I64(TILE_ROWS)), rows), end)
    for width in widths:
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"tile.{height}x{width}")
            switch.add_case(I64(width * TILE_ROWS + height), case)
            builder.position_at_end(case)
            _emit_shape(builder, height, width, storage, at)
            builder.branch(end)
    builder.position_at_end(end)


def _emit_shape(builder: Any, rows: int, vectors: int, storage: str, at: Operands) -> None:
    strip = _vectors_at_once(rows, vectors)
    with cgutils.for_range(builder, I64(vectors // strip)) as strips:
        _Strip(builder, rows, strip, strips.index, at).emit(storage)


def _vectors_at_once(rows: int, vectors: int) -> int:
    """The widest strip that fits the registers: its sums, a row of b unless that is used only once, and one of a."""
    held = rows + (rows > 1)
    return max(n for n in range(1, vectors + 1) if vectors % n == 0 and (n == 1 or held * n < TARGET.registers))


ROWS_ACROSS = max(rows for rows in range(TILE_ROWS + 1) if not rows or _vectors_at_once(rows, PLANES) == PLANES)


class _Strip:
    """Emits the code for `rows` × `vectors` sums, which are strip `number` of the tile."""

    def __init__(self, builder: Any, rows: int, vectors: int, number: Any, at: Operands) -> None:
        self.builder, self.rows, self.vectors, self.number, self.at = builder, rows, vectors, number, at
        self.sums: dict[tuple[int, int], Any] = {}

    def emit(self, storage: str) -> None:
        builder, at = self.builder, self.at
        c = self._offset(at.c, (self.number, self.vectors * LANES * 4))
        homes = {
            place: self._offset(c, (place[0], at.c_stride), (place[1], LANES * 4))
            for place in product(range(self.rows), range(self.vectors))
        }
        for place, home in homes.items():
            if storage == "int8" and SHORT_SUMS:  # the weights of a long dot take the registers
                self.sums[place] = builder.inttoptr(home, FLOATS.as_pointer())
            else:
                self.sums[place] = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(builder.icmp_signed("!=", at.resume, I64(0))) as branches:
            for branch, resumes in zip(branches, (True, False), strict=True):
                with branch:
                    for place, home in homes.items():
                        builder.store(self._read(home, FLOATS) if resumes else FLOATS(None), self.sums[place])
        b = self._offset(at.b, (self.number, self.vectors, at.plane))
        self._multiply(storage, at.a, b, at.depth, prefetch=at.ahead is not None)
        if storage == "int8":
            with builder.if_then(builder.icmp_signed(">=", at.outliers, I64(0))):
                a_end = self._offset(at.a, (at.depth, A_BYTES_PER_STEP[storage]))
                self._leave_integers(a_end, self._offset(b, (at.depth, 4 * LANES)))
        for place, home in homes.items():
            builder.store(builder.load(self.sums[place]), builder.inttoptr(home, FLOATS.as_pointer()), align=4)

    def _multiply(self, storage: str, a: Any, b: Any, depth: Any, prefetch: bool) -> None:
        builder, steps = self.builder, WEIGHT_WORDS if storage == "int8" else 1
        turn = max(steps, PLANES // self.vectors if prefetch else self.at.unrolled)  # a turn prefetches every plane
        whole = builder.and_(depth, I64(-turn))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(turn)) as (step, _):
            if prefetch:
                self._prefetch(step, self.vectors * LANES * ITEM_BYTES[storage])
            for offset in range(0, turn, steps):
                self._step(storage, a, b, builder.add(step, I64(offset)))
        if turn > steps:
            with cgutils.for_range_slice(builder, whole, depth, I64(steps)) as (step, _):
                self._step(storage, a, b, step)

    def _step(self, storage: str, a: Any, b: Any, step: Any) -> None:
        builder, int8 = self.builder, storage == "int8"
        steps = (builder.add(step, I64(s)) for s in range(WEIGHT_WORDS if int8 else 1))
        starts = [self._row_of_b(b, each, LANES * ITEM_BYTES[storage]) for each in steps]
        bs = [
            [self._read(self._offset(start, (v, self.at.plane)), stored_vector(storage)) for start in starts]
            for v in range(self.vectors)
        ]
        bs = bs if int8 else [emit_widen(builder, each, storage) for (each,) in bs]
        places = [self._offset(a, (step, A_BYTES_PER_STEP[storage]), (n, 4)) for n in range(X_WORDS if int8 else 1)]
        for r in range(self.rows):
            x = [self._of_row(place, r, I32 if int8 else FLOAT) for place in places]
            for v in range(self.vectors):
                old = builder.load(self.sums[r, v])
                if int8:
                    new = builder.bitcast(emit_dot(builder, x, bs[v], builder.bitcast(old, INTS)), FLOATS)
                else:
                    new = emit_multiply_add(builder, x[0], bs[v], old)
                builder.store(new, self.sums[r, v])

    def _prefetch(self, step: Any, step_bytes: int) -> None:
        """All planes advance together, even where the strips are multiplied one after another."""
        builder, at = self.builder, self.at
        done = self._offset(I64(0), (self._offset(step, (self.number, at.depth)), step_bytes, at.pace))
        reached = builder.add(at.ahead, builder.udiv(done, I64(PLANES * CACHE_LINE)))
        for plane in range(PLANES):
            emit_prefetch(builder, self._offset(reached, (plane, at.plane)))

    def _leave_integers(self, a: Any, b: Any) -> None:
        """Scale the sums to floats, and add what was kept out of the 8 bits."""
        builder = self.builder
        for r in range(self.rows):
            scale, common = (self._of_row(self._offset(a, (field, 4)), r, FLOAT) for field in (SCALE, COMMON))
            offset = self._of_row(self._offset(a, (OFFSET, 4)), r, I32)
            for v in range(self.vectors):
                scales = self._read(self._offset(b, (v, self.at.plane)), FLOATS)
                exact = builder.sitofp(
                    builder.sub(builder.bitcast(builder.load(self.sums[r, v]), INTS), offset), FLOATS
                )
                builder.store(emit_multiply_add(builder, builder.fmul(exact, scales), scale, common), self.sums[r, v])
        self._multiply("float32", self._offset(a, (OUTLIERS, 4)), self._offset(b, (4, LANES)), self.at.outliers, False)

    def _row_of_b(self, b: Any, step: Any, vector_bytes: int) -> Any:
        if self.at.b_rows is None:
            return self._offset(b, (step, vector_bytes))
        return self._offset(b, (self._read(self._offset(self.at.b_rows, (step, 8)), I64), 4))

    def _of_row(self, address: Any, row: int, kind: Any) -> Any:
        return emit_splat(self.builder, self._read(self._offset(address, (row, self.at.a_stride)), kind))

    def _offset(self, base: Any, *terms: tuple[Any, ...]) -> Any:
        for factors in terms:
            base = self.builder.add(
                base, reduce(self.builder.mul, (I64(f) if isinstance(f, int) else f for f in factors))
            )
        return base

    def _read(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)
