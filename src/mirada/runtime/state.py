"""What the network has cached about one sequence."""

from dataclasses import dataclass

import numpy as np

from mirada.ops.cache import CachedSequence


@dataclass(eq=False)
class State:
    past: CachedSequence  # its own tokens
    memory: CachedSequence  # the encoder's reading of its source, if it has one
    source: np.ndarray | None = None  # until the encoder has read it

    @property
    def length(self) -> int:
        return self.past.length

    def fork(self) -> "State":
        return State(self.past.fork(), self.memory.fork(), self.source)

    def truncate(self, length: int) -> None:
        self.past.truncate(length)

    def release(self) -> None:
        self.past.release()
        self.memory.release()
