"""A block is one layer of an encoder or a decoder, and a stack is N blocks in a row (section 3.1)."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from mirada.efficient_attention import ScoreBias


class Block(nn.Module):
    """Each sublayer reads x through a norm, and adds its result to x, as in GPT-2 and most models since.

    The paper's own order is `PostNormBlock`, below. In both, each sublayer ends with its own dropout (section 5.4).
    Only the decoder of an encoder-decoder has `cross_attention`, with which it reads `memory`, the encoder's output.
    """

    def __init__(
        self,
        width: int,
        attention: nn.Module,
        feed_forward: nn.Module,
        cross_attention: nn.Module | None = None,
        norm: Callable[[int], nn.Module] = nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.attention_norm = norm(width)
        self.attention = attention
        self.cross_attention_norm: Any = norm(width) if cross_attention else None
        self.cross_attention = cross_attention
        self.feed_forward_norm = norm(width)
        self.feed_forward = feed_forward

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        score_bias: ScoreBias | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask=mask, score_bias=score_bias)
        if self.cross_attention is not None:
            x = x + self.cross_attention(self.cross_attention_norm(x), memory=memory, mask=memory_mask)
        x = x + self.feed_forward(self.feed_forward_norm(x))
        return x


class PostNormBlock(Block):
    """LayerNorm(x + Sublayer(x)): the order of the paper and of BERT. Deep stacks of these are harder to train."""

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        score_bias: ScoreBias | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        x = self.attention_norm(x + self.attention(x, mask=mask, score_bias=score_bias))
        if self.cross_attention is not None:
            x = self.cross_attention_norm(x + self.cross_attention(x, memory=memory, mask=memory_mask))
        x = self.feed_forward_norm(x + self.feed_forward(x))
        return x


class Stack(nn.Module):
    """An encoder or a decoder: an embedding, the blocks, and a last `norm` if the blocks don't end with one.

    Later: a few models tell positions apart with a `score_bias` inside attention; see positions.py.
    """

    def __init__(
        self,
        embedding: nn.Module,
        blocks: Iterable[nn.Module],
        norm: nn.Module | None = None,
        score_bias: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.embedding: Any = embedding
        self.score_bias = score_bias
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = norm

    def forward(
        self,
        *inputs: Tensor,
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        """`inputs` are the embedding's, usually just the token ids [..., token]. Masks are 0 at padding."""
        x = self.embedding(*inputs, mask=mask)  # [..., token, width]; padding takes up no positions
        score_bias = None if self.score_bias is None else self.score_bias()  # later: one table for all blocks
        for block in self.blocks:
            x = block(x, mask=mask, score_bias=score_bias, memory=memory, memory_mask=memory_mask)
        return x if self.norm is None else self.norm(x)
