"""What a network has cached about one sequence. Each kind of attention layer has a kind of cache."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mirada.backends.batch import RECURRENT, Window
from mirada.backends.pool import NULL_SLOT, Pool
from mirada.efficient_attention import AttentionConfig
from mirada.errors import InputError
from mirada.kernels.linear_attention import state_columns

RESERVE = 16  # slots that a sequence takes or frees at a time, so that its tokens stay neighbours in memory
REWIND = 64  # tokens that a window keeps beyond its size, so that rejected guesses can be taken back
NO_SLOTS = np.empty(0, np.int64)


class FullCache:
    """The slots of all of a sequence's tokens, in order."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.slots = pool, NO_SLOTS
        self._reserved = NO_SLOTS  # `slots`, and then some that are never shared
        pool.users.add(self)

    def extend(self, tokens: int) -> None:
        length = len(self.slots) + tokens
        if (missing := length - len(self._reserved)) > 0:
            self._reserved = np.concatenate([self._reserved, self.pool.take(max(missing, RESERVE))])
        self.slots = self._reserved[:length]

    def fork(self) -> Self:
        self.pool.count_references(self.slots, +1)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _reserved=self.slots)
        self.pool.users.add(twin)
        return twin

    def snapshot(self) -> None:
        """Make sure that the present length can be gone back to."""

    def restorable(self, length: int) -> int:
        """The greatest length, up to this one, that it can go back to."""
        return length

    def truncate(self, length: int) -> None:
        if len(dropped := self._reserved[length:]):
            self.slots = self._reserved = self._reserved[:length]
            self.pool.count_references(dropped, -1)

    def renumber(self, numbers: np.ndarray) -> None:
        self._reserved = numbers[self._reserved]
        self.slots = self._reserved[: len(self.slots)]


class WindowCache(FullCache):
    """Frees the keys that no later query can see. Their places in `slots` hold the null slot."""

    def __init__(self, pool: Pool, window: Window) -> None:
        super().__init__(pool)
        self._window, self._freed_until = window, window.global_tokens

    def extend(self, tokens: int) -> None:
        if (until := len(self.slots) - self._window.size - REWIND) >= self._freed_until + RESERVE:
            self.pool.count_references(self.slots[self._freed_until : until], -1)
            self._reserved = self._reserved.copy()  # forks and earlier batches hold the old array
            self._reserved[self._freed_until : until], self._freed_until = NULL_SLOT, until
        super().extend(tokens)

    def restorable(self, length: int) -> int:
        return length if self._freed_until <= max(self._window.global_tokens, length - self._window.size + 1) else 0

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self._freed_until = self._freed_until if length else self._window.global_tokens


class RecurrentCache:
    """All that linear attention keeps, however long the text: in each layer Σ φ(k) vᵀ, and beside it Σ φ(k).

    No token can be taken out of those sums again, so it goes back only to its last snapshot.
    """

    def __init__(self) -> None:
        self._length, self._states = 0, dict[Hashable, Tensor]()
        self._snapshot = 0, dict[Hashable, Tensor]()

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self._states.values())

    def of(self, layer: Hashable, config: AttentionConfig, device: Any = "cpu") -> Tensor:
        """[kv head, size, size + 1], as a view of rows that the kernels can read in whole vectors."""
        shape = config.kv_heads, config.head_size, state_columns(config.head_size)
        if layer not in self._states:
            self._states[layer] = torch.zeros(shape, dtype=torch.float32, device=device)
        if self._states[layer].shape != shape:
            raise InputError("A layer's heads have changed while a text was under way; start it again")
        return self._states[layer][..., : config.head_size + 1]

    def extend(self, tokens: int) -> None:
        self._length += tokens

    def fork(self) -> "RecurrentCache":
        twin = RecurrentCache()
        twin._length, twin._states = self._length, _copied(self._states)
        return twin

    def snapshot(self) -> None:
        self._snapshot = self._length, _copied(self._states)

    def restorable(self, length: int) -> int:
        return max(each for each in (0, self._snapshot[0], self._length) if each <= length)

    def truncate(self, length: int) -> None:
        if length < self._length:
            self._snapshot = self._snapshot if length else (0, {})
            self._length, self._states = length, _copied(self._snapshot[1])


def _copied(states: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    return {layer: state.clone() for layer, state in states.items()}


@dataclass(eq=False)
class CrossCache:
    """The keys and values of an encoder's source. They never change, so all of its sequences hold the same one."""

    ids: np.ndarray
    cache: FullCache  # empty until the encoder has run
    users: int = 1


@dataclass(eq=False)
class SequenceCache:
    cross: CrossCache | None = None
    length: int = 0
    caches: dict[Hashable, Any] = field(default_factory=dict)  # by kind

    def extend(self, tokens: int, pools: Mapping[Hashable, Pool]) -> None:
        """`pools` has one for each kind of cache that the network's layers need."""
        if not self.length:
            self.caches = {kind: _new_cache(kind, pool) for kind, pool in pools.items()}
        elif self.caches.keys() != pools.keys():
            raise InputError("The network's attention changed while a text was under way; start it again")
        self.length += tokens
        for cache in self.caches.values():
            cache.extend(tokens)

    def fork(self) -> "SequenceCache":
        if self.cross:
            self.cross.users += 1
        return SequenceCache(self.cross, self.length, {kind: cache.fork() for kind, cache in self.caches.items()})

    def snapshot(self) -> None:
        for cache in self.caches.values():
            cache.snapshot()

    def restorable(self, length: int) -> int:
        length = min(length, self.length)
        while (least := min((cache.restorable(length) for cache in self.caches.values()), default=length)) < length:
            length = least
        return length

    def truncate(self, length: int) -> None:
        """To `length` tokens, or to fewer if a cache can't go back to just there. The rest must then be fed again."""
        self.length = length and self.restorable(length)
        for cache in self.caches.values():
            cache.truncate(self.length)

    def release(self) -> None:
        self.truncate(0)
        cross, self.cross = self.cross, None
        if cross:
            cross.users -= 1
            if not cross.users:
                cross.cache.truncate(0)


def _new_cache(kind: Hashable, pool: Pool) -> FullCache | RecurrentCache:
    if kind == RECURRENT:
        return RecurrentCache()
    return WindowCache(pool, kind) if isinstance(kind, Window) else FullCache(pool)
