"""One owner's place at a shared engine. A task takes it for the engine itself, and so needs no second form."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch import nn

from mirada.decoding import Search
from mirada.runtime.engine import Reading
from mirada.runtime.prefixes import Prefixes
from mirada.runtime.scheduler import READ_AT_ONCE, Listener, Owner, Readings, Scheduler, Searches


class Seat:
    def __init__(self, scheduler: Scheduler, owner: Owner) -> None:
        self._scheduler, self._owner = scheduler, owner
        self.prefixes = Prefixes(rewinds=False, most=0)  # the scheduler keeps them, for all owners

    def read(self, sequences: Iterable[Reading], head: nn.Module | None = None) -> Iterator[np.ndarray]:
        """A turn's worth at a time, each from the back of the queue."""
        some, tokens = [], 0
        for reading in sequences:
            some.append(reading)
            if (tokens := tokens + reading.rows) >= READ_AT_ONCE:
                yield from self._scheduler.submit(Readings(self._owner, some, head)).result()
                some, tokens = [], 0
        if some:
            yield from self._scheduler.submit(Readings(self._owner, some, head)).result()

    def decode(self, searches: Iterable[Search], listener: Listener | None = None) -> Future[None]:
        """Done when all have ended, or one has failed."""
        return self._scheduler.submit(Searches(self._owner, deque(searches), listener))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler.engine, name)
