"""The encoder-decoders that the Transformer replaced, on PyTorch's RNN, GRU and LSTM.

All three share one encoder and one output layer, and differ in what the decoder sees of the source as it writes word i:

    FixedDecoder      the same vector c for every word                Cho et al. 2014, section 2.2
    BahdanauDecoder   a mix cᵢ of the source, chosen before its step   Bahdanau et al. 2015, section 3.1
    LuongDecoder      a mix cᵢ of the source, chosen after its step    Luong et al. 2015, section 3.1

The letters are Bahdanau's: hⱼ is the encoder's state at source word j, sᵢ the decoder's state, and yᵢ a target word.
Tensors are [row, token, width], with any padding at the end of a row.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mirada.errors import InputError
from mirada.nn.embeddings import TokenEmbedding, output_layer
from mirada.nn.heads import Dense

CELLS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
ATTENTIONS = ("none", "additive", "dot", "general", "concat")


class Memory(NamedTuple):
    """What the decoder gets of the source."""

    summary: Tensor  # c: [row, width]
    states: Tensor  # each hⱼ
    keys: Tensor  # the part of each score that depends only on hⱼ, and so is computed once
    mask: Tensor  # [row, token], False at padding


class BidirectionalEncoder(nn.Module):
    """hⱼ joins the states of two networks at word j: one that reads from the left, and one from the right."""

    def __init__(self, embedding: TokenEmbedding, cell: str, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.forwards, self.backwards = (CELLS[cell](width, width // 2, layers, batch_first=True) for _ in range(2))

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each hⱼ, and the summary c, which joins the two networks' final states."""
        rows, last = torch.arange(len(ids), device=ids.device), mask.sum(1) - 1
        # Each row is turned round by itself, so that its padding is still read last, where it changes nothing.
        mirror = rows[:, None], (last[:, None] - torch.arange(ids.shape[1], device=ids.device)) % ids.shape[1]
        x = self.embedding(ids)
        forwards, backwards = self.forwards(x)[0], self.backwards(x[mirror])[0][mirror]
        return torch.cat([forwards, backwards], -1), torch.cat([forwards[rows, last], backwards[:, 0]], -1)


class DotAttention(nn.Module):
    """cᵢ = Σⱼ αᵢⱼ hⱼ, where αᵢ = softmax(eᵢ), and the score is eᵢⱼ = sᵀ hⱼ. Subclasses change only the score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query: nn.Module = nn.Identity()
        self.key: nn.Module = nn.Identity()

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ keys.mT

    def forward(self, s: Tensor, memory: Memory) -> Tensor:
        e = self.scores(self.query(s), memory.keys)  # [row, target token, source token]
        return e.masked_fill(~memory.mask[:, None], -torch.inf).softmax(-1) @ memory.states


class GeneralAttention(DotAttention):
    """eᵢⱼ = sᵀ W hⱼ"""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.key = nn.Linear(width, width, bias=False)


class AdditiveAttention(DotAttention):
    """eᵢⱼ = vᵀ tanh(W s + U hⱼ). Luong's concat, vᵀ tanh(W [s; hⱼ]), is the same, with W and U side by side."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.v = nn.Linear(width, 1, bias=False)

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.v((queries[:, :, None] + keys[:, None]).tanh_()).squeeze(-1)


class Decoder(nn.Module):
    """Its `state` is [part, layer, row, width]. An LSTM has two parts, s and its memory cell; the others have one."""

    reads_context = True  # whether the context goes into the cell, beside the last word

    def __init__(
        self, embedding: TokenEmbedding, cell: str, width: int, layers: int, attention: DotAttention | None
    ) -> None:
        super().__init__()
        self.embedding, self.attention = embedding, attention
        self.state_shape = (2 if cell == "lstm" else 1, layers, width)
        self.bridge = Dense(width, math.prod(self.state_shape), "tanh")
        self.cell = CELLS[cell](2 * width if self.reads_context else width, width, layers, batch_first=True)
        self.output = Dense(2 * width, width, "tanh", embedding.dropout.p)

    def first_state(self, memory: Memory) -> Tensor:
        """s₀ = tanh(W c)"""
        return self.bridge(memory.summary).unflatten(1, self.state_shape).movedim(0, 2)

    def forward(self, ids: Tensor, memory: Memory, state: Tensor) -> tuple[Tensor, Tensor]:
        """tanh(W [sᵢ; cᵢ]) for each word, from which the next is scored, and the state to go on from."""
        s, c, state = self.read(self.embedding(ids), memory, state)
        return self.output(torch.cat([s, c], -1)), state

    def read(self, y: Tensor, memory: Memory, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each sᵢ, each cᵢ, and the last state."""
        raise NotImplementedError

    def recur(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """sᵢ = f(sᵢ₋₁, xᵢ) for each token of x."""
        state = state.contiguous()
        if isinstance(self.cell, nn.LSTM):
            s, parts = self.cell(x, state.unbind())
            return s, torch.stack(parts)
        s, last = self.cell(x, state[0])
        return s, last[None]


class FixedDecoder(Decoder):
    """sᵢ = f(sᵢ₋₁, yᵢ₋₁, c). However long the source is, all of it has to pass through c."""

    def read(self, y: Tensor, memory: Memory, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        c = memory.summary[:, None].expand_as(y)
        s, state = self.recur(torch.cat([y, c], -1), state)
        return s, c, state


class BahdanauDecoder(Decoder):
    """cᵢ = attention(sᵢ₋₁), and then sᵢ = f(sᵢ₋₁, yᵢ₋₁, cᵢ). Each needs the other, so they take turns."""

    def read(self, y: Tensor, memory: Memory, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.attention
        s, states, contexts = state[0, -1, :, None], [], []
        for word in y.split(1, dim=1):
            c = self.attention(s, memory)
            s, state = self.recur(torch.cat([word, c], -1), state)
            states.append(s)
            contexts.append(c)
        return torch.cat(states, 1), torch.cat(contexts, 1), state


class LuongDecoder(Decoder):
    """sᵢ = f(sᵢ₋₁, yᵢ₋₁), and then cᵢ = attention(sᵢ). No state waits for a context, so all words attend at once."""

    reads_context = False

    def read(self, y: Tensor, memory: Memory, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.attention
        s, state = self.recur(y, state)
        return s, self.attention(s, memory), state


class RecurrentEncoderDecoder(nn.Module):
    """`cell` is rnn, gru or lstm. `attention` is none, Bahdanau's additive, or Luong's dot, general or concat."""

    def __init__(
        self,
        vocabulary: int,
        width: int = 256,
        layers: int = 1,
        *,
        cell: str = "gru",
        attention: str = "additive",
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        for what, value, choices in (("cell", cell, CELLS), ("attention", attention, ATTENTIONS)):
            if value not in choices:
                raise InputError(f"Unknown {what} {value!r}; choose from {', '.join(choices)}")
        if width % 2:
            raise InputError(f"A width of {width} can't be split between the encoder's two directions")
        self.cell, self.attention, self.width, self.layers = cell, attention, width, layers
        tokens = nn.Embedding(vocabulary, width)  # one table serves the source, the target and the output layer
        nn.init.normal_(tokens.weight, std=width**-0.5)
        embedding = TokenEmbedding(tokens, scale=math.sqrt(width), dropout=dropout)
        kinds: dict[str, tuple[type[Decoder], Any]] = {
            "none": (FixedDecoder, None),
            "additive": (BahdanauDecoder, AdditiveAttention),
            "dot": (LuongDecoder, DotAttention),
            "general": (LuongDecoder, GeneralAttention),
            "concat": (LuongDecoder, AdditiveAttention),
        }
        decoder, scorer = kinds[attention]
        self.encoder = BidirectionalEncoder(embedding, cell, width, layers)
        self.decoder = decoder(embedding, cell, width, layers, scorer and scorer(width))
        self.head = output_layer(tokens, tied=True, bias=True)

    def forward(self, source: Tensor, target: Tensor, source_mask: Tensor | None = None) -> Tensor:
        """Ids [row, token] -> logits [row, target token, vocabulary]. `source_mask` is 0 at padding."""
        return self.head(self.hidden(target, self.encode(source, source_mask)))

    def encode(self, source: Tensor, mask: Tensor | None = None) -> Memory:
        if source.ndim != 2 or not source.shape[1]:
            raise InputError(f"The source must be [row, token], with at least one token, not {list(source.shape)}")
        mask = torch.ones_like(source, dtype=torch.bool) if mask is None else mask.bool()
        if not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
            raise InputError("Each row of the source needs at least one token, and its padding must come last")
        states, summary = self.encoder(source, mask)
        attention = self.decoder.attention
        return Memory(summary, states, attention.key(states) if attention else states, mask)

    def hidden(self, target: Tensor, memory: Memory) -> Tensor:
        return self.decoder(target, memory, self.decoder.first_state(memory))[0]
