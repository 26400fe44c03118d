"""One thread that does all of an engine's work for many owners, a short turn at a time, and batches it across them."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from torch import nn

from mirada.decoding import Search
from mirada.decoding.sharing import SharedLoop
from mirada.runtime.engine import Engine, Reading
from mirada.runtime.prefixes import Prefixes

ROWS_OF_ONE_OWNER = 64  # of a step's sequences, so that a large job always leaves room for a newcomer
READ_AT_ONCE = 512  # tokens that an encoder reads in one turn
KEPT_PREFIXES, PREFIX_SHARE = 64, 4  # they may take a quarter of the cache's budget

Listener = Callable[[], object]


class Abandoned(Exception):
    """The work was dropped, because its owner has left."""


@dataclass(eq=False)
class Owner:
    cache_scope: bytes | None = None
    left: bool = False
    tokens: Counter[str] = field(default_factory=Counter)  # "prompt", of which "cached", and "generated"
    first_token_at: float | None = None


@dataclass(eq=False)
class Order:
    owner: Owner
    done: Future[Any] = field(default_factory=Future, init=False)


@dataclass(eq=False)
class Readings(Order):
    readings: list[Reading]
    head: nn.Module | None

    @property
    def rows(self) -> int:
        return sum(reading.rows for reading in self.readings)

    @property
    def kind(self) -> Hashable:
        """Those of one kind can share a pass."""
        first = self.readings[0]
        return self.head, first.wanted is None, len(first.inputs), len(first.source)


@dataclass(eq=False)
class Searches(Order):
    waiting: deque[Search]
    listener: Listener | None  # is told after each step that may have added text
    running: list[Search] = field(default_factory=list)


class Scheduler:
    """`tell` is given all the listeners of a step at once, on the scheduler's thread, and must not keep it long."""

    def __init__(self, engine: Engine, generates: bool, tell: Callable[[list[Listener]], object]) -> None:
        self.engine, self._tell = engine, tell
        self.tokens: Counter[str] = Counter(prompt=0, cached=0, generated=0)
        self.turns = self.running = self.waiting = 0
        room = engine.cache_budget // PREFIX_SHARE if generates else 0
        self._prefixes = Prefixes(engine.rewinds, KEPT_PREFIXES, room)
        self._loop = SharedLoop(engine, engine.speculation, self._prefixes, engine.start)
        self._inbox: SimpleQueue[Order | None] = SimpleQueue()
        self._readings: list[Readings] = []
        self._searches: list[Searches] = []
        self._closed, self._closing = False, threading.Lock()
        self._thread = threading.Thread(target=self._work, name="mirada-scheduler", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> Future[Any]:
        order.done.set_running_or_notify_cancel()  # only its owner's leaving stops it
        with self._closing:
            if self._closed or order.owner.left:
                order.done.set_exception(Abandoned())
            else:
                self._inbox.put(order)
        return order.done

    def close(self) -> None:
        """Drop whatever is still under way."""
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        while self._receive():
            if self._readings:
                self._read()
            if self._searches:
                self._decode()
        for order in (*self._readings, *self._searches):
            self._end(order, Abandoned())
        self._prefixes.close()

    def _receive(self) -> bool:
        """Waits if there is nothing to do. Returns whether to go on."""
        while not self._inbox.empty() or not (self._readings or self._searches):
            match self._inbox.get():
                case Readings() as order:
                    self._readings.append(order)
                case Searches() as order:
                    self._searches.append(order)
                case _:
                    return False
        return True

    def _read(self) -> None:
        for order in [order for order in self._readings if order.owner.left]:
            self._end(order, Abandoned())
        batch, room = list[Readings](), READ_AT_ONCE
        for order in self._readings:
            if room > 0 and order.kind == self._readings[0].kind:
                batch.append(order)
                room -= order.rows
        if batch:
            self._read_together(batch)

    def _read_together(self, batch: list[Readings]) -> None:
        self.turns += 1
        try:
            rows = iter(list(self.engine.read([each for order in batch for each in order.readings], batch[0].head)))
        except Exception as error:
            for order in batch:
                self._read_together([order]) if len(batch) > 1 else self._end(order, error)
            return
        for order in batch:
            self._count(order.owner, prompt=order.rows)
            self._end(order, result=[next(rows) for _ in order.readings])

    def _decode(self) -> None:
        try:
            for order in list(self._searches):
                self._end(order, Abandoned()) if order.owner.left else self._let_in(order)
            self.turns += self._loop.step()
        except Exception as error:  # not of any one search, so a fault of ours; nobody may be left waiting
            for order in list(self._searches):
                self._end(order, error)
        listeners = [order.listener for order in list(self._searches) if self._review(order) and order.listener]
        self.running, admitted = self._loop.load
        self.waiting = admitted + sum(len(order.waiting) for order in self._searches)
        if listeners:
            self._tell(listeners)

    def _let_in(self, order: Searches) -> None:
        while order.waiting:
            rows = sum(search.width for search in order.running)
            if rows and rows + order.waiting[0].width > ROWS_OF_ONE_OWNER:
                return
            order.running.append(order.waiting.popleft())
            order.running[-1].cache_scope = order.owner.cache_scope
            self._loop.add(order.running[-1])

    def _review(self, order: Searches) -> bool:
        """Returns whether it goes on, and has written something."""
        written = any(search.written for search in order.running)
        if written and order.owner.first_token_at is None:
            order.owner.first_token_at = time.monotonic()
        for search in [search for search in order.running if not search.live]:
            if search.error:
                self._end(order, search.error)
                return False
            self._account(order.owner, search)
            order.running.remove(search)
        if not order.running and not order.waiting:
            self._end(order)
            return False
        return written

    def _end(self, order: Order, error: Exception | None = None, result: Any = None) -> None:
        if isinstance(order, Searches):
            self._searches.remove(order)
            for search in (*order.running, *order.waiting):
                if search.written:
                    self._account(order.owner, search)
                search.close()
        elif isinstance(order, Readings):
            self._readings.remove(order)
        order.done.set_exception(error) if error else order.done.set_result(result)

    def _account(self, owner: Owner, search: Search) -> None:
        self._count(owner, prompt=search.read, cached=search.reused, generated=search.written)

    def _count(self, owner: Owner, **tokens: int) -> None:
        owner.tokens.update(tokens)
        self.tokens.update(tokens)
