"""Whole networks, of the three families."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mirada.nn.block import Block
from mirada.nn.embeddings import TokenEmbedding
from mirada.nn.heads import Head, output_layer
from mirada.nn.layers import Embedding, FeedForward, LayerNorm
from mirada.nn.multi_head import MultiHeadAttention
from mirada.nn.positions import SinusoidalPositions
from mirada.nn.stack import Stack
from mirada.ops import PLAIN, Ops, PlainOps, Rows


class LanguageModel(nn.Module):
    """A decoder alone, as in GPT."""

    def __init__(self, decoder: Stack, *, tied: bool = True) -> None:
        super().__init__()
        self.decoder = decoder
        self.head = output_layer(decoder.embedding.tokens, tied=tied)

    def forward(self, ids: Tensor) -> Tensor:
        """[..., token] -> the next token's logits [..., token, vocabulary]"""
        return self.decode(ids, ops=PLAIN)

    def hidden(self, ids: Rows, *, ops: Ops) -> Rows:
        return self.decoder(ids, ops=ops)

    def decode(self, ids: Rows, *, ops: Ops) -> Rows:
        return self.head(self.hidden(ids, ops=ops), ops=ops)


class Encoder(nn.Module):
    """An encoder alone, as in BERT and ViT, with a head for each task that it knows."""

    def __init__(self, encoder: Stack, heads: Mapping[str, Head]) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads: Any = nn.ModuleDict(heads)

    def forward(self, x: Tensor, mask: Tensor | None = None, types: Tensor | None = None) -> Tensor:
        """Ids or pixels -> the first head's scores, or hidden states if there is none. `mask` is 0 at padding."""
        hidden = self.hidden(*self.encoder.embedding.inputs(x, types), ops=PlainOps(_real(mask)))
        head = next(iter(self.heads.values()), None)
        return head(head.pool(hidden)) if head else hidden

    def hidden(self, *inputs: Rows, ops: Ops) -> Rows:
        return self.encoder(*inputs, ops=ops)


class EncoderDecoder(nn.Module):
    """The encoder reads the source; the decoder reads the target so far, looks at the source, and scores words."""

    def __init__(self, encoder: Stack, decoder: Stack, *, head_bias: bool = False, head_scale: float = 1.0) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head, self.head_scale = output_layer(decoder.embedding.tokens, tied=True, bias=head_bias), head_scale

    def forward(self, source: Tensor, target: Tensor, source_mask: Tensor | None = None) -> Tensor:
        """Ids [..., token] -> logits [..., target token, vocabulary]. `source_mask` is 0 at padding."""
        memory = self.encoder(source, ops=PlainOps(_real(source_mask)))
        return self.decode(target, memory, ops=PlainOps(real_memory=_real(source_mask)))

    def remember(self, source: Rows, *, ops: Ops) -> None:
        """Encode the source into the cache, once for all decoding steps."""
        self.decoder.remember(self.encoder(source, ops=ops), ops=ops)

    def decode(self, target: Rows, memory: Rows = None, *, ops: Ops) -> Rows:
        x = self.decoder(target, memory=memory, ops=ops)
        return self.head(x if self.head_scale == 1 else ops.combine(x, scale=self.head_scale), ops=ops)


class RereadingClassifier(nn.Module):
    """BART's way to classify: the decoder reads the text again, one step behind, and a head scores its last state."""

    def __init__(self, encoder: Stack, decoder: Stack, head: Head, start: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.start = encoder, decoder, start
        self.heads: Any = nn.ModuleDict({"sequence": head})

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., token], with any padding at the end, where `mask` is 0 -> [..., label]"""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        memory = self.encoder(ids, ops=PlainOps(real))
        hidden = self.hidden(self.shifted(ids), memory, ops=PlainOps(real_memory=real))
        return self.heads["sequence"](hidden.take_along_dim(real.sum(-1)[..., None, None] - 1, dim=-2).squeeze(-2))

    def shifted(self, ids: Tensor) -> Tensor:
        return nn.functional.pad(ids[..., :-1], (1, 0), value=self.start)

    def remember(self, source: Rows, *, ops: Ops) -> None:
        self.decoder.remember(self.encoder(source, ops=ops), ops=ops)

    def hidden(self, shifted: Rows, memory: Rows = None, *, ops: Ops) -> Rows:
        return self.decoder(shifted, memory=memory, ops=ops)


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


def _real(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.bool()
