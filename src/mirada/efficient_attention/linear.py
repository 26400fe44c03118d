"""Linear attention (Katharopoulos et al. 2020) in PyTorch.

With φ(q)·φ(k) in place of exp(q·k), the sum over keys no longer depends on the query:

    Σⱼ (φ(q)·φ(kⱼ)) vⱼ = φ(q) S,  where S = Σⱼ φ(kⱼ) vⱼᵀ

So S is all that a sequence has to keep of its past. Each value gets a last column of 1, which sums the weights.
"""

from collections.abc import Iterator
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # tokens that see each other directly, and all earlier ones through S
CPU_SEGMENT = 512  # tokens at a time, so that the products stay in the processor's cache
LEAST_WEIGHT = 1e-30  # a query that sees only padding gives zeros


def features(x: Tensor) -> Tensor:
    """φ(x) = elu(x) + 1, written so that it doesn't round to 0 for a very negative x."""
    return x.clamp(max=0).exp() + x.relu()


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, attention_mask: Tensor | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """q [..., head, query, size] and k, v [..., kv head, key, size] -> [..., head, query, size], and the new S.

    `state` is S [..., kv head, size, value size + 1] of earlier keys. The last query stands at the last key.
    """
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)  # long sums would overflow 16 bits
    segment = CPU_SEGMENT if q.is_cpu else max(q.shape[-2], k.shape[-2])
    ones = v.new_ones(v.shape[-2]) if attention_mask is None else attention_mask.to(v.dtype)
    q, k, v = q.unflatten(-3, (k.shape[-3], -1)), k.unsqueeze(-3), v.unsqueeze(-3)  # [..., kv head, group, token, size]
    ones = ones[..., None, None, :, None].expand(*v.shape[:-1], 1)
    earlier = k.shape[-2] - q.shape[-2] if causal else k.shape[-2]  # the keys that every query sees
    before, during = zip(*(_cut(x, earlier) for x in (k, v, ones)), strict=True)

    def segments(k: Tensor, v: Tensor, ones: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        keys = (features(part.to(wide)) for part in k.split(segment, -2))
        pairs = zip(v.split(segment, -2), ones.split(segment, -2), strict=True)
        values = (torch.cat([part if attention_mask is None else part * one, one], -1).to(wide) for part, one in pairs)
        return zip(keys, values, strict=True)

    with torch.autocast(q.device.type, enabled=False):
        total = reduce(torch.add, (keys.mT @ values for keys, values in segments(*before)))
        total = total if state is None else total + state.unsqueeze(-3)
        mixed, later = [], segments(*during)
        for part in q.split(segment, -2):
            queries = features(part.to(wide))
            weighted, total = _causal(queries, *next(later), total) if causal else (queries @ total, total)
            values, weight = weighted.split([v.shape[-1], 1], -1)
            mixed.append((values / weight.clamp(min=LEAST_WEIGHT)).flatten(-4, -3).to(dtype))
    return torch.cat(mixed, -2), total.squeeze(-3)


def _cut(x: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Without a split if either side is empty, as is usual, since its gradient would be one more copy."""
    if 0 < tokens < x.shape[-2]:
        return x[..., :tokens, :], x[..., tokens:, :]
    nothing = x.detach()[..., :0, :]
    return (x, nothing) if tokens else (nothing, x)


def _causal(q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    tokens = q.shape[-2]
    chunk = min(CHUNK, tokens)
    if tokens % chunk:
        q, k, v = (F.pad(x, (0, 0, 0, -tokens % chunk)) for x in (q, k, v))
    q, k, v = (x.unflatten(-2, (-1, chunk)) for x in (q, k, v))  # [..., chunk, token, size]
    sums = torch.cat([total.unsqueeze(-3), k.mT @ v], -3).cumsum(-3)  # S before each chunk, and after the last
    before, total = sums.split([q.shape[-3], 1], -3)
    weighted = q @ before + (q @ k.mT).tril() @ v
    return weighted.flatten(-3, -2)[..., :tokens, :], total.squeeze(-3)
