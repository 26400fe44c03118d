"""The one decoding loop. It steps any set of searches together, and lets new ones in as others end."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Self

from mirada.decoding.drafting import Speculation
from mirada.decoding.sampling import Sampling
from mirada.decoding.search import Network, Search, normalisers

MAX_ROWS = 96  # sequences in a step; by here a step is bound by arithmetic, and more would only take memory
HEADROOM = 512  # new tokens that each sequence must have room for, before another is let in


class Loop:
    """Use it in a `with` block, so that an error or an abandoned stream frees the cache."""

    def __init__(
        self, network: Network, searches: Iterable[Search] = (), speculation: Speculation | None = None
    ) -> None:
        self._network, self._speculation = network, speculation
        self._waiting = deque(searches)
        self._running: list[Search] = []
        self._budget = math.inf

    def step(self) -> bool:
        """Move every running search on. Returns whether there was any."""
        self._running = [search for search in self._running if search.live]
        if self._waiting:
            self._admit()
        if not self._running:
            return False
        # Few texts run to their limit. If they outgrow the cache after all, the oldest ends while the others wait.
        crowded = len(self._running) > 1 and sum(map(_cached_tokens, self._running)) > self._budget
        self._move(self._running[:1] if crowded else self._running)
        return True

    def finish(self) -> None:
        while self.step():
            pass

    @property
    def load(self) -> tuple[int, int]:
        """How many searches are running, and how many wait for their turn."""
        return sum(bool(search.live) for search in self._running), sum(bool(search.live) for search in self._waiting)

    def _move(self, searches: list[Search]) -> None:
        if self._speculation and (lone := self._lone_sequence()):
            self._speculation.step(self._network, lone)
            return
        feeds = [search.feeds() for search in searches]
        logits, start = self._network.step([feed for group in feeds for feed in group]), 0
        shifts = normalisers(logits, self._network.threads)
        for search, group in zip(searches, feeds, strict=True):
            end = start + sum(feed.wanted for feed in group)
            search.advance(logits[start:end], shifts[start:end])
            start = end

    def _lone_sequence(self) -> Sampling | None:
        """Guessing pays only while a step has rows to spare, and it must not delay the first token."""
        search = self._running[0]
        alone = len(self._running) == len(search.live) == 1
        return (
            search if alone and isinstance(search, Sampling) and search.results and search.options.speculate else None
        )

    def _admit(self) -> None:
        rows, budget = sum(search.width for search in self._running), None
        while self._waiting:
            search = self._waiting[0]
            if self._running and search.live:
                if rows + search.width > MAX_ROWS:
                    return
                self._budget = budget = budget or self._network.cache_budget
                if sum(_cached_tokens(each, HEADROOM) for each in (search, *self._running)) > budget:
                    return
            if self._waiting.popleft().live:
                self._enter(search)
                rows += search.width

    def _enter(self, search: Search) -> None:
        self._running.append(search)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for search in [*self._running, *self._waiting]:
            search.close()


def _cached_tokens(search: Search, more: int = 0) -> int:
    """At most, once each of its branches has `more` new ones."""
    length = min(len(search.live[0].ids) + more, search.limit)
    return search.prompt_length + search.width * (length - search.prompt_length)
