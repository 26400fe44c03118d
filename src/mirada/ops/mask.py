"""Which keys a query sees. It is a description, so that no n × n matrix has to exist."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError

BLOCK = 64  # tokens; masked work is skipped in tiles of this many keys
UNLIMITED = 2**40  # more positions than any sequence has


@dataclass(frozen=True)
class Mask:
    """`window`, `global_tokens` and `stride` each grant some keys. With none of the three, a query sees them all."""

    causal: bool = False  # never a key after the query
    window: int | None = None  # the keys that are fewer than this many positions away
    global_tokens: int = 0  # this many first tokens see all, and are seen by all
    stride: int | None = None  # the keys whose block is a multiple of this many blocks from the query's
    block: int = BLOCK

    def __post_init__(self) -> None:
        if not isinstance(self.causal, int | np.bool_ | None):
            raise InputError(f"causal must be True or False, not {self.causal!r}")
        object.__setattr__(self, "causal", bool(self.causal))
        for name, least in (("window", 1), ("global_tokens", 0), ("stride", 1), ("block", 1)):
            if (value := getattr(self, name)) is None and name in ("window", "stride"):
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")
            object.__setattr__(self, name, min(int(value), UNLIMITED))

    @property
    def sparse(self) -> bool:
        return bool(self.window or self.global_tokens or self.stride)

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """[..., query], [..., key] -> booleans [..., query, key]"""
        i, j = query_positions[..., :, None], key_positions[..., None, :]
        allowed = torch.full(np.broadcast_shapes(i.shape, j.shape), not self.sparse, device=i.device)
        if self.window:
            allowed |= (j > i - self.window) & (j < i + self.window)
        if self.global_tokens:
            allowed |= (i < self.global_tokens) | (j < self.global_tokens)
        if self.stride:
            allowed |= i // self.block % self.stride == j // self.block % self.stride
        return allowed & (j <= i) if self.causal else allowed

    def reaches(self, first: int, last: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For each run of keys from a start to an end: False only if no query from `first` to `last` sees any."""
        reached = np.full(len(starts), not self.sparse)
        if self.window:
            reached |= (ends > first - self.window) & (starts < last + self.window)
        if self.global_tokens:
            reached |= (starts < self.global_tokens) | (first < self.global_tokens)
        if self.stride:
            least, most = starts // self.block - last // self.block, ends // self.block - first // self.block
            reached |= most - most % self.stride >= least
        return reached & (starts <= last) if self.causal else reached
