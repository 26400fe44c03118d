"""Weights as they were stored: float32, bfloat16 or float16. 16 bits widen in registers, which is exact."""

from typing import Any, Self

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mirada.kernels.formats.matrix import Matrix, Packer
from mirada.kernels.jit import inlined
from mirada.kernels.kernel import Kernel
from mirada.kernels.linear import linear_kernel
from mirada.kernels.memory import Pointer, fields, halves, record_at, words
from mirada.kernels.program import run_once
from mirada.kernels.rowwise import embed_kernel
from mirada.kernels.target import LANES, PANEL, PLANES, TILE_ROWS
from mirada.kernels.tile import INNER_PRODUCTS, InnerProduct, Operands, Strip, emit_any_shape, emit_shape
from mirada.kernels.vectors import ITEM_BYTES, emit_multiply_add, emit_widen, stored_vector

STORAGE = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
PACKING = fields("matrix y inputs outputs input_stride output_stride wide")


class FloatMatrix(Matrix):
    @classmethod
    def pack(cls, weight: Tensor, packer: Packer) -> Self:
        (outputs, inputs), (output_stride, input_stride) = weight.shape, weight.stride()
        count, storage = -(-outputs // PANEL), STORAGE[weight.dtype]
        panels = packer.slabs.take((PLANES, count, inputs, LANES), weight.dtype)
        sizes = {"inputs": inputs, "outputs": outputs, "input_stride": input_stride, "output_stride": output_stride}
        run_once(PACK, packer.threads, rows=count, matrix=weight, y=panels, wide=storage == "float32", **sizes)
        return cls(panels, outputs, inputs, inputs, storage)

    @staticmethod
    def kernels() -> list[Kernel]:
        return [PACK, *map(linear_kernel, STORAGE.values())]

    def look_up(self) -> tuple[Kernel, dict[str, Any]]:
        arguments = {"table": self.panels, "width": self.inputs, "plane": self.panels[0].nbytes}
        return embed_kernel(self.inner_product), arguments

    def unpack(self) -> Tensor:
        return self.panels.permute(1, 0, 3, 2).reshape(-1, self.inputs)[: self.outputs].contiguous()


class FloatProduct(InnerProduct):
    def __init__(self, storage: str) -> None:
        self.storage, self.b_bytes = storage, ITEM_BYTES[storage]

    def emit_step(self, strip: Strip, a: Any, b: Any, step: Any) -> None:
        builder, stored = strip.builder, strip.vectors_of_b(b, step, stored_vector(self.storage), LANES * self.b_bytes)
        weights, place = [emit_widen(builder, each, self.storage) for each in stored], strip.address(a, (step, 4))
        for row in range(strip.rows):
            x = strip.of_row(place, row, ir.FloatType())
            for vector, weight in enumerate(weights):
                sums = strip.sums[row, vector]
                builder.store(emit_multiply_add(builder, x, weight, builder.load(sums)), sums)


INNER_PRODUCTS.update({storage: FloatProduct(storage) for storage in STORAGE.values()})
FLOAT32 = INNER_PRODUCTS["float32"]


@intrinsic(prefer_literal=True)
def multiply_floats(_: Any, storage: Any, rows: Any, vectors: Any, operands: Any) -> Any:
    """A tile across one to four vectors, whose rows may lie anywhere. It takes `Operands` without `plane`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        inner, given = INNER_PRODUCTS[storage.literal_value], cgutils.unpack_tuple(builder, args[3])
        given.insert(Operands._fields.index("plane"), inner.b_bytes * LANES)
        emit_any_shape(builder, args[1], args[2], [1, 2, 3, 4], inner, Operands(*given))

    return types.void(storage, types.int64, types.int64, types.UniTuple(types.int64, len(operands))), emit


@intrinsic
def multiply_full(_: Any, operands: Any) -> Any:
    """`multiply_floats` for the largest tile of float32 only, which is small enough to be compiled in place."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = Operands(*cgutils.unpack_tuple(builder, args[0]))._replace(plane=4 * LANES, unrolled=4)
        emit_shape(builder, TILE_ROWS, PLANES, FLOAT32, values)

    return types.void(types.UniTuple(types.int64, 8)), emit


def _pack(address: int, panel: int, _: int, __: int, scratch: int) -> None:
    op = record_at(address, PACKING)
    if op.wide:
        _copy_panel(words(op.matrix), words(op.y), address, panel)
    else:
        _copy_panel(halves(op.matrix), halves(op.y), address, panel)


@inlined
def _copy_panel(matrix: Pointer, panels: Pointer, address: int, panel: int) -> None:
    op = record_at(address, PACKING)
    columns, inputs, down, across = min(PANEL, op.outputs - panel * PANEL), op.inputs, op.input_stride, op.output_stride
    source, plane = matrix + panel * PANEL * across, (op.outputs + PANEL - 1) // PANEL * inputs * LANES
    for start in range(0, inputs, 2 * LANES):  # a cache line of each row at a time, since rows may share a cache set
        for column in range(PANEL):
            target = panels + (column // LANES * plane + panel * inputs * LANES + column % LANES)
            for i in range(start, min(start + 2 * LANES, inputs)):
                target[i * LANES] = source[i * down + column * across] if column < columns else 0


PACK = Kernel(_pack, PACKING)
