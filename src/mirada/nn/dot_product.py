"""Scaled dot-product attention, formula by formula."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError
from mirada.ops import Mask


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, scale: float | None = None, return_weights: bool = False
) -> Any:
    """softmax(q kᵀ / √d_k) v: each query's average of the values, weighted by how well it matches their keys.

    q is [..., query, d_k], k is [..., key, d_k] and v is [..., key, d_v]. The result is [..., query, d_v], and comes
    with the weights [..., query, key] if `return_weights`. Tensors give tensors; arrays and lists give float32 arrays.

    With `causal`, a query sees no later key, and the last query stands at the last key. `scale` replaces 1 / √d_k.
    """
    tensors = [x for x in (q, k, v) if isinstance(x, Tensor)]
    q, k, v = (_as_tensor(x, like=tensors[0] if tensors else None) for x in (q, k, v))
    check_shapes(q, k, v, causal)
    queries, keys, d_k = q.shape[-2], k.shape[-2], k.shape[-1]

    scores = q @ k.mT * (1 / math.sqrt(d_k) if scale is None else scale)  # [..., query, key]
    if causal:
        positions = torch.arange(keys, device=scores.device)
        scores = scores.masked_fill(~Mask(causal=True).allows(positions[keys - queries :], positions), -math.inf)
    weights = scores.softmax(dim=-1)
    output = weights @ v

    if not tensors:
        output, weights = output.numpy(), weights.numpy()
    return (output, weights) if return_weights else output


def _as_tensor(x: Any, like: Tensor | None) -> Tensor:
    try:
        tensor = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"q, k and v must be rectangular arrays of numbers: {error}") from None
    return tensor.to(like) if like is not None and like.is_floating_point() else tensor.float()


def check_shapes(q: Any, k: Any, v: Any, causal: bool) -> None:
    shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or 0 in k.shape[-2:]:
        raise InputError(f"Attention needs a row for each token and at least one key, but {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InputError(f"Queries and keys must be equally wide, and each key needs a value, but {shapes}")
    if causal and q.shape[-2] > k.shape[-2]:
        raise InputError(f"Causal attention needs a key for each query, but {shapes}")
    try:
        np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except ValueError:
        raise InputError(f"The batch and head dimensions must agree, but {shapes}") from None
