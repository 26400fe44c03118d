"""Small matrices in a thread's scratch. A table of `rows` says where each row starts, in floats."""

from functools import cache

import numpy as np

from mirada.kernels.jit import inlined, subroutine
from mirada.kernels.memory import Pointer
from mirada.kernels.product import multiply
from mirada.kernels.target import LANES, TILE_ROWS
from mirada.kernels.vectors import load, store, transpose


@cache
def row_starts(count: int, stride: int) -> np.ndarray:
    return stride * np.arange(count, dtype=np.int64)


@inlined
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@subroutine
def gather(source: Pointer, stride: int, count: int, size: int, factor: float, tile: Pointer) -> None:
    """`count` rows of `size`, times `factor`. Zeros fill the tile up to whole vectors both ways."""
    wide = whole_vectors(size)
    for row in range(whole_vectors(count)):
        for i in range(0, wide, LANES):
            x = load(source + (row * stride + i), size - i if row < count else 0)
            store(tile + (row * wide + i), x * factor, LANES)


@subroutine
def scatter(tile: Pointer, count: int, size: int, factor: float, target: Pointer, stride: int) -> None:
    """The way back from `gather`."""
    wide = whole_vectors(size)
    for row in range(count):
        for i in range(0, size, LANES):
            store(target + (row * stride + i), load(tile + (row * wide + i), LANES) * factor, size - i)


@subroutine
def flip(source: Pointer, rows: Pointer, count: int, columns: int, target: Pointer, stride: int) -> None:
    """Transposes [count, columns], both rounded up to whole vectors."""
    for row in range(0, whole_vectors(count), 8):
        for column in range(0, whole_vectors(columns), 4):
            transpose("float32", source + column, rows + row, target + (column * stride + row), stride)


@subroutine
def product(
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_rows: Pointer,
    c: Pointer,
    c_stride: int,
    shape: tuple[int, int, int],
    adds: int,
) -> None:
    """c = a b, or c += a b. The shape is (rows, depth, columns)."""
    rows, depth, columns = shape
    for row in range(0, rows, TILE_ROWS):
        count = min(TILE_ROWS, rows - row)
        multiply(a + row * a_stride, a_stride, b, b_rows, c + row * c_stride, c_stride, count, depth, columns, adds)
