"""Whole networks: token ids in, a score for every word of the vocabulary out."""

import math
from functools import partial

from torch import Tensor, nn

from mirada.nn.block import Block
from mirada.nn.layers import Embedding, FeedForward, LayerNorm, Linear
from mirada.nn.multi_head import MultiHeadAttention
from mirada.nn.positions import SinusoidalPositions
from mirada.nn.stack import Stack, TokenEmbedding
from mirada.ops import PLAIN, Ops, PlainOps, Rows


def output_layer(tokens: Embedding, *, tied: bool, bias: bool = False) -> Linear:
    """Scores each word. If `tied`, a word's score is the dot product with its own embedding."""
    vocabulary, width = tokens.weight.shape
    head = Linear(width, vocabulary, bias=bias)
    if tied:
        head.weight = tokens.weight
    return head


class LanguageModel(nn.Module):
    """A decoder alone, as in GPT: ids [..., token] -> the next token's logits [..., token, vocabulary]."""

    def __init__(self, decoder: Stack, *, tied: bool = True) -> None:
        super().__init__()
        self.decoder = decoder
        self.head = output_layer(decoder.embedding.tokens, tied=tied)

    def forward(self, ids: Rows, *, ops: Ops = PLAIN) -> Rows:
        return self.decode(ids, ops=ops)

    def decode(self, ids: Rows, *, ops: Ops) -> Rows:
        return self.head(self.decoder(ids, ops=ops), ops=ops)


class EncoderDecoder(nn.Module):
    """The encoder reads the source; the decoder reads the target so far, looks at the source, and scores words."""

    def __init__(self, encoder: Stack, decoder: Stack, *, tied: bool = True, head_bias: bool = False) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head = output_layer(decoder.embedding.tokens, tied=tied, bias=head_bias)

    def forward(self, source: Tensor, target: Tensor, source_mask: Tensor | None = None) -> Tensor:
        """Ids [..., token] -> logits [..., target token, vocabulary]. `source_mask` is False or 0 at padding."""
        real = None if source_mask is None else source_mask.bool()
        memory = self.encoder(source, ops=PlainOps(real))
        return self.decode(target, memory, ops=PlainOps(real_memory=real))

    def remember(self, source: Rows, *, ops: Ops) -> None:
        """Encode the source into the cache, once for all decoding steps."""
        memory = self.encoder(source, ops=ops)
        for block in self.decoder.blocks:
            block.cross_attention.remember(memory, ops)

    def decode(self, target: Rows, memory: Rows = None, *, ops: Ops) -> Rows:
        return self.head(self.decoder(target, memory=memory, ops=ops), ops=ops)


class Transformer(EncoderDecoder):
    """The model of "Attention Is All You Need". The defaults are the paper's base model."""

    def __init__(
        self,
        vocabulary: int,
        width: int = 512,
        heads: int = 8,
        layers: int = 6,
        hidden: int | None = None,
        *,
        dropout: float = 0.1,
        context: int = 1024,
        norm_first: bool = False,
    ) -> None:
        tokens = Embedding(vocabulary, width)  # one table serves the source, the target and the output layer
        embedding = TokenEmbedding(tokens, SinusoidalPositions(context, width), scale=math.sqrt(width), dropout=dropout)
        attention = partial(MultiHeadAttention, width, heads, dropout=dropout)
        norm = partial(LayerNorm, width)

        def stack(decoder: bool) -> Stack:
            blocks = (
                Block(
                    attention(causal=decoder),
                    FeedForward(width, hidden or 4 * width, "relu", dropout=dropout),
                    norm,
                    cross_attention=attention(cross=True) if decoder else None,
                    norm_first=norm_first,
                )
                for _ in range(layers)
            )
            return Stack(embedding, blocks, norm() if norm_first else None)

        super().__init__(stack(decoder=False), stack(decoder=True))
