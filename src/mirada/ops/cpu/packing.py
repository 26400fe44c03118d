"""Weights as the kernels read them: matrices in panels of 64 outputs, in the precision that they were stored in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mirada.ops.cpu.target import PANEL
from mirada.ops.cpu.team import ALIGNMENT, aligned_bytes

STORAGE = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
SLAB_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panel, input, 64], with zeros past the last output
    outputs: int

    def unpack(self) -> Tensor:
        return self.panels.transpose(1, 2).reshape(-1, self.panels.shape[1])[: self.outputs].contiguous()


class Packer:
    """Lays matrices one after another in large slabs, which get huge pages and let prefetching run on into the next."""

    def __init__(self) -> None:
        self._free = aligned_bytes(0)

    def pack(self, matrix: Tensor) -> Packed:
        """matrix is [output, input]"""
        outputs, inputs = matrix.shape
        whole, rest = divmod(outputs, PANEL)
        count = (whole + bool(rest)) * inputs * PANEL * matrix.element_size()
        if count > len(self._free):
            self._free = aligned_bytes(max(count, SLAB_BYTES))
        panels = torch.from_numpy(self._free[:count]).view(matrix.dtype).view(-1, inputs, PANEL)
        self._free = self._free[count + -count % ALIGNMENT :]
        panels[:whole] = matrix[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2)
        if rest:
            panels[whole] = 0
            panels[whole, :, :rest] = matrix[whole * PANEL :].T
        return Packed(panels, outputs)
