"""What a layer may ask for. An `Ops` decides how it is computed, and knows the batch that it is computed on."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mirada.errors import InputError
from mirada.ops.mask import Mask

# One row for each token: a tensor [..., token, width] for PyTorch, and a stand-in for one while the kernels record.
Rows: TypeAlias = Any

_copies = WeakIdKeyDictionary()


def on_device(constant: Tensor, device: torch.device) -> Tensor:
    """A table that is no parameter or buffer, copied to the device only once."""
    if constant.device == device:
        return constant
    copies = _copies.setdefault(constant, {})
    if device not in copies:
        copies[device] = constant.to(device)
    return copies[device]


@dataclass(frozen=True)
class Heads:
    """The shape and rules of one attention layer."""

    count: int
    kv_count: int  # each key-value head serves count / kv_count neighbouring query heads
    size: int
    scale: float
    mask: Mask
    linear: bool = False  # a key's weight is φ(q)·φ(k), where the usual one is exp(q·k × scale)

    def __post_init__(self) -> None:
        if self.linear and self.mask.sparse:
            raise InputError("Linear attention sums over all keys, so it takes no window, global_tokens or stride")


@dataclass(frozen=True, eq=False)
class Rotation:
    """Rotary positions: dimensions i and i + size/2 of a head turn together, by position × frequencies[i]."""

    frequencies: Tensor
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class ScoreBias:
    """A number added to each attention score, looked up in `table` [head, column].

    The column is `origin` + the key's position, less the query's if `relative`. The end columns repeat for ever.
    """

    table: Tensor
    relative: bool = True
    origin: int = 0

    def between(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """[..., query], [..., key] -> [..., head, query, key]"""
        columns = self.origin + key_positions[..., None, :] - self.relative * query_positions[..., :, None]
        table, columns = on_device(self.table, columns.device), columns.clamp(0, self.table.shape[1] - 1)
        # Not table[:, columns], whose gradient is summed in an order that depends on the threads' timing.
        return table.index_select(1, columns.flatten()).unflatten(1, columns.shape).movedim(0, -3)


class Ops(Protocol):
    def positions(self, x: Rows) -> Rows:
        """Each token's position in its own sequence."""

    def embed(self, ids: Rows, table: Tensor, *, offset: int = 0, scale: float = 1.0, plus: Rows = None) -> Rows:
        """table[ids + offset] × scale + plus"""

    def norm(self, x: Rows, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Rows:
        """Layer norm, or RMS norm without `centre`, over each run of len(weight) columns."""

    def linear(
        self,
        x: Rows,
        weight: Tensor,
        bias: Tensor | None,
        *,
        activation: str | None = None,
        dropout: float = 0.0,
        times: Rows = None,
        plus: Rows = None,
    ) -> Rows:
        """dropout(activation(x weightᵀ + bias)) × times + plus, where `times` may be one vector for all rows."""

    def combine(self, x: Rows, *, scale: float = 1.0, factors: Rows = None, plus: Rows = None) -> Rows:
        """x × scale × factors + plus, where `factors` has one number for each row."""

    def rotate(self, x: Rows, rotation: Rotation) -> Rows:
        """Turn each head of x by its token's position."""

    def attend(
        self,
        layer: Hashable,
        heads: Heads,
        q: Rows,
        k: Rows,
        v: Rows,
        *,
        cross: bool = False,
        bias: ScoreBias | None = None,
        dropout: float = 0.0,
    ) -> Rows:
        """softmax(q kᵀ × scale + bias) v, for each head. `layer` names this layer's part of the cache.

        With a cache, self-attention adds k and v to it and sees all of it; `cross` sees what `remember` left there.
        Linear attention has no scores, and so no bias or dropout, and caches only its sums.
        """

    def remember(self, layer: Hashable, heads: Heads, k: Rows, v: Rows) -> None:
        """Keep the keys and values of an encoder's output for every later step of cross-attention."""

    def dropout(self, x: Rows, rate: float) -> Rows:
        """Zero a share of x while training."""

    def wanted(self, x: Rows) -> Rows:
        """Only the rows whose output the caller asked for, such as the last one of a prompt."""
