"""Owns a network's weights and caches, and runs batches through it, one at a time."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirada.decoding import Feed
from mirada.errors import InputError, ResourceError
from mirada.machine import free_memory, require_memory
from mirada.ops.batch import Batch, Context
from mirada.ops.cache import Cache, CachedSequence
from mirada.runtime.backends import Forward, Kernels, Plain
from mirada.runtime.placement import Placement
from mirada.runtime.state import State

CHUNK_ROWS = 768  # tokens in one pass: bounds the activations' memory, and how long Ctrl-C can take


class Engine:
    def __init__(self, network: nn.Module, context: int, placement: Placement) -> None:
        self.network: Any = network.eval()
        self.context, self.placement = context, placement
        self.lock = threading.RLock()
        self.backend: Kernels | Plain = self._kernels() if placement.device.type == "cpu" else self._plain()
        self.cache, self.memory_cache = Cache(), Cache()
        self._stored_as: dict[Tensor, torch.dtype] = {}
        self._kept: tuple[np.ndarray, State] | None = None

    @property
    def vocabulary(self) -> int:
        return len(self.network.head.weight)

    @property
    def cache_budget(self) -> int:
        """How many tokens fit in half of the free memory."""
        layers = [block.attention.heads for block in self.network.decoder.blocks]
        return free_memory() // 2 // sum(2 * 4 * heads.kv_count * heads.size for heads in layers)

    def fill(self, weights: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        try:
            for parameter, value in weights:
                self._stored_as[parameter] = value.dtype
                self.backend.hold(parameter, value)
        except torch.OutOfMemoryError:
            raise ResourceError(f"The model doesn't fit on {self.placement.device}; use 16 bits, or the CPU") from None

    def stored_value(self, parameter: nn.Parameter) -> Tensor:
        """A parameter's present value, in the checkpoint's own precision if that loses nothing."""
        value = self.backend.value(parameter)
        narrow = value.to(self._stored_as.get(parameter, torch.float32))
        return narrow if narrow is value or torch.equal(narrow.to(value.dtype), value) else value.float()

    def thaw(self) -> None:
        """Put the weights back in the parameters, and run on PyTorch, which sees every edit to them."""
        with self.lock:
            if isinstance(kernels := self.backend, Kernels):
                needed = 4 * sum(parameter.numel() for parameter in self.network.parameters())
                require_memory(needed, "The network in float32", "the model's other methods still work")
                self.keep(None)
                plain = self._plain()
                for parameter in self.network.parameters():
                    plain.hold(parameter, kernels.value(parameter))
                self.backend = plain

    def freeze(self) -> None:
        with self.lock:
            if isinstance(self.backend, Plain) and self.placement.device.type == "cpu":
                kernels = self._kernels()
                for parameter in self.network.eval().parameters():
                    kernels.hold(parameter, self.stored_value(parameter))
                self.backend = kernels

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray) -> list[np.ndarray]:
        with self.lock, self.cache.lock, self.memory_cache.lock:
            return self.backend.run(forward, batch, *inputs)

    def start(self, source: np.ndarray | None = None) -> State:
        """An empty sequence. An encoder-decoder reads `source` with the first step."""
        return State(CachedSequence(self.cache), CachedSequence(self.memory_cache), source)

    def resume(self, prompt: np.ndarray) -> State:
        """A sequence that already holds as much of `prompt`, short of its last token, as the kept one does."""
        with self.lock:
            if self._kept is None:
                return self.start()
            tokens, kept = self._kept
            most = min(kept.length, len(prompt) - 1)
            differences = np.flatnonzero(tokens[:most] != prompt[:most])
            state = kept.fork()
            state.truncate(int(differences[0]) if len(differences) else most)
            return state

    def keep(self, sequence: tuple[np.ndarray, State] | None) -> None:
        """Hold on to one sequence's cache for `resume`, unless the weights could change under it."""
        with self.lock:
            if self._kept:
                self._kept[1].release()
            self._kept = (sequence[0], sequence[1].fork()) if sequence and isinstance(self.backend, Kernels) else None

    def step(self, feeds: list[Feed]) -> np.ndarray:
        """Append each feed's tokens to its sequence, and return the wanted logits of all, in order."""
        if any(feed.state.length + len(feed.tokens) > self.context for feed in feeds):
            raise InputError(f"A sequence is longer than the model's limit of {self.context:,} tokens")
        self._read_sources([feed.state for feed in feeds if feed.state.source is not None])
        logits = [self._decode(chunk) for chunk in _chunks(feeds)]
        return logits[0] if len(logits) == 1 else np.concatenate(logits)

    def _decode(self, feeds: list[Feed]) -> np.ndarray:
        lengths, wanted, end = [len(feed.tokens) for feed in feeds], list[int](), 0
        for feed in feeds:
            end += len(feed.tokens)
            wanted.extend(range(end - feed.wanted, end))
        past = Context(self.cache, [feed.state.past.extend(len(feed.tokens)) for feed in feeds])
        memory = Context(self.memory_cache, [feed.state.memory.slots for feed in feeds])
        batch = Batch(lengths, past, memory, np.array(wanted, np.int64))
        return self.run(self.network.decode, batch, np.concatenate([feed.tokens for feed in feeds]))[0]

    def _read_sources(self, states: list[Any]) -> None:
        while states:
            lengths = np.cumsum([len(state.source) for state in states])
            count = max(1, int(np.searchsorted(lengths, CHUNK_ROWS, "right")))
            group, states = states[:count], states[count:]
            memory = Context(self.memory_cache, [state.memory.extend(len(state.source)) for state in group])
            batch = Batch([len(state.source) for state in group], memory=memory)
            self.run(self.network.remember, batch, np.concatenate([state.source for state in group]))
            for state in group:
                state.source = None

    def _kernels(self) -> Kernels:
        return Kernels(self.network, self.placement.threads)

    def _plain(self) -> Plain:
        return Plain(self.network, self.placement.threads, self.placement.device, self.placement.dtype)


def _chunks(feeds: list[Feed]) -> Iterator[list[Feed]]:
    """Groups of at most CHUNK_ROWS tokens. A feed that straddles two is cut."""
    chunk, room = [], CHUNK_ROWS
    for feed in feeds:
        while len(feed.tokens) > room:
            rest = len(feed.tokens) - room
            if room:
                chunk.append(Feed(feed.state, feed.tokens[:room], max(0, feed.wanted - rest)))
            yield chunk
            feed, chunk, room = Feed(feed.state, feed.tokens[room:], min(feed.wanted, rest)), [], CHUNK_ROWS
        chunk.append(feed)
        room -= len(feed.tokens)
    yield chunk
