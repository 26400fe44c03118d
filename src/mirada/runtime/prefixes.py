"""The caches of recent sequences, kept so that a prompt which starts the same way reads only what is new."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from mirada.decoding.search import State, shared_length


@dataclass(eq=False)
class Kept:
    ids: np.ndarray
    state: State
    scope: Hashable


class Prefixes:
    """Holds at most `most` sequences and `tokens` tokens, and drops the one that has been unused for longest.

    A state that `rewinds` serves any prompt that starts like it. Another serves only prompts that hold all of it.
    It serves only its own `scope`, or one user could tell from the time of an answer what another had asked.
    """

    def __init__(self, rewinds: bool, most: int = 1, tokens: float = math.inf) -> None:
        self._rewinds, self._most, self._room = rewinds, most, tokens
        self._kept: list[Kept] = []
        self._lock = threading.Lock()

    def resume(self, prompt: np.ndarray, known: int = 0, scope: Hashable = None) -> State | None:
        """A new state that holds more than `known` tokens of `prompt`, short of its last, if any kept one can."""
        with self._lock:
            best = None
            for kept in reversed(self._kept):
                shared = shared_length(kept.ids, prompt[:-1]) if len(kept.ids) > known and kept.scope == scope else 0
                if shared > known and (self._rewinds or shared == len(kept.ids)):
                    best, known = kept, shared
            if best is None:
                return None
            self._kept.remove(best)
            self._kept.append(best)
            state = best.state.fork()
            if known < state.length:
                state.truncate(known)
            return state

    def keep(self, ids: np.ndarray, state: State, scope: Hashable = None) -> None:
        """`state` has read the start of `ids`, and stays the caller's."""
        ids = ids[: state.length]
        with self._lock:
            if not self._most or len(ids) > self._room:
                return
            for kept in [kept for kept in self._kept if shared_length(kept.ids, ids) == len(kept.ids)]:
                if kept.scope == scope and (self._rewinds or len(kept.ids) == len(ids)):
                    self._drop(kept)
            self._kept.append(Kept(ids, state.fork(), scope))
            while len(self._kept) > self._most or sum(len(kept.ids) for kept in self._kept) > self._room:
                self._drop(self._kept[0])

    def clear(self) -> None:
        with self._lock:
            while self._kept:
                self._drop(self._kept[0])

    def close(self) -> None:
        """Keep nothing from now on, not even of sequences that are under way: the weights may change."""
        self._most = 0
        self.clear()

    def _drop(self, kept: Kept) -> None:
        self._kept.remove(kept)
        kept.state.release()
