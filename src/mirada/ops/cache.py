"""The key-value cache: a pool of one-token pages, called slots, that sequences share by counting references.

A sequence is only a list of slots, so forking a beam or dropping rejected tokens copies no keys or values.
"""

import threading
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.ops.interface import Heads
from mirada.ops.slabs import Slabs

RESERVE = 16  # slots that a sequence takes at a time, so that its tokens stay neighbours in memory
LEAST_GROWTH = 256  # slots
KEPT_WHEN_IDLE = 128 * 2**20  # bytes; fresh memory costs page faults, so a small pool outlives its sequences
SUMS_ALIGNMENT = 16  # floats, so that the kernels move whole vectors
NO_SLOTS = np.empty(0, np.int64)


class Cache:
    def __init__(self, roomy: bool = False) -> None:
        """A `roomy` pool moves less often, which suits a GPU: each move makes it record its steps again."""
        self._least_growth = LEAST_GROWTH * (8 if roomy else 1)
        self._kept_when_idle = KEPT_WHEN_IDLE * (16 if roomy else 1)
        self.lock = threading.RLock()
        self.version = object()  # a new one whenever the storage is about to move
        self._references = np.zeros(0, np.int32)
        self._layers: dict[Hashable, Tensor] = {}
        self._slabs = Slabs(16 * 2**20)

    @property
    def slots_in_use(self) -> int:
        return int(np.count_nonzero(self._references))

    @property
    def free_slots(self) -> int:
        return len(self._references) - self.slots_in_use

    def storage(
        self, layer: Hashable, heads: Heads, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """One layer's memory, [kv head, slot, key or value, size], large enough for every slot handed out."""
        old = self._layers.get(layer)
        if old is not None and old.shape[::3] != (heads.kv_count, heads.size):
            raise InputError("A layer's heads have changed since it first ran; load the model again")
        if old is None or old.shape[1] < len(self._references) or old.dtype != dtype:
            shape = (heads.kv_count, len(self._references), 2, heads.size)
            new = (
                self._slabs.take(shape, dtype)
                if str(device) == "cpu"
                else torch.empty(shape, dtype=dtype, device=device)
            )
            if old is not None:
                new.narrow(1, 0, old.shape[1]).copy_(old)
            self._layers[layer] = old = new
        return old

    def expect(self, count: int) -> None:
        """Grow once for this many more slots. Growing in steps would copy the pool each time, and overshoot."""
        with self.lock:
            if (missing := count - self.free_slots) > 0:
                self._grow(max(missing + self._least_growth, len(self._references) // 2))

    def take(self, count: int) -> np.ndarray:
        with self.lock:
            free = np.flatnonzero(self._references == 0)
            if len(free) < count:
                self._grow(max(count - len(free), len(self._references) // 2, self._least_growth))
                free = np.flatnonzero(self._references == 0)
            slots = free[:count].copy()
            self._references[slots] = 1
            return slots

    def share(self, slots: np.ndarray) -> None:
        with self.lock:
            self._references[slots] += 1

    def drop(self, slots: np.ndarray) -> None:
        with self.lock:
            self._references[slots] -= 1
            if not self._references.any() and self._bytes() > self._kept_when_idle:
                self._references, self._layers = np.zeros(0, np.int32), {}
                self.version = object()

    def _grow(self, slots: int) -> None:
        if self._layers and next(iter(self._layers.values())).is_cpu:
            needed = self._bytes() * slots // max(1, len(self._references))
            require_memory(needed, "A longer key-value cache", "use shorter texts, or fewer beams or samples")
        self._references = np.concatenate([self._references, np.zeros(slots, np.int32)])
        self.version = object()

    def _bytes(self) -> int:
        return sum(storage.nbytes for storage in self._layers.values())


class CachedSequence:
    """The slots of one sequence's tokens, in order."""

    def __init__(self, cache: Cache, slots: np.ndarray = NO_SLOTS) -> None:
        self.cache = cache
        self.length = len(slots)
        self._slots = slots  # those past `length` are reserved, and never shared

    @property
    def slots(self) -> np.ndarray:
        return self._slots[: self.length]

    def extend(self, tokens: int) -> np.ndarray:
        """Make room for more tokens, and return the slots of all."""
        if (missing := self.length + tokens - len(self._slots)) > 0:
            self._slots = np.concatenate([self._slots, self.cache.take(max(missing, RESERVE))])
        self.length += tokens
        return self.slots

    def fork(self) -> "CachedSequence":
        self.cache.share(self.slots)
        return CachedSequence(self.cache, self.slots)

    def truncate(self, length: int) -> None:
        self.length = min(length, self.length)
        self._slots, dropped = self.slots, self._slots[self.length :]
        if len(dropped):
            self.cache.drop(dropped)

    def release(self) -> None:
        self.truncate(0)


class Sums:
    """All that linear attention keeps of one sequence, however long: Σ φ(k) vᵀ, and beside it Σ φ(k), in each layer."""

    def __init__(self, layers: dict[Hashable, Tensor] | None = None) -> None:
        self._layers = layers or {}

    @property
    def nbytes(self) -> int:
        return sum(sums.nbytes for sums in self._layers.values())

    @staticmethod
    def columns(size: int) -> int:
        return size + SUMS_ALIGNMENT - size % SUMS_ALIGNMENT

    def of(self, layer: Hashable, heads: Heads, device: torch.device | str = "cpu") -> Tensor:
        """[kv head, size, size + 1], as a view of rows that are `columns` long."""
        if layer not in self._layers:
            shape = heads.kv_count, heads.size, self.columns(heads.size)
            self._layers[layer] = torch.zeros(shape, dtype=torch.float32, device=device)
        return self._layers[layer][..., : heads.size + 1]

    def fork(self) -> "Sums":
        return Sums({layer: sums.clone() for layer, sums in self._layers.items()})

    def release(self) -> None:
        self._layers = {}
