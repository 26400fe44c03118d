"""The operations for training: PyTorch's, on sequences laid end to end, so that no work goes into padding."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.ops.interface import Heads, Rotation, on_device
from mirada.ops.plain import PlainOps


class Sequences:
    """Moves rows [row, ...] to a rectangle [sequence, token, ...] and back."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        self.shape = real.shape
        self.real = None if real.all() else torch.as_tensor(real, device=device)
        self.positions = torch.as_tensor(real.nonzero()[1], device=device)
        self._places = torch.as_tensor(np.flatnonzero(real), device=device)

    def padded(self, x: Tensor, filler: float = 0.0) -> Tensor:
        if self.real is not None:
            x = x.new_full((self.real.numel(), *x.shape[1:]), filler).index_copy_(0, self._places, x)
        return x.unflatten(0, self.shape)

    def unpadded(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.real is None else x.flatten(0, 1).index_select(0, self._places)


class RowOps(PlainOps):
    """For one pass over tensors [row, width]."""

    def __init__(self) -> None:
        super().__init__()
        self._turns: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """With tables as wide as x, made once for all layers: a few long passes beat many over half a head."""
        half = len(rotation.frequencies)
        if (key := (rotation, x.shape[1], x.dtype)) not in self._turns:
            angles = self.positions(x)[:, None] * on_device(rotation.frequencies, x.device)
            cos, sin = ((turn(angles) * rotation.magnitude).to(x.dtype) for turn in (torch.cos, torch.sin))
            heads = x.shape[1] // (2 * half)
            self._turns[key] = cos.repeat(1, 2 * heads), torch.cat([-sin, sin], 1).repeat(1, heads)
        cos, sin = self._turns[key]
        return torch.addcmul(x * cos, x.unflatten(1, (-1, 2, half)).flip(2).flatten(1), sin)


class UnpaddedOps(RowOps):
    """Only attention pads, inside. `memory` is for cross-attention."""

    def __init__(self, sequences: Sequences, memory: Sequences | None = None, wanted: Tensor | None = None) -> None:
        super().__init__()
        self.sequences, self.memory, self._wanted = sequences, memory, wanted

    def positions(self, x: Tensor) -> Tensor:
        return self.sequences.positions

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
        return super().norm(x.to(weight.dtype), weight, bias, eps, centre)  # 32 bits, even after a product in 16

    def attend(
        self, layer: Hashable, heads: Heads, q: Tensor, k: Tensor, v: Tensor, *, cross: bool = False, **options: Any
    ) -> Tensor:
        keys = self.memory if cross and self.memory else self.sequences
        real = None if heads.mask.causal else keys.real  # padding comes last, where no causal query sees it
        q, k, v = self.sequences.padded(q), keys.padded(k), keys.padded(v)
        return self.sequences.unpadded(_PaddedAtEnd(real, real).attend(layer, heads, q, k, v, cross=cross, **options))

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """On a CPU, PyTorch draws a number for each element; cutting each of NumPy's in four is far quicker."""
        if not rate or x.device.type != "cpu":
            return super().dropout(x, rate)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1).view(np.uint16)
        kept = np.multiply(bits[: x.numel()] >= int(rate * 2**16), np.float32(1 / (1 - rate)))
        return x * torch.from_numpy(kept).view(x.shape).to(x.dtype)

    def wanted(self, x: Tensor) -> Tensor:
        return x if self._wanted is None else x.index_select(0, self._wanted)


class _PaddedAtEnd(PlainOps):
    """All sequences have the same positions, so one mask of distances serves them all."""

    def positions(self, x: Tensor) -> Tensor:
        return torch.arange(x.shape[-2], device=x.device)
