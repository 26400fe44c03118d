"""Attention as a function of tensors, arrays or lists, with its arguments checked and the quickest way chosen."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.efficient_attention import AttentionConfig, Mask, efficient_attention
from mirada.efficient_attention.config import BLOCK
from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.nn.multi_head import MultiHeadAttention, scaled_dot_product_attention, split_heads


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    return_weights: bool = False,
    *,
    window: int | None = None,
    global_tokens: int | None = 0,
    stride: int | None = None,
    block: int = BLOCK,
) -> Any:
    """softmax(q kᵀ / √d_k) v: each query's average of the values, weighted by how well it matches their keys.

    q is [..., query, d_k], k is [..., key, d_k] and v is [..., key, d_v]. The result is [..., query, d_v], and comes
    with the weights [..., query, key] if `return_weights`. Tensors give tensors; arrays and lists give float32 arrays.
    In [batch, head, token, dim], groups of neighbouring query heads may share a head of k and v.

    With `causal`, a query sees no later key, and the last query stands at the last key. `scale` replaces 1 / √d_k.

    The other options make it sparse. Query i then sees key j only if one of those that are given grants it:
    |i − j| < `window`; i or j < `global_tokens`; or i // `block` − j // `block` is a multiple of `stride`.
    """
    mask = Mask(causal, window, 0 if global_tokens is None else global_tokens, stride, block)
    given_tensors, q, k, v = _prepared(q, k, v, mask)
    scale = 1 / math.sqrt(k.shape[-1]) if scale is None else scale
    if not isinstance(scale, Real) or abs(scale) > 1e38:  # such as a learned temperature
        q, scale = _scaled(q, _as_tensor(scale, q)), 1.0

    if return_weights or max(q.shape[-2], k.shape[-2]) <= BLOCK:  # one tile is the whole matrix
        output, weights = _formula(q, _for_each_head(k, q), _for_each_head(v, q), mask, float(scale))
        if return_weights:
            return (output, weights) if given_tensors else (output.numpy(), weights.numpy())
    else:
        output = _without_matrix(q, k, v, mask, float(scale), linear=False)
    return output if given_tensors else output.numpy()


def linear_attention(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    """Σⱼ wⱼ vⱼ / Σⱼ wⱼ, where wⱼ = φ(q)·φ(kⱼ) and φ(x) = elu(x) + 1. Time and memory grow only as the length does.

    The arguments and the result are those of `attention`. Nothing is scaled.
    """
    given_tensors, q, k, v = _prepared(q, k, v, Mask(causal))
    output = _without_matrix(q, k, v, Mask(causal), 1.0, linear=True)
    return output if given_tensors else output.numpy()


def use_attention(
    network: nn.Module,
    *,
    window: int | None = None,
    global_tokens: int = 0,
    stride: int | None = None,
    block: int = BLOCK,
    linear: bool = False,
) -> None:
    """Make all of a network's self-attention sparse, linear or, with no option, exact. No parameter changes."""
    biased = any(getattr(module, "score_bias", None) for module in network.modules())
    crossing = {getattr(module, "cross_attention", None) for module in network.modules()}
    for layer in network.modules():
        if isinstance(layer, MultiHeadAttention) and layer not in crossing:
            mask = Mask(layer.config.causal, window, global_tokens, stride, block)
            config = replace(layer.config, mask=mask, linear=linear)
            config.refuse_misuse(cross=False, biased=biased)
            layer.dot_product.config = config


def _scaled(q: Tensor, scale: Tensor) -> Tensor:
    if scale.ndim > q.ndim or any(n not in (1, m) for n, m in zip(scale.shape[::-1], q.shape[::-1], strict=False)):
        raise InputError(f"scale is {list(scale.shape)}, which doesn't fit q, {list(q.shape)}")
    return q * scale


def _formula(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[-2], k.shape[-2]
    if q.is_cpu and max(queries, keys) > BLOCK:
        count = math.prod(np.broadcast_shapes(q.shape[:-2], k.shape[:-2])) * queries * keys
        require_memory(2 * q.element_size() * count, "The matrix of weights", "leave out return_weights")

    positions = torch.arange(keys, device=q.device)
    allowed = mask.allows(positions[keys - queries :], positions) if mask.causal or mask.sparse else None
    return scaled_dot_product_attention(q, k, v, allowed, scale=scale)


def _without_matrix(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, linear: bool) -> Tensor:
    """Each head of keys, with the query heads that share it, becomes one sequence of a batch."""
    queries, d_k, d_v = q.shape[-2], k.shape[-1], v.shape[-1]
    group = _group(q, k, v)
    q = q.unflatten(-3, (-1, group)) if group > 1 else q.unsqueeze(-3)
    k, v = k.unsqueeze(-3), v.unsqueeze(-3)
    outer = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (x.expand(*outer, *x.shape[-3:]).reshape(math.prod(outer), *x.shape[-3:]) for x in (q, k, v))
    if d_k != d_v and not linear:  # tiled kernels know one size, and columns of zeros change nothing
        q, k, v = (F.pad(x, (0, max(d_k, d_v) - x.shape[-1])) for x in (q, k, v))
    config = AttentionConfig(group, 1, k.shape[-1], scale, mask, linear)

    if not q.numel():
        output = q.sum(-1, keepdim=True) * v[..., :1, :]
    elif _suits_kernels(q, k, v):
        from mirada.kernels import direct  # Numba takes a while to import

        output = split_heads(direct.attend(config, q, k, v), config.head_size)
    else:
        output = efficient_attention(config, q, k, v)
    output = output[..., :d_v].contiguous()
    return output.view(*(outer if group == 1 else (*outer[:-1], outer[-1] * group)), queries, d_v)


def _suits_kernels(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """They read plain memory, behind the back of all that follows tensors: autograd, tracers and `torch.func`."""
    followed = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu")
    for x in (q, k, v):
        followed = followed or (x.requires_grad and torch.is_grad_enabled())
        followed = followed or type(x) is not Tensor or torch.func.debug_unwrap(x) is not x
        followed = followed or torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return q.is_cpu and q.dtype == torch.float32 and k.shape == v.shape and not followed


def _group(q: Any, k: Any, v: Any) -> int:
    """How many query heads share each head of keys and values."""
    if min(q.ndim, k.ndim, v.ndim) < 4 or k.shape[-3] != v.shape[-3] or not 0 < k.shape[-3] < q.shape[-3]:
        return 1
    return 1 if q.shape[-3] % k.shape[-3] else q.shape[-3] // k.shape[-3]


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(group, dim=-3) if (group := _group(q, x, x)) > 1 else x


def _prepared(q: Any, k: Any, v: Any, mask: Mask) -> tuple[bool, Tensor, Tensor, Tensor]:
    """Whether any was a tensor, and all three as tensors of one kind."""
    tensors = [x for x in (q, k, v) if isinstance(x, Tensor)]
    q, k, v = (_as_tensor(x, like=tensors[0] if tensors else None) for x in (q, k, v))
    check_shapes(q, k, v, mask.causal or mask.sparse)
    return bool(tensors), q, k, v


def _as_tensor(x: Any, like: Tensor | None) -> Tensor:
    try:
        tensor = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
        return tensor.to(like) if like is not None and like.is_floating_point() else tensor.float()
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(f"q, k, v and scale must be numbers, or rectangular arrays of them: {error}") from None


def check_shapes(q: Any, k: Any, v: Any, masked: bool) -> None:
    shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or 0 in k.shape[-2:]:
        raise InputError(f"Attention needs a row for each token and at least one key, but {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InputError(f"Queries and keys must be equally wide, and each key needs a value, but {shapes}")
    if masked and q.shape[-2] > k.shape[-2]:
        raise InputError(f"Causal and sparse attention need a key for each query, but {shapes}")
    own = q.shape[:-2] if (group := _group(q, k, v)) == 1 else (*q.shape[:-3], q.shape[-3] // group)
    try:
        np.broadcast_shapes(own, k.shape[:-2], v.shape[:-2])
    except ValueError:
        raise InputError(f"The batch and head dimensions must agree, but {shapes}") from None
