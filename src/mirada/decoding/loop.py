"""The one decoding loop. It steps any set of searches together, and lets new ones in as others end."""

from collections import deque
from collections.abc import Iterable
from typing import Self

from mirada.decoding.drafting import Speculation
from mirada.decoding.sampling import Sampling
from mirada.decoding.search import Network, Search, normalisers

MAX_ROWS = 96  # sequences in a step; by here a step is bound by arithmetic, and more would only take memory


class Loop:
    """Use it in a `with` block, so that an error or an abandoned stream frees the cache."""

    def __init__(
        self, network: Network, searches: Iterable[Search] = (), speculation: Speculation | None = None
    ) -> None:
        self._network, self._speculation = network, speculation
        self._waiting = deque(searches)
        self._running: list[Search] = []

    def step(self) -> bool:
        """Move every running search on. Returns whether there was any."""
        self._running = [search for search in self._running if search.live]
        self._admit()
        if not self._running:
            return False
        if self._speculation and (lone := self._lone_sequence()):
            self._speculation.step(self._network, lone)
            return True
        feeds = [search.feeds() for search in self._running]
        logits, start = self._network.step([feed for group in feeds for feed in group]), 0
        shifts = normalisers(logits, self._network.threads)
        for search, group in zip(self._running, feeds, strict=True):
            end = start + sum(feed.wanted for feed in group)
            search.advance(logits[start:end], shifts[start:end])
            start = end
        return True

    def finish(self) -> None:
        while self.step():
            pass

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
            if self._running:
                if rows + search.width > MAX_ROWS:
                    return
                budget = budget or self._network.cache_budget
                if sum(map(_most_tokens, [search, *self._running])) > budget:
                    return
            if self._waiting.popleft().live:
                self._running.append(search)
                rows += search.width

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for search in [*self._running, *self._waiting]:
            search.close()


def _most_tokens(search: Search) -> int:
    return search.prompt_length + search.width * (search.limit - search.prompt_length)
