"""The decoding loop for searches of several owners: none waits long for another, or suffers from its failure."""

from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np

from mirada.decoding.drafting import Speculation
from mirada.decoding.loop import Loop
from mirada.decoding.search import Feed, Network, Search, State, check_finite
from mirada.ops.cpu import select

# Tokens of prompts that one step reads: while others wait for their next token, and while nobody does.
READ_BESIDE_OTHERS, READ_ALONE = 128, 384

Plan = list[tuple[Search, list[Feed]]]


class Prefixes(Protocol):
    def resume(self, prompt: np.ndarray, known: int, scope: Hashable) -> State | None: ...
    def keep(self, ids: np.ndarray, state: State, scope: Hashable) -> None: ...
    def clear(self) -> None: ...


class SharedLoop(Loop):
    """A search that fails is closed, with its `error` set. `start` gives an empty state for a search's source."""

    def __init__(
        self,
        network: Network,
        speculation: Speculation | None,
        prefixes: Prefixes,
        start: Callable[[np.ndarray | None], State],
    ) -> None:
        super().__init__(network, (), speculation)
        self._prefixes, self._start = prefixes, start
        self._oldest_first = False

    def add(self, search: Search) -> None:
        self._waiting.append(search)

    def _enter(self, search: Search) -> None:
        super()._enter(search)
        if search.source is None:
            search.on_finish = lambda branch: self._prefixes.keep(branch.ids, branch.state, search.cache_scope)
            self._resume(search)

    def _move(self, searches: list[Search]) -> None:
        if lone := self._lone_sequence():
            self._attempt(lone, super()._move, searches)
            return
        plan = self._plan(searches)
        try:
            self._follow(plan)
        except Exception as error:
            if len(plan) == 1:
                _fail(plan[0][0], error)
            else:
                self._start_again([search for search, _ in plan])

    def _plan(self, searches: list[Search]) -> Plan:
        """A token for all that are writing, and as much of the others' prompts as there is room for."""
        plan: Plan = []
        readers: list[tuple[int, Search]] = []
        for search in searches:
            if unread := _unread(search, feeds := search.feeds()):
                readers.append((unread, search))
            else:
                plan.append((search, feeds))
        # By turns, so that a short prompt passes a long one, and a long one is not passed for ever.
        self._oldest_first = not self._oldest_first
        room = READ_BESIDE_OTHERS if plan else READ_ALONE
        for _, search in readers if self._oldest_first else sorted(readers, key=lambda reader: reader[0]):
            self._resume(search)  # another may have read the same start by now
            feeds = search.feeds()
            if len(feeds) == 1 and feeds[0].wanted == 1 and len(feeds[0].tokens) > room:
                feeds = [Feed(feeds[0].state, feeds[0].tokens[:room], wanted=0)]
            plan.append((search, feeds))
            if (room := room - _unread(search, feeds)) <= 0:
                break
        return plan

    def _follow(self, plan: Plan) -> None:
        logits, start = self._network.step([feed for _, feeds in plan for feed in feeds]), 0
        shifts = select.log_sum_exps(logits, self._network.threads) if len(logits) else np.empty(0)
        sound = bool(np.isfinite(shifts).all())
        for search, feeds in plan:
            end = start + sum(feed.wanted for feed in feeds)
            if end > start:
                self._attempt(search, self._advance, search, logits[start:end], shifts[start:end], sound)
            start = end

    def _advance(self, search: Search, logits: np.ndarray, shifts: np.ndarray, sound: bool) -> None:
        if not sound:
            check_finite(shifts)
        first = search.live[0]
        if search.source is None and first.state.length == search.prompt_length == len(first.ids):
            self._prefixes.keep(first.ids, first.state, search.cache_scope)
        search.advance(logits, shifts)

    def _resume(self, search: Search) -> None:
        if search.source is None and len(search.live) == 1:
            (branch,) = search.live
            if state := self._prefixes.resume(branch.ids, branch.state.length, search.cache_scope):
                search.reused += state.length - branch.state.length
                branch.state.release()
                branch.state = state

    def _start_again(self, searches: list[Search]) -> None:
        """A step has failed halfway, and nothing says for whom. So each reads its tokens anew, alone, oldest first."""
        self._prefixes.clear()
        for search in searches:
            for branch in search.live:
                branch.state.release()
                branch.state = self._start(search.source)
        for search in self._running:
            if search in searches and search.live:
                self._attempt(search, self._follow, [(search, search.feeds())])

    @staticmethod
    def _attempt(search: Search, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            _fail(search, error)


def _fail(search: Search, error: Exception) -> None:
    search.error = error
    search.close()


def _unread(search: Search, feeds: list[Feed]) -> int:
    """The tokens that these feeds make the network read, or 0 if that is only the newest of each branch."""
    state, tokens, _ = feeds[0]
    if search.source is not None and not state.length:
        return len(search.source) + len(tokens)
    return len(tokens) if len(tokens) > 1 else 0
