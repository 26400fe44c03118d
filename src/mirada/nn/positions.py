"""Attention by itself ignores order. These are the ways of telling it where each token stands."""

import math
from numbers import Integral

import numpy as np
import torch
from torch import Tensor, nn

from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.nn.layers import parameter
from mirada.ops import PLAIN, Ops, Rotation, Rows, ScoreBias
from mirada.ops.interface import on_device


def positional_encoding(n: int, d: int, base: float = 10_000.0) -> np.ndarray:
    """The table [n, d] with PE(pos, 2i) = sin(pos / base^(2i/d)) and PE(pos, 2i+1) = cos(pos / base^(2i/d))."""
    if not (isinstance(n, Integral) and isinstance(d, Integral)) or n < 0 or d < 1:
        raise InputError(f"A position table needs n ≥ 0 positions and d ≥ 1 dimensions, not {n!r} and {d!r}")
    require_memory(32 * (int(n) + 1) * int(d), f"A table of {n:,} positions", "ask for a smaller one")
    dimensions = np.arange(d)
    angles = np.arange(n)[:, None] / base ** (2 * (dimensions // 2) / d)
    return np.where(dimensions % 2 == 0, np.sin(angles), np.cos(angles)).astype(np.float32)


class SinusoidalPositions(nn.Module):
    """Adds the fixed table of `positional_encoding`."""

    table: Tensor

    def __init__(self, length: int, width: int, *, sines_first: bool = False) -> None:
        super().__init__()
        table = positional_encoding(length, width)
        if sines_first:
            table = np.concatenate([table[:, 0::2], table[:, 1::2]], axis=1)
        self.register_buffer("table", torch.from_numpy(table), persistent=False)

    def forward(self, x: Rows, *, ops: Ops = PLAIN) -> Rows:
        return ops.embed(ops.positions(x), self.table, plus=x)


class LearnedPositions(nn.Module):
    """Adds a learned vector for each position. Some models leave the table's first `offset` rows unused."""

    def __init__(self, length: int, width: int, offset: int = 0) -> None:
        super().__init__()
        self.weight = parameter(length + offset, width, std=0.02)
        self.offset = offset

    def forward(self, x: Rows, *, ops: Ops = PLAIN) -> Rows:
        return ops.embed(ops.positions(x), self.weight, offset=self.offset, plus=x)


def rotary_frequencies(head_size: int, base: float = 10_000.0) -> Tensor:
    """Radians per position for each pair of dimensions: 1 / base^(2i / head_size)."""
    if head_size % 2:
        raise InputError(f"Rotary positions turn pairs of dimensions, so the head size can't be {head_size}")
    return 1.0 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size)


class RotaryPositions(nn.Module):
    """Turns queries and keys by an angle that grows with position, so q · k depends only on their distance.

    Su et al. 2021. `frequencies` and `magnitude` are for models whose context was stretched after training.
    """

    def __init__(
        self, head_size: int, base: float = 10_000.0, *, frequencies: Tensor | None = None, magnitude: float = 1.0
    ) -> None:
        super().__init__()
        # Not a buffer, which would be rounded when the network is moved to 16 bits.
        self.rotation = Rotation(rotary_frequencies(head_size, base) if frequencies is None else frequencies, magnitude)

    def forward(self, x: Rows, *, ops: Ops = PLAIN) -> Rows:
        return ops.rotate(x, self.rotation)


class RelativeBias(nn.Module):
    """T5 (Raffel et al. 2020): a learned number for each head and distance is added to the attention score.

    Short distances have a bucket each. Longer ones share buckets that widen, up to `reach`.
    """

    def __init__(self, heads: int, buckets: int = 32, reach: int = 128, *, causal: bool = False) -> None:
        super().__init__()
        self.weight = parameter(buckets, heads, std=0.02)
        ahead = torch.arange(-reach, reach + 1, device="cpu")  # the key's position, less the query's
        per_side = buckets if causal else buckets // 2
        distance, exact = (-ahead).clamp(min=0) if causal else ahead.abs(), per_side // 2
        if not 0 < exact < reach:
            raise InputError(f"{buckets} buckets can't cover distances up to {reach}")
        shared = exact + (torch.log(distance / exact) / math.log(reach / exact) * (per_side - exact)).long()
        bucket = torch.where(distance < exact, distance, shared.clamp(max=per_side - 1))
        self.buckets = bucket if causal else bucket + per_side * (ahead > 0)

    def forward(self) -> ScoreBias:
        return ScoreBias(self.weight[on_device(self.buckets, self.weight.device)].T, origin=len(self.buckets) // 2)


def grid_encoding(rows: int, columns: int, width: int) -> Tensor:
    """Sinusoidal positions in a picture, [row × column, width]: half for how far down, half for how far across."""

    def along(count: int) -> Tensor:
        dimensions = torch.arange(width // 2)
        angles = torch.arange(1, count + 1)[:, None] * (2 * math.pi / count) / 10_000 ** (4 * (dimensions // 2) / width)
        return torch.where(dimensions % 2 == 0, angles.sin(), angles.cos())

    return torch.cat([along(rows).repeat_interleave(columns, dim=0), along(columns).repeat(rows, 1)], dim=1)


class LinearBias(nn.Module):
    """ALiBi (Press et al. 2022): each head's scores rise towards recent keys, at a slope of its own.

    Softmax ignores a shift, so slope × the key's position does as well as −slope × distance. `rounding` is the
    precision in which a checkpoint was trained to see that product.
    """

    def __init__(self, heads: int, length: int, scale: float = 1.0, rounding: torch.dtype = torch.float32) -> None:
        super().__init__()
        whole = 2 ** int(math.log2(heads))  # heads past a power of two take the slopes in between
        steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
        slopes = torch.tensor([2 ** (-4 * step / whole) for step in steps], dtype=rounding, device="cpu")
        self.bias = ScoreBias((slopes[:, None] * torch.arange(length, device="cpu")).float() * scale, relative=False)

    def forward(self) -> ScoreBias:
        return self.bias
