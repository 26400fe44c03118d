"""Weights as the kernels read them: matrices in panels of 64 outputs, as they were stored or in 8 bits.

Each quarter of a panel lies in a plane of its own, because a core reads memory faster from four places than from one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.ops.batch import Batch
from mirada.ops.cpu import quantising
from mirada.ops.cpu.compiler import inlined
from mirada.ops.cpu.kernel import Kernel
from mirada.ops.cpu.memory import Pointer, fields, halves, record_at, words
from mirada.ops.cpu.program import Instruction, Program
from mirada.ops.cpu.target import LANES, PANEL, PLANES
from mirada.ops.cpu.team import team
from mirada.ops.slabs import Slabs

STORAGE = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
SLAB_BYTES = 64 * 2**20
OUTLIER_SIZE, CHANNELS_PER_OUTLIER = 10, 128  # a weight this many times the typical one, in at most 1 channel of 128
PACKING = fields("matrix y inputs outputs input_stride output_stride wide")


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [plane, panel, input, 16], with zeros past the last output
    outputs: int

    @property
    def inputs(self) -> int:
        return self.panels.shape[2]

    def unpack(self) -> Tensor:
        return self.panels.permute(1, 0, 3, 2).reshape(-1, self.inputs)[: self.outputs].contiguous()


@dataclass(frozen=True)
class Quantised:
    """`quantising` explains the parts."""

    panels: Tensor  # [plane, panel, padded / 4 + 1 + outliers, 16], in words
    outputs: int
    inputs: int
    means: np.ndarray  # [padded]
    factors: np.ndarray  # [padded], for the activations
    outliers: np.ndarray


class Packer:
    """Matrices lie in the order in which they come, so that prefetching runs on from one into the next."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._slabs = Slabs(SLAB_BYTES)

    def pack(self, matrix: Tensor, passing: bool = False) -> Packed:
        """matrix is [output, input]. A `passing` copy takes no place in the slabs."""
        (outputs, inputs), (output_stride, input_stride) = matrix.shape, matrix.stride()
        count = -(-outputs // PANEL)
        panels = (Slabs(0) if passing else self._slabs).take((PLANES, count, inputs, LANES), matrix.dtype)
        sizes = {"inputs": inputs, "outputs": outputs, "input_stride": input_stride, "output_stride": output_stride}
        self._run(PACK, count, 1, matrix=matrix, y=panels, wide=STORAGE[matrix.dtype] == "float32", **sizes)
        return Packed(panels, outputs)

    def quantise(self, packed: Packed) -> Quantised:
        storage, inputs, count = STORAGE[packed.panels.dtype], packed.inputs, packed.panels.shape[1]
        measured = np.zeros((inputs, 3, LANES), np.float32)
        self._run(
            quantising.measure_kernel(storage),
            inputs,
            64,
            panels=packed.panels,
            count=PLANES * count,
            inputs=inputs,
            y=measured,
        )
        means, squares = measured[:, :2].sum(-1, np.float64).T / packed.outputs
        spreads, peaks = np.sqrt(np.maximum(squares - means**2, 0)), measured[:, 2].max(-1)
        typical = max(float(np.sqrt(np.mean(spreads**2))), quantising.TINY)
        outliers = np.argsort(-peaks, kind="stable")[: inputs // CHANNELS_PER_OUTLIER]
        outliers = outliers[peaks[outliers] > OUTLIER_SIZE * typical].astype(np.int64)

        balance = np.sqrt(np.maximum(spreads / typical, 1e-3))
        table = np.zeros((3, inputs + -inputs % quantising.GROUP), np.float32)
        table[:, :inputs] = means, balance, 1 / balance
        table[1:, outliers] = 0
        padded = table.shape[1]
        panels = self._slabs.take((PLANES, count, padded // 4 + 1 + len(outliers), LANES), torch.int32)
        parts = {"means": table[0], "factors": table[2], "outliers": outliers, "outlier_count": len(outliers)}
        kernel, scratch = quantising.weights_kernel(storage), 4 * padded * LANES
        self._run(
            kernel, PLANES * count, 1, scratch, panels=packed.panels, y=panels, inputs=inputs, padded=padded, **parts
        )
        return Quantised(panels, packed.outputs, inputs, table[0], table[1], outliers)

    def _run(self, kernel: Kernel, rows: int, block: int, scratch_bytes: int = 0, **arguments: Any) -> None:
        instruction = Instruction(kernel, {"rows": rows, "block": block, "parts": 1, **arguments}, phase=0)
        Program([instruction], [], scratch_bytes).run(team(self._threads), Batch([]), ())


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
