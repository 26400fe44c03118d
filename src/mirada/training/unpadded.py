"""Trains the network on sequences laid end to end, so that no work goes into padding.

The few layers that must know where each sequence starts get another `forward`, from outside. Only attention pads,
and only where Mirada's kernel can't take it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirada.efficient_attention import efficient_attention
from mirada.kernels.training.attention import Attending
from mirada.kernels.training.launch import suits_kernels
from mirada.nn import DotProductAttention, MultiHeadAttention, Neighbours, RotaryPositions, Stack, TokenEmbedding
from mirada.nn.decoder_variants import PositionTemperature
from mirada.nn.disentangled import neighbours_in_rows
from mirada.nn.mixers import Recurrence
from mirada.nn.positions import rotate
from mirada.training.on_kernels import KernelAttention, KernelRotation, is_plain, normed


class Sequences:
    """Moves rows [row, ...] to a rectangle [sequence, token, ...] and back."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        self.shape, self.starts = mask.shape, np.cumsum([0, *lengths], dtype=np.int64)
        self.attention_mask = None if mask.all() else torch.as_tensor(mask, device=device)
        self.positions = torch.as_tensor(mask.nonzero()[1], device=device)
        self.text_lengths: Any = np.repeat(lengths, lengths)
        self._places = torch.as_tensor(np.flatnonzero(mask), device=device)

    def padded(self, x: Tensor, filler: float = 0.0) -> Tensor:
        if self.attention_mask is not None:
            x = x.new_full((self.attention_mask.numel(), *x.shape[1:]), filler).index_copy_(0, self._places, x)
        return x.unflatten(0, self.shape)

    def unpadded(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.attention_mask is None else x.flatten(0, 1).index_select(0, self._places)


@dataclass
class Layout:
    """Of the rows in one pass through a stack."""

    sequences: Sequences
    memory: Sequences | None = None  # for cross-attention
    output_rows: Tensor | None = None
    tables: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)  # rotary ones, shared by all layers


_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


@contextmanager
def laid_out(layout: Layout) -> Iterator[None]:
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def remove_padding(network: nn.Module) -> None:
    """From now on, inside `laid_out`, the network takes tensors [row, ...]. Elsewhere it works as before."""
    for path, module in network.named_modules():
        if isinstance(module, DotProductAttention):
            _override(module, partial(_attend, ".cross_attention" in path))
        elif isinstance(module, RotaryPositions):
            _override(module, _rotate)
        elif isinstance(module, Neighbours):
            _override(
                module, lambda layout, each, x, mask: neighbours_in_rows(x, layout.sequences.positions, each.size)
            )
        elif isinstance(module, Recurrence):
            _override(module, _recur)
        elif isinstance(module, PositionTemperature):
            _override(module, lambda layout, layer, q: layer.at(layout.sequences.positions, q))
        elif isinstance(module, nn.Dropout):
            _override(module, _dropout)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):  # in 32 bits, even after a product in 16
            _override(module, lambda layout, norm, x: normed(norm, x.float()))
        elif type(module) is TokenEmbedding and module.positions:
            _override(module.positions, lambda layout, table, _: type(table).forward(table, layout.sequences.positions))
        elif isinstance(module, Stack):
            _override(module.blocks[-1].feed_forward, _only_output_rows)
            if type(attention := module.blocks[-1].attention) is MultiHeadAttention:
                _override(attention.query, _only_output_rows)
                _override(attention.output, _only_output_rows)


def _override(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    usual = module.forward

    def chosen(*args: Any, **kwargs: Any) -> Tensor:
        layout = _layout.get()
        return forward(layout, module, *args, **kwargs) if layout else usual(*args, **kwargs)

    module.forward = chosen


def _attend(
    cross: bool, layout: Layout, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, score_bias: Any = None
) -> Tensor:
    """Tensors are [head, row, size]."""
    queries, keys = layout.sequences, layout.memory if cross and layout.memory else layout.sequences
    dropout = layer.dropout * layer.training
    if score_bias is None and is_plain(layer.config, keys.shape[1]) and all(map(suits_kernels, (q, k, v))):
        seed = int(torch.randint(2**62, ())) if dropout else 0
        attending = Attending(layer.config, queries.starts, keys.starts, dropout, seed)
        return KernelAttention.apply(attending, *(x.transpose(0, 1).contiguous() for x in (q, k, v))).transpose(0, 1)
    q, k, v = (side.padded(x.transpose(0, 1)).transpose(1, 2) for side, x in ((queries, q), (keys, k), (keys, v)))
    attention_mask = None if layer.config.causal else keys.attention_mask  # no causal query sees the padding at the end
    heads = efficient_attention(layer.config, q, k, v, attention_mask, score_bias, dropout)
    return queries.unpadded(heads.transpose(1, 2)).transpose(0, 1)


def _rotate(layout: Layout, rotary: RotaryPositions, x: Tensor) -> Tensor:
    on_kernel = suits_kernels(x)
    if (key := (rotary, len(x), x.dtype)) not in layout.tables:
        cos, sin = rotary.tables(layout.sequences.positions, layout.sequences.text_lengths, x.dtype)
        if on_kernel:
            (cos, _), (backwards, forwards) = cos.chunk(2, 1), sin.chunk(2, 1)
            layout.tables[key] = torch.cat([cos, forwards], 1), torch.cat([cos, backwards], 1)
        else:  # a table for each head, since a few long passes beat many short ones
            layout.tables[key] = cos[:, None].repeat(1, len(x), 1), sin[:, None].repeat(1, len(x), 1)
    return (KernelRotation.apply if on_kernel else rotate)(x.transpose(0, 1), *layout.tables[key]).transpose(0, 1)


def _recur(layout: Layout, layer: Recurrence, *inputs: Tensor) -> Tensor:
    return layout.sequences.unpadded(Recurrence.forward(layer, *map(layout.sequences.padded, inputs)))


def _dropout(layout: Layout, layer: nn.Dropout, x: Tensor) -> Tensor:
    """On a CPU, PyTorch draws a number for each element; cutting each of NumPy's in four is far quicker."""
    if not (layer.training and layer.p and x.is_cpu):
        return nn.Dropout.forward(layer, x)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1).view(np.uint16)
    kept = np.multiply(bits[: x.numel()] >= int(layer.p * 2**16), np.float32(1 / (1 - layer.p)))
    return x * torch.from_numpy(kept).view(x.shape).to(x.dtype)


def _only_output_rows(layout: Layout, layer: nn.Module, x: Tensor) -> Tensor:
    """In the last block, only keys and values reach other rows. So a layer gives zeros where nothing will read."""
    if (rows := layout.output_rows) is None:
        return type(layer).forward(layer, x)
    y = type(layer).forward(layer, x.index_select(0, rows))
    return y.new_zeros(len(x), y.shape[1]).index_copy_(0, rows, y)
