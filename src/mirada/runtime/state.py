"""What the network has cached about one sequence."""

from dataclasses import dataclass, field

import numpy as np

from mirada.ops.cache import NO_SLOTS, CachedSequence, Sums


@dataclass(eq=False)
class Source:
    """What an encoder has read. It never changes, so all the sequences that come from it hold the same one."""

    ids: np.ndarray
    cached: CachedSequence
    slots: np.ndarray = field(default_factory=lambda: NO_SLOTS)  # until the encoder has read it
    users: int = 1


@dataclass(eq=False)
class State:
    past: CachedSequence  # its own tokens
    source: Source | None = None
    sums: Sums | None = None  # of linear attention, out of which no token can be taken again

    @property
    def length(self) -> int:
        return self.past.length

    def fork(self) -> "State":
        if self.source:
            self.source.users += 1
        return State(self.past.fork(), self.source, self.sums and self.sums.fork())

    def truncate(self, length: int) -> None:
        if self.sums and length < self.length:
            if length:
                raise ValueError("Linear attention can't forget its last tokens; check `Engine.rewinds` first")
            self.sums.release()
        self.past.truncate(length)

    def release(self) -> None:
        self.truncate(0)
        source, self.source = self.source, None
        if source:
            source.users -= 1
            if not source.users:
                source.cached.release()
