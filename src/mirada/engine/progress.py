"""What packing says on standard error while it makes the user wait."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MOST_QUIET_WEIGHTS = {"int4": 10**8, "int8": 10**9}  # more take several seconds
SECONDS_BETWEEN_LINES = 10.0

_silent = ContextVar("silent", default=False)


@contextmanager
def silently() -> Iterator[None]:
    """For work in the middle of a text that is being streamed."""
    before = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(before)


def say(message: str, end: str = "\n") -> None:
    if sys.stderr is not None and not _silent.get():
        print(message, end=end, file=sys.stderr, flush=True)


class FittingProgress:
    """A terminal's line is rewritten, and a log gets a few."""

    def __init__(self, precision: str, total: int) -> None:
        self._precision, self._total, self._done, self._due = precision, total, 0, 0.0
        self._shown = total > MOST_QUIET_WEIGHTS[precision] and sys.stderr is not None
        self._in_place = self._shown and sys.stderr.isatty()

    def advance(self, weights: int) -> None:
        self._done += weights
        if self._shown and (time.monotonic() >= self._due or self._done == self._total):
            line = f"Fitting the weights to {self._precision}: {100 * self._done // self._total}%"
            say("\r" * self._in_place + line, end="" if self._in_place else "\n")
            self._due = time.monotonic() + (0.2 if self._in_place else SECONDS_BETWEEN_LINES)

    def close(self) -> None:
        if self._in_place:
            say("")
