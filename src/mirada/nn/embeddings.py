"""The first step of a stack: tokens or pixels in, a vector for each token out.

`inputs` turns what a user has into the arguments of `forward`, each with one row for every token. It works on arrays
and tensors alike, and does whatever needs a whole sequence in view, since the kernels see only rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn.layers import Embedding, Linear, parameter
from mirada.ops import PLAIN, Ops, Rows


class TokenEmbedding(nn.Module):
    """Ids [..., token] -> vectors [..., token, width]: norm(embedding × scale + type + position).

    A token's type says which text of a pair it belongs to.
    """

    def __init__(
        self,
        tokens: Embedding,
        positions: nn.Module | None = None,
        *,
        types: Embedding | None = None,
        norm: nn.Module | None = None,
        scale: float = 1.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.tokens, self.types, self.positions, self.norm = tokens, types, positions, norm
        self.scale, self.dropout = scale, dropout

    def inputs(self, ids: Any, types: Any = None) -> tuple[Any, ...]:
        if self.types is None:
            return (ids,)
        return ids, 0 * ids if types is None or len(self.types.weight) == 1 else types

    def forward(self, ids: Rows, types: Rows = None, *, ops: Ops = PLAIN) -> Rows:
        x = self._words(ids, types, ops)
        return self._finish(self.positions(x, ops=ops) if self.positions else x, ops)

    def _words(self, ids: Rows, types: Rows, ops: Ops) -> Rows:
        x = self.tokens(ids, scale=self.scale, ops=ops)
        return self.types(types, plus=x, ops=ops) if self.types and types is not None else x

    def _finish(self, x: Rows, ops: Ops) -> Rows:
        return ops.dropout(self.norm(x, ops=ops) if self.norm else x, self.dropout if self.training else 0.0)


class PaddingAwareEmbedding(TokenEmbedding):
    """RoBERTa's: positions count from after the padding token's id, and skip padding tokens."""

    def __init__(self, tokens: Embedding, positions: Embedding, padding: int, **parts: Any) -> None:
        super().__init__(tokens, positions, **parts)
        self.padding = padding

    def inputs(self, ids: Any, types: Any = None) -> tuple[Any, ...]:
        real = ids != self.padding
        return *super().inputs(ids, types), real.cumsum(-1) * real + self.padding

    def forward(self, ids: Rows, types: Rows = None, positions: Rows = None, *, ops: Ops = PLAIN) -> Rows:
        assert self.positions
        return self._finish(self.positions(positions, plus=self._words(ids, types, ops), ops=ops), ops)


class MaskDroppingEmbedding(TokenEmbedding):
    """ESM's: a masked token becomes zeros and the others grow to make up for it, as in dropout."""

    KEPT_IN_TRAINING = 1 - 0.15 * 0.8

    def __init__(self, tokens: Embedding, mask: int, padding: int, **parts: Any) -> None:
        super().__init__(tokens, **parts)
        self.mask, self.padding = mask, padding

    def inputs(self, ids: Any, types: Any = None) -> tuple[Any, ...]:
        kept = ids != self.mask
        share = (kept & (ids != self.padding)).sum(-1) / (ids != self.padding).sum(-1).clip(1)
        return ids, (kept * self.KEPT_IN_TRAINING / share.clip(1e-9)[..., None])[..., None]

    def forward(self, ids: Rows, factors: Rows = None, *, ops: Ops = PLAIN) -> Rows:
        return self._finish(ops.combine(self.tokens(ids, ops=ops), factors=factors), ops)


class PatchEmbedding(nn.Module):
    """ViT's (Dosovitskiy et al. 2021): each square of a picture is a token, after a first that stands for it all."""

    def __init__(self, width: int, patch: int, grid: int, channels: int = 3) -> None:
        super().__init__()
        self.projection = Linear(channels * patch * patch, width)
        self.first = parameter(1, 1, width, std=0.02)
        self.positions = parameter(1, 1 + grid * grid, width, std=0.02)
        self.patch, self.grid, self.channels = patch, grid, channels

    def inputs(self, pixels: Tensor, types: None = None) -> tuple[Tensor, Tensor]:
        """[..., channel, y, x] -> each token's pixels, which are zeros for the first, and what to add to its vector."""
        squares = pixels.unfold(-2, self.patch, self.patch).unfold(-2, self.patch, self.patch)
        squares = squares.movedim(-5, -3)  # [..., row, column, channel, y, x]
        first, table = self.positions[0].float().split([1, self.grid**2])
        if squares.shape[-5:-3] != (self.grid, self.grid):  # stretch the table over a picture of another size
            table = table.T.reshape(1, -1, self.grid, self.grid)
            table = F.interpolate(table, squares.shape[-5:-3], mode="bicubic")[0].flatten(1).T
        assert self.projection.bias is not None
        added = torch.cat([first + self.first[0] - self.projection.bias, table])
        return F.pad(squares.flatten(-3).flatten(-3, -2), (0, 0, 1, 0)), added

    def forward(self, squares: Rows, added: Rows, *, ops: Ops = PLAIN) -> Rows:
        return self.projection(squares, plus=added, ops=ops)
