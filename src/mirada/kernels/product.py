"""A few rows of floats times a matrix whose rows may lie anywhere, as attention multiplies them."""

from typing import Any

from mirada.kernels.formats.floats import multiply_floats
from mirada.kernels.jit import subroutine
from mirada.kernels.memory import CACHE_LINE, Pointer, address_of
from mirada.kernels.target import LANES, PANEL, PLANES
from mirada.kernels.vectors import ITEM_BYTES


def _product(storage: str, prefetches: bool) -> Any:
    item = ITEM_BYTES[storage]

    @subroutine
    def multiply(
        a: Pointer,
        a_stride: int,
        b: Pointer,
        b_rows: Pointer,
        c: Pointer,
        c_stride: int,
        rows: int,
        depth: int,
        columns: int,
        resume: int,
        ahead: tuple[int, int, int] = (0, 0, 0),
    ) -> None:
        """c = a b, or c += a b with `resume`, for at most TILE_ROWS rows. It reads and writes whole vectors.

        `ahead` has the operands `ahead`, `pace` and `ahead_plane`.
        """
        place, pace, plane = ahead
        for start in range(0, columns, PANEL):
            vectors = (min(PANEL, columns - start) + LANES - 1) // LANES
            at_a, at_b, at_c = address_of(a), address_of(b) + item * start, address_of(c + start)
            operands = at_a, 4 * a_stride, at_b, at_c, 4 * c_stride, depth, resume, address_of(b_rows)
            if prefetches:
                multiply_floats(storage, rows, vectors, operands + (place, pace, plane))  # noqa: RUF005 (for Numba)
            else:
                multiply_floats(storage, rows, vectors, operands)
            place += depth * PANEL * item * pace // (PLANES * CACHE_LINE)

    return multiply


# By what b holds. Rows of float32 have been gathered, and so are in the cache already.
multiply, multiply_halves = _product("float32", prefetches=False), _product("float16", prefetches=True)
