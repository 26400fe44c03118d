"""The register tile: the one matrix product behind linear layers and attention, on every target and in every format.

It multiplies a few rows of A by up to 64 columns of B, with the sums held in registers. Each sum runs over the inner
dimension in order, whatever the tile's shape, which is why a row gives the same bits alone and in a batch.
"""

from abc import ABC, abstractmethod
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mirada.kernels.memory import CACHE_LINE, I64, emit_prefetch, emit_read
from mirada.kernels.target import LANES, PLANES, TARGET, TILE_ROWS
from mirada.kernels.vectors import FLOATS, emit_splat


class InnerProduct(ABC):
    """A weight format's part of the tile: how one step along the inner dimension adds to the sums."""

    b_bytes: int  # of one column of b, in a step
    a_bytes = 4  # of one row of a, in a step
    steps_at_once = 1
    sums_in_memory = False  # for a step that needs all the registers itself
    prefetches = False  # a long step spreads its own prefetches over its length
    tail_bytes = 4  # of one column of b, in a row of a panel's tail
    unpacked: "InnerProduct | None" = None  # gives the same sums from a larger form, which many rows repay making

    @abstractmethod
    def emit_step(self, strip: "Strip", a: Any, b: Any, step: Any) -> None: ...

    def emit_end(self, strip: "Strip", b: Any) -> None:  # noqa: B027 (floats need nothing)
        """After the last step of a call."""

    def emit_unpack(self, builder: Any, source: Any, target: Any) -> None:
        """One step of one plane, into the form that `unpacked` reads."""
        raise NotImplementedError


INNER_PRODUCTS: dict[
    str, InnerProduct
] = {}  # by name, since Numba's cache can hold a kernel's texts but not its objects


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
    ahead_plane: Any = None  # from there to the next of the four places that are prefetched, if that isn't `plane`
    unrolled: int = 1  # steps in one turn of the loop
    tail: Any = None  # rows that a format keeps after a panel's last step, once `depth` reaches that; until then, 0


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, name: Any, rows: Any, operands: Any) -> Any:
    """A tile across one whole panel of stored weights. It takes the `Operands` that weights have."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        names = [name for name in Operands._fields if name not in ("b_rows", "ahead_plane", "unrolled")]
        values = Operands(**dict(zip(names, cgutils.unpack_tuple(builder, args[2]), strict=True)))
        emit_any_shape(builder, args[1], I64(PLANES), [PLANES], INNER_PRODUCTS[name.literal_value], values)

    return types.void(name, types.int64, types.UniTuple(types.int64, 11)), emit


@intrinsic(prefer_literal=True)
def unpack_step(_: Any, name: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        INNER_PRODUCTS[name.literal_value].emit_unpack(builder, *args[1:])

    return types.void(name, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def multiply_unpacked(_: Any, name: Any, operands: Any, plane: Any) -> Any:
    """The largest tile across a panel that `unpack_step` wrote. It takes the first seven of `Operands`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[1]))._replace(plane=args[2])
        unpacked = INNER_PRODUCTS[name.literal_value].unpacked
        assert unpacked is not None
        emit_shape(builder, TILE_ROWS, PLANES, unpacked, values)

    return types.void(name, types.UniTuple(types.int64, 7), types.int64), emit


def emit_any_shape(builder: Any, rows: Any, vectors: Any, widths: list[int], inner: InnerProduct, at: Operands) -> None:
    """Registers have no index, so each shape is its own code, behind a switch."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(builder.add(builder.mul(vectors, I64(TILE_ROWS)), rows), end)
    for width in widths:
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"tile.{height}x{width}")
            switch.add_case(I64(width * TILE_ROWS + height), case)
            builder.position_at_end(case)
            emit_shape(builder, height, width, inner, at)
            builder.branch(end)
    builder.position_at_end(end)


def emit_shape(builder: Any, rows: int, vectors: int, inner: InnerProduct, at: Operands) -> None:
    strip = _vectors_at_once(rows, vectors)
    with cgutils.for_range(builder, I64(vectors // strip)) as strips:
        Strip(builder, rows, strip, strips.index, at).emit(inner)


def _vectors_at_once(rows: int, vectors: int) -> int:
    """The widest strip that fits the registers: its sums, a row of b unless that is used only once, and one of a."""
    held = rows + (rows > 1)
    return max(n for n in range(1, vectors + 1) if vectors % n == 0 and (n == 1 or held * n < TARGET.registers))


ROWS_ACROSS = max(rows for rows in range(TILE_ROWS + 1) if not rows or _vectors_at_once(rows, PLANES) == PLANES)


class Strip:
    """Emits the code for `rows` × `vectors` sums, which are strip `number` of the tile."""

    def __init__(self, builder: Any, rows: int, vectors: int, number: Any, at: Operands) -> None:
        self.builder, self.rows, self.vectors, self.number, self.at = builder, rows, vectors, number, at
        self.sums: dict[tuple[int, int], Any] = {}

    def emit(self, inner: InnerProduct) -> None:
        builder, at = self.builder, self.at
        c = self.address(at.c, (self.number, self.vectors * LANES * 4))
        homes = {
            place: self.address(c, (place[0], at.c_stride), (place[1], LANES * 4))
            for place in product(range(self.rows), range(self.vectors))
        }
        for place, home in homes.items():
            if inner.sums_in_memory:
                self.sums[place] = builder.inttoptr(home, FLOATS.as_pointer())
            else:
                self.sums[place] = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(builder.icmp_signed("!=", at.resume, I64(0))) as branches:
            for branch, resumes in zip(branches, (True, False), strict=True):
                with branch:
                    for place, home in homes.items():
                        builder.store(self.read(home, FLOATS) if resumes else FLOATS(None), self.sums[place])
        b = self.address(at.b, (self.number, self.vectors, at.plane))
        self.multiply(inner, at.a, b, at.depth, prefetch=at.ahead is not None and not inner.prefetches)
        inner.emit_end(self, b)
        for place, home in homes.items():
            builder.store(builder.load(self.sums[place]), builder.inttoptr(home, FLOATS.as_pointer()), align=4)

    def multiply(self, inner: InnerProduct, a: Any, b: Any, depth: Any, prefetch: bool) -> None:
        builder, steps = self.builder, inner.steps_at_once
        turn = max(steps, PLANES // self.vectors if prefetch else self.at.unrolled)  # a turn prefetches every plane
        whole = builder.and_(depth, I64(-turn))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(turn)) as (step, _):
            if prefetch:
                self.prefetch(step, 1, inner.b_bytes, turn)
            for offset in range(0, turn, steps):
                inner.emit_step(self, a, b, builder.add(step, I64(offset)))
        if turn > steps:
            with cgutils.for_range_slice(builder, whole, depth, I64(steps)) as (step, _):
                inner.emit_step(self, a, b, step)

    def prefetch(self, part: Any, parts: int, b_bytes: int, count: int = 1) -> None:
        """For `count` parts from this one on, where a step has `parts`.

        All planes advance together, even where the strips are multiplied one after another.
        """
        builder, at, size = self.builder, self.at, self.vectors * LANES * b_bytes // parts
        done = self.address(I64(0), (self.address(part, (self.number, at.depth, parts)), size, at.pace))
        reached = builder.add(at.ahead, builder.udiv(done, I64(PLANES * CACHE_LINE)))
        for line, plane in product(range(-(-size * count // (PLANES * CACHE_LINE))), range(PLANES)):
            emit_prefetch(builder, self.address(reached, (plane, at.ahead_plane or at.plane), (line, at.pace)))

    def vectors_of_b(self, b: Any, step: Any, kind: Any, vector_bytes: int) -> list[Any]:
        """One row of b, across the strip."""
        if self.at.b_rows is None:
            start = self.address(b, (step, vector_bytes))
        else:
            start = self.address(b, (self.read(self.address(self.at.b_rows, (step, 8)), I64), 4))
        return [self.read(self.address(start, (vector, self.at.plane)), kind) for vector in range(self.vectors)]

    def of_row(self, address: Any, row: int, kind: Any) -> Any:
        """One number of a, in every lane."""
        return emit_splat(self.builder, self.read(self.address(address, (row, self.at.a_stride)), kind))

    def address(self, base: Any, *terms: tuple[Any, ...]) -> Any:
        for factors in terms:
            base = self.builder.add(
                base, reduce(self.builder.mul, (I64(f) if isinstance(f, int) else f for f in factors))
            )
        return base

    def read(self, address: Any, kind: Any) -> Any:
        return emit_read(self.builder, address, kind)
