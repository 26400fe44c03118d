"""Owns a network's weights and caches, and runs batches through it, one at a time."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mirada.decoding import Feed, Speculation
from mirada.decoding.search import check_finite
from mirada.errors import InputError, ResourceError
from mirada.machine import free_memory, require_memory
from mirada.ops import Heads
from mirada.ops.batch import Batch, Context
from mirada.ops.cache import NO_SLOTS, Cache, CachedSequence, Sums
from mirada.runtime.backends import Forward, Kernels, Plain, Reload
from mirada.runtime.edits import check_edits, parameter_shapes
from mirada.runtime.graphs import Graphs, graphs_enabled
from mirada.runtime.placement import Placement
from mirada.runtime.prefixes import Prefixes
from mirada.runtime.state import Source, State

CHUNK_ROWS = 768  # tokens in one pass: bounds the activations' memory, and how long Ctrl-C can take
GPU_CHUNK_ROWS = 8192  # with fewer, a GPU waits for Python
STEPS_BEFORE_DRAFTING, TOKENS_TO_REPAY_A_DRAFT = 4, 48
SMALLEST_DRAFT = 8 * 2**20  # bytes; a smaller model waits for Python, not for memory

Item = TypeVar("Item")
Inputs = tuple[np.ndarray, ...]  # what a stack's embedding takes, each with a row for every token


class Reading(NamedTuple):
    """One sequence for `Engine.read`."""

    inputs: Inputs
    wanted: Any = None  # the rows whose hidden state is needed; all by default
    source: Inputs = ()  # for the encoder, if `inputs` are for a decoder

    @property
    def length(self) -> int:
        return len(self.inputs[0])

    @property
    def rows(self) -> int:
        return max(self.length, len(self.source[0]) if self.source else 0)


class Engine:
    def __init__(self, network: nn.Module, context: int, placement: Placement, reload: Reload | None = None) -> None:
        self.network: Any = network.eval()
        self.context, self.placement = context, placement
        self.shapes = parameter_shapes(network)  # as loaded
        self.lock, self.was_thawed = threading.RLock(), False
        self.backend: Kernels | Plain = self._kernels(reload) if placement.device.type == "cpu" else self._plain()
        self._use_graphs()
        self._on_gpu = placement.device.type != "cpu"
        self.cache, self.memory_cache = Cache(roomy=self._on_gpu), Cache(roomy=self._on_gpu)
        self._stored_as: dict[Tensor, torch.dtype] = {}
        self._speculation, self._lone_steps = Speculation(), 0
        # The last conversation, unless the weights could change under it.
        self.prefixes = Prefixes(self.rewinds, most=int(isinstance(self.backend, Kernels)))

    @property
    def threads(self) -> int:
        return self.placement.threads

    @property
    def vocabulary(self) -> int:
        return len(self.network.decoder.embedding.tokens.weight)

    @property
    def cache_budget(self) -> int:
        """How many tokens fit in half of the free memory."""
        return self.placement.free_memory // 2 // self._token_bytes

    @property
    def chunk_rows(self) -> int:
        return GPU_CHUNK_ROWS if self._on_gpu else CHUNK_ROWS

    @property
    def rewinds(self) -> bool:
        """Whether a state can be truncated. Linear attention keeps only sums, so there it can't."""
        return not any(heads.linear for heads in self._decoder_heads)

    @property
    def speculation(self) -> Speculation | None:
        """Only the kernels give the same bits for several tokens as for one, so only there is guessing lossless."""
        return self._speculation if isinstance(self.backend, Kernels) and self.rewinds else None

    def can_draft(self, tokens_left: int) -> bool:
        """The draft is made when first used, so not before enough text is under way to repay that."""
        if not isinstance(kernels := self.backend, Kernels) or kernels.int8:
            return False
        if kernels.has_draft:
            return True
        self._lone_steps += 1
        if self._lone_steps < STEPS_BEFORE_DRAFTING or self._lone_steps + tokens_left < TOKENS_TO_REPAY_A_DRAFT:
            return False
        self._lone_steps = 0
        draft_bytes = sum(parameter.numel() for parameter in self.network.parameters())
        return SMALLEST_DRAFT <= draft_bytes <= free_memory() // 2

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

    def copy_of_network(self) -> tuple[nn.Module, bool]:
        """With its present values, and whether it is frozen."""
        values = {
            id(each): nn.Parameter(self.stored_value(each), each.requires_grad) for each in self.network.parameters()
        }
        return copy.deepcopy(self.network, values), isinstance(self.backend, Kernels)

    def thaw(self) -> None:
        """Put the weights back in the parameters, and run on PyTorch, which sees every edit to them."""
        with self.lock:
            if isinstance(kernels := self.backend, Kernels):
                needed = 4 * sum(parameter.numel() for parameter in self.network.parameters())
                require_memory(needed, "The network in float32", "the model's other methods still work")
                self.prefixes.close()
                plain = self._plain()
                for parameter in self.network.parameters():
                    plain.hold(parameter, kernels.value(parameter))
                self.backend = plain
            assert isinstance(self.backend, Plain)
            self.backend.graphs, self.was_thawed = None, True

    def freeze(self) -> None:
        with self.lock:
            if isinstance(self.backend, Plain) and self.placement.device.type == "cpu":
                check_edits(self.network, self.shapes)
                kernels = self._kernels(reload=None)
                for parameter in self.network.eval().parameters():
                    kernels.hold(parameter, self.stored_value(parameter))
                self.backend, self.prefixes = kernels, Prefixes(self.rewinds)
            self._use_graphs()

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray, draft: bool = False) -> list[np.ndarray]:
        with self.lock, self.cache.lock, self.memory_cache.lock:
            try:
                return self.backend.run(forward, batch, *inputs, draft=draft)
            except torch.OutOfMemoryError:
                raise ResourceError(f"{self.placement.device} is out of memory; use shorter texts or 16 bits") from None

    def read(self, sequences: Iterable[Reading], head: nn.Module | None = None) -> Iterator[np.ndarray]:
        """The hidden states [wanted row, width] of whole sequences, each read in one pass, or a head's scores."""
        for group in _groups(sequences, lambda reading: reading.rows, self.chunk_rows):
            lengths = [reading.length for reading in group]
            batch, counts = Batch(lengths), lengths
            if group[0].wanted is not None:
                starts = itertools.accumulate(lengths, initial=0)
                rows = [np.add(reading.wanted, start) for reading, start in zip(group, starts, strict=False)]
                batch, counts = Batch(lengths, wanted=np.concatenate(rows)), list(map(len, rows))
            with ExitStack() as stack:
                if group[0].source:
                    memories = [CachedSequence(self.memory_cache) for _ in group]
                    for memory in memories:
                        stack.callback(memory.release)
                    batch = replace(batch, memory=self._remember(memories, [reading.source for reading in group]))
                (hidden,) = self.run(self.network.hidden, batch, *_joined(reading.inputs for reading in group))
            hidden = self.apply(head, hidden) if head else check_finite(hidden)
            ends = itertools.accumulate(counts)
            yield from (hidden[end - count : end] for count, end in zip(counts, ends, strict=True))

    def apply(self, head: nn.Module, rows: np.ndarray) -> np.ndarray:
        return check_finite(self.run(head, Batch([len(rows)]), rows)[0])

    def start(self, source: np.ndarray | None = None) -> State:
        """An empty sequence. An encoder-decoder reads `source` with the first step."""
        unread = None if source is None else Source(source, CachedSequence(self.memory_cache))
        return State(CachedSequence(self.cache), unread, None if self.rewinds else Sums())

    def step(self, feeds: list[Feed], draft: bool = False) -> np.ndarray:
        """Append each feed's tokens to its sequence, and return the wanted logits of all, in order."""
        rows, unread = 0, dict[Source, None]()
        for state, tokens, _ in feeds:
            if state.length + len(tokens) > self.context:
                raise InputError(f"A sequence is longer than the model's limit of {self.context:,} tokens")
            if state.source and state.source.slots is NO_SLOTS:
                unread[state.source] = None
            rows += len(tokens)
        for group in _groups(unread, lambda source: len(source.ids), self.chunk_rows) if unread else ():
            memory = self._remember([source.cached for source in group], [(source.ids,) for source in group])
            for source, slots in zip(group, memory.slots, strict=True):
                source.slots = slots
        if rows <= self.chunk_rows:
            return self._decode(feeds, draft)
        if self.placement.device.type == "cpu":
            needed = self._token_bytes * (rows - self.cache.free_slots)
            require_memory(needed, f"The key-value cache for {rows:,} tokens", "use shorter texts")
        self.cache.expect(rows)
        return np.concatenate([self._decode(chunk, draft) for chunk in _chunks(feeds, self.chunk_rows)])

    def _decode(self, feeds: list[Feed], draft: bool) -> np.ndarray:
        ids, lengths, wanted, past, memory = list[int](), [], list[int](), [], []
        for state, tokens, count in feeds:
            ids += tokens.tolist()
            lengths.append(len(tokens))
            wanted += range(len(ids) - count, len(ids))
            past.append(state.past.extend(len(tokens)))
            memory.append(state.source.slots if state.source else NO_SLOTS)
        own = Context(self.cache, past, [feed.state.sums for feed in feeds] if feeds[0].state.sums else None)
        batch = Batch(lengths, own, Context(self.memory_cache, memory), np.array(wanted, np.int64))
        return self.run(self.network.decode, batch, np.array(ids, np.int64), draft=draft)[0]

    def _remember(self, memories: list[CachedSequence], sources: list[Inputs]) -> Context:
        lengths = [len(inputs[0]) for inputs in sources]
        context = Context(self.memory_cache, [memory.extend(n) for memory, n in zip(memories, lengths, strict=True)])
        self.run(self.network.remember, Batch(lengths, memory=context), *_joined(sources))
        return context

    @property
    def _decoder_heads(self) -> list[Heads]:
        return [block.attention.heads for block in getattr(getattr(self.network, "decoder", None), "blocks", ())]

    @property
    def _token_bytes(self) -> int:
        """What one more token of a sequence takes: its slot's number, and its keys and values."""
        numbers = sum(2 * heads.kv_count * heads.size for heads in self._decoder_heads if not heads.linear)
        return 8 + numbers * self.placement.dtype.itemsize

    def _use_graphs(self) -> None:
        if (
            isinstance(self.backend, Plain)
            and self.placement.device.type == "cuda"
            and self.rewinds
            and graphs_enabled()
        ):
            self.backend.graphs = Graphs(self.placement.device)

    def _kernels(self, reload: Reload | None) -> Kernels:
        return Kernels(self.network, self.placement.threads, self.placement.precision == "int8", reload)

    def _plain(self) -> Plain:
        return Plain(self.network, self.placement.threads, self.placement.device, self.placement.dtype)


def _chunks(feeds: list[Feed], most: int) -> Iterator[list[Feed]]:
    """Groups of up to `most` tokens. A feed that straddles two is cut."""
    chunk, room = [], most
    for feed in feeds:
        while len(feed.tokens) > room:
            rest = len(feed.tokens) - room
            if room:
                chunk.append(Feed(feed.state, feed.tokens[:room], max(0, feed.wanted - rest)))
            yield chunk
            feed, chunk, room = Feed(feed.state, feed.tokens[room:], min(feed.wanted, rest)), [], most
        chunk.append(feed)
        room -= len(feed.tokens)
    yield chunk


def _groups(items: Iterable[Item], rows: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Whole items, up to `most` rows at a time. A larger one goes alone."""
    group: list[Item] = []
    total = 0
    for item in items:
        total += rows(item)
        if group and total > most:
            yield group
            group, total = [], rows(item)
        group.append(item)
    if group:
        yield group


def _joined(sequences: Iterable[Inputs]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*sequences, strict=True)]
