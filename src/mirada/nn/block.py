"""One layer of an encoder or a decoder."""

from collections.abc import Callable
from functools import partial

from torch import nn

from mirada.nn.layers import FeedForward, parameter
from mirada.nn.multi_head import MultiHeadAttention
from mirada.ops import PLAIN, Ops, Rows, ScoreBias


def add_and_norm(
    x: Rows, sublayer: Callable[..., Rows], norm: Callable[..., Rows], norm_first: bool = False, ops: Ops = PLAIN
) -> Rows:
    """norm(x + sublayer(x)) as in 2017, or x + sublayer(norm(x)), which trains more easily in deep stacks."""
    if norm_first:
        return sublayer(norm(x, ops=ops), plus=x, ops=ops)
    return norm(sublayer(x, plus=x, ops=ops), ops=ops)


class Block(nn.Module):
    """Self-attention, then cross-attention if there is any, then a feed-forward network, each with add-and-norm.

    `norm` makes each of the norms. In a `parallel` block, attention and the feed-forward network both read the block's
    input, through a norm each or one `shared_norm`. With `layer_scale`, learned vectors multiply their outputs.
    """

    def __init__(
        self,
        attention: MultiHeadAttention,
        feed_forward: FeedForward,
        norm: Callable[[], nn.Module],
        *,
        cross_attention: MultiHeadAttention | None = None,
        norm_first: bool = False,
        parallel: bool = False,
        shared_norm: bool = False,
        layer_scale: bool = False,
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.cross_attention_norm, self.cross_attention = norm() if cross_attention else None, cross_attention
        self.feed_forward_norm, self.feed_forward = None if parallel and shared_norm else norm(), feed_forward
        width = len(attention.output.weight)
        self.attention_scale = parameter(width, mean=1.0) if layer_scale else None
        self.feed_forward_scale = parameter(width, mean=1.0) if layer_scale else None
        self.norm_first, self.parallel = norm_first, parallel

    def forward(
        self,
        x: Rows,
        memory: Rows = None,
        *,
        bias: ScoreBias | None = None,
        places: Rows = None,
        memory_places: Rows = None,
        last: bool = False,
        ops: Ops = PLAIN,
    ) -> Rows:
        """No later attention reads the `last` block's output, so it drops unwanted rows as early as it can."""
        attention = partial(self.attention, bias=bias, places=places, times=self.attention_scale)
        feed_forward = partial(self.feed_forward, times=self.feed_forward_scale)
        if self.parallel:
            normed = self.attention_norm(x, ops=ops)
            other = self.feed_forward_norm(x, ops=ops) if self.feed_forward_norm else normed
            x = feed_forward(other, plus=attention(normed, plus=x, ops=ops), ops=ops)
            return ops.wanted(x) if last else x

        x = add_and_norm(x, attention, self.attention_norm, self.norm_first, ops)
        if self.cross_attention and self.cross_attention_norm:
            cross_attention = partial(self.cross_attention, memory=memory, places=places, memory_places=memory_places)
            x = add_and_norm(x, cross_attention, self.cross_attention_norm, self.norm_first, ops)
        x = ops.wanted(x) if last else x
        assert self.feed_forward_norm
        return add_and_norm(x, feed_forward, self.feed_forward_norm, self.norm_first, ops)
