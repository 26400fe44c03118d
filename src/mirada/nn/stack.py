"""An encoder or a decoder: an embedding, and then blocks, one after another."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from mirada.nn.block import Block
from mirada.ops import PLAIN, Ops, Rows


class Stack(nn.Module):
    """`norm` ends a stack whose blocks norm first. `score_bias` gives all blocks their attention bias."""

    def __init__(
        self,
        embedding: nn.Module | None,
        blocks: Iterable[Block],
        norm: nn.Module | None = None,
        *,
        score_bias: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.embedding: Any = embedding
        self.score_bias = score_bias
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = norm

    def forward(self, *inputs: Rows, only: int | None = None, ops: Ops = PLAIN, **for_blocks: Rows) -> Rows:
        """`only` runs one block. The embedding goes with the first, and the norm with the last."""
        numbers, last = range(len(self.blocks)) if only is None else [only], len(self.blocks) - 1
        x = self.embedding(*inputs, ops=ops) if self.embedding and not only else inputs[0]  # [..., token, width]
        bias = self.score_bias() if self.score_bias else None
        for number in numbers:
            x = self.blocks[number](x, bias=bias, last=number == last, ops=ops, **for_blocks)
        return self.norm(x, ops=ops) if self.norm and only in (None, last) else x

    def remember(self, memory: Rows, places: Rows = None, *, ops: Ops) -> None:
        """Cache an encoder's output for every block's cross-attention."""
        for block in self.blocks:
            block.cross_attention.remember(memory, places, ops)
