"""The operations in plain PyTorch: for gradients, for GPUs, and as the oracle for the kernels."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.interface import Heads, Rotation, ScoreBias, on_device
from mirada.ops.linear_attention import attend_linearly
from mirada.ops.mask import Mask
from mirada.ops.tiles import LONG_CHUNK, Keys, in_chunks

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
}


class PlainOps:
    """For tensors [..., token, width]. `real` and `real_memory`, both [..., token], are False at padding."""

    def __init__(self, real: Tensor | None = None, real_memory: Tensor | None = None) -> None:
        self.real, self.real_memory = real, real_memory

    def positions(self, x: Tensor) -> Tensor:
        if self.real is not None:
            return (self.real.cumsum(-1) - 1).clamp(min=0)
        return torch.arange(x.shape[-2], device=x.device)

    def embed(
        self, ids: Tensor, table: Tensor, *, offset: int = 0, scale: float = 1.0, plus: Tensor | None = None
    ) -> Tensor:
        x = F.embedding(ids + offset, table) * scale
        return x if plus is None else x + plus

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
        runs, weight = x.unflatten(-1, (-1, len(weight))), weight.to(x.dtype)
        if centre:
            return F.layer_norm(runs, weight.shape, weight, bias, eps).flatten(-2)
        return F.rms_norm(runs, weight.shape, weight, eps).flatten(-2)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        activation: str | None = None,
        dropout: float = 0.0,
        times: Tensor | None = None,
        plus: Tensor | None = None,
    ) -> Tensor:
        return self.finish(F.linear(x.to(weight.dtype), weight, bias), activation, dropout, times, plus)

    def finish(
        self, y: Tensor, activation: str | None, dropout: float, times: Tensor | None, plus: Tensor | None
    ) -> Tensor:
        """What `linear` does after its product."""
        y = self.dropout(ACTIVATIONS[activation](y) if activation else y, dropout)
        y = y if times is None else y * times
        return y if plus is None else y + plus

    def combine(
        self, x: Tensor, *, scale: float = 1.0, factors: Tensor | None = None, plus: Tensor | None = None
    ) -> Tensor:
        x = x * scale if factors is None else x * (scale * factors).to(x.dtype)
        return x if plus is None else x + plus

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        frequencies = on_device(rotation.frequencies, x.device)
        angles = self.positions(x)[..., None, None] * frequencies  # [..., token, 1, size / 2]
        cos, sin = ((turn(angles) * rotation.magnitude).to(x.dtype) for turn in (torch.cos, torch.sin))
        first, second = x.unflatten(-1, (-1, 2, len(frequencies))).unbind(-2)  # [..., token, head, size / 2]
        return torch.stack([first * cos - second * sin, second * cos + first * sin], -2).flatten(-3)

    def attend(
        self,
        layer: Hashable,
        heads: Heads,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cross: bool = False,
        bias: ScoreBias | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        real = self.real_memory if cross else self.real
        query_positions = self.positions(q)
        key_positions = torch.arange(k.shape[-2], device=k.device) if cross else query_positions
        q, k, v = (split_heads(x, heads) for x in (q, k, v))
        if heads.linear:
            return attend_linearly(q, k, v, heads.mask.causal, real)[0]
        if real is None and bias is None and needs_no_matrix(heads.mask, q, k, dropout):
            return mix(q, k, v, heads, dropout_p=dropout, is_causal=heads.mask.causal)
        return mix_masked(heads, q, query_positions, Keys(k, v, key_positions, real), bias, dropout)

    def remember(self, layer: Hashable, heads: Heads, k: Tensor, v: Tensor) -> None:
        raise TypeError("Only a batch with a cache can remember; pass `memory` to cross-attention instead")

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if rate else x

    def wanted(self, x: Tensor) -> Tensor:
        return x


PLAIN = PlainOps()


def split_heads(x: Tensor, heads: Heads) -> Tensor:
    """[..., token, head × size] -> [..., head, token, size]"""
    return x.unflatten(-1, (-1, heads.size)).transpose(-3, -2)


def mix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Heads,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
) -> Tensor:
    if q.ndim == k.ndim == 3:  # without a batch, PyTorch would hold the matrix of scores
        return mix(q[None], k[None], v[None], heads, attn_mask, dropout_p, is_causal)[0]
    if q.is_cuda and heads.count != heads.kv_count:  # likewise with shared keys, in float32 or under a mask
        k, v = (x.repeat_interleave(heads.count // heads.kv_count, -3) for x in (k, v))
    grouped = q.shape[-3] != k.shape[-3]
    if attn_mask is not None and attn_mask.ndim == 3:  # likewise
        attn_mask = attn_mask[None]
    mixed = F.scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale=heads.scale, enable_gqa=grouped
    )
    return mixed.transpose(-3, -2).flatten(-2)


def needs_no_matrix(mask: Mask, q: Tensor, k: Tensor, dropout: float) -> bool:
    """Whether PyTorch's own tiled kernel does the whole job. On a CPU it knows no dropout."""
    longest = max(q.shape[-2], k.shape[-2])
    sees_all = not mask.sparse or (mask.window or 0) >= longest
    return sees_all and not (dropout and q.is_cpu and longest > LONG_CHUNK)


def mix_masked(
    heads: Heads, q: Tensor, positions: Tensor, keys: Keys, bias: ScoreBias | None = None, dropout: float = 0.0
) -> Tensor:
    """`mix` under any mask, of which only a chunk exists at a time."""

    def attend(q: Tensor, positions: Tensor, keys: Keys) -> Tensor:
        mask = score_mask(heads, bias, positions, keys.positions, keys.real, q.dtype)
        return mix(q, keys.k, keys.v, heads, mask, dropout)

    return in_chunks(attend, heads.mask, q, positions, keys)


def score_mask(
    heads: Heads, bias: ScoreBias | None, queries: Tensor, keys: Tensor, real: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Mask and bias as PyTorch takes them, [..., head or 1, query, key], from the positions of queries and keys."""
    allowed = heads.mask.allows(queries, keys)
    allowed = (allowed if real is None else allowed & real[..., None, :]).unsqueeze(-3)
    return allowed if bias is None else torch.where(allowed, bias.between(queries, keys).to(dtype), -torch.inf)
