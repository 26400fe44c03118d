"""An encoder or a decoder: embeddings, and then blocks, one after another."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from mirada.nn.block import Block
from mirada.nn.layers import Embedding
from mirada.ops import PLAIN, Ops, Rows


class TokenEmbedding(nn.Module):
    """Token ids [..., token] -> vectors [..., token, width]: embedding × scale + position."""

    def __init__(
        self, tokens: Embedding, positions: nn.Module | None = None, *, scale: float = 1.0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.tokens, self.positions = tokens, positions
        self.scale, self.dropout = scale, dropout

    def forward(self, ids: Rows, *, ops: Ops = PLAIN) -> Rows:
        x = self.tokens(ids, scale=self.scale, ops=ops)
        if self.positions:
            x = self.positions(x, ops=ops)
        return ops.dropout(x, self.dropout if self.training else 0.0)


class Stack(nn.Module):
    """`norm` ends a stack whose blocks norm first. `score_bias` gives all blocks their attention bias."""

    def __init__(
        self,
        embedding: nn.Module,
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

    def forward(self, *inputs: Rows, memory: Rows = None, ops: Ops = PLAIN) -> Rows:
        x = self.embedding(*inputs, ops=ops)  # [..., token, width] from here on
        bias = self.score_bias() if self.score_bias else None
        for block in self.blocks:
            x = block(x, memory, bias=bias, last=block is self.blocks[-1], ops=ops)
        return self.norm(x, ops=ops) if self.norm else x
