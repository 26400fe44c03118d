"""What greedy decoding, sampling and beam search share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from mirada.decoding.likelihoods import Likelihood
from mirada.decoding.options import Options
from mirada.decoding.rules import apply_rules, first_free
from mirada.decoding.text import TextStream
from mirada.errors import CheckpointError
from mirada.ops.cpu import select

if TYPE_CHECKING:
    from mirada.decoding.schema import Guide


class State(Protocol):
    """Whatever a network caches about the tokens that it has been fed."""

    @property
    def length(self) -> int: ...
    def fork(self) -> Self: ...
    def truncate(self, length: int) -> None: ...
    def release(self) -> None: ...


class Feed(NamedTuple):
    state: Any  # the network's own kind of State
    tokens: np.ndarray
    wanted: int = 1  # logits come back for this many of the last tokens


class Network(Protocol):
    @property
    def threads(self) -> int: ...

    @property
    def cache_budget(self) -> int:
        """How many tokens may be cached at once."""

    def step(self, feeds: list[Feed], draft: bool = False) -> np.ndarray:
        """Append each feed's tokens to its state, and return the wanted logits of all. A draft is quick, not exact."""

    def can_draft(self, tokens_left: int) -> bool: ...


def normalisers(logits: np.ndarray, threads: int) -> np.ndarray:
    """What to subtract from each row to get log-probabilities."""
    return check_finite(select.log_sum_exps(logits, threads))


def check_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise CheckpointError("The model's results are not finite: its weights are damaged, or 16 bits overflowed")
    return values


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two sequences start with in common."""
    most = min(len(first), len(second))
    differences = (first[:most] != second[:most]).nonzero()[0]
    return int(differences[0]) if len(differences) else most


@dataclass(eq=False)
class Branch:
    """One continuation of a prompt."""

    ids: np.ndarray  # the prompt's too
    text: TextStream
    state: State
    score: float = 0.0
    finish_reason: str | None = None
    likelihoods: list[Likelihood] = field(default_factory=list)  # of its new tokens, if the search notes them


class Search(ABC):
    """The work on one prompt. It says what to feed the network, and moves on when it gets the logits."""

    def __init__(self, start: Branch, options: Options, limit: int, seed: int) -> None:
        self.options, self.limit, self.seed = options, limit, seed
        self.prompt_length = len(start.ids)
        self.live: list[Branch] = [start]
        self.results: list[Branch] = []
        self.source: np.ndarray | None = None  # what an encoder reads for it
        self.guide: Guide | None = None  # for options.schema
        self.on_finish: Callable[[Branch], None] | None = None  # sees a sample while it still has its state
        self.cache_scope: bytes | None = None  # it shares cached prefixes only with searches of the same scope
        self.reused = 0  # tokens of the prompt whose cache came from another search
        self.error: Exception | None = None  # why a shared loop closed it
        if self.prompt_length >= limit:
            start.finish_reason = "length"
            self.results = [start] * options.num_return_sequences
            self.close()

    @property
    def width(self) -> int:
        """The most branches that will be live at once."""
        return max(self.options.num_beams, self.options.num_return_sequences)

    @property
    def read(self) -> int:
        """The tokens of the user's prompt."""
        return self.prompt_length if self.source is None else len(self.source)

    @property
    def written(self) -> int:
        """The new tokens of its results so far, or else of its likeliest branch."""
        return sum(len(branch.ids) - self.prompt_length for branch in self.results or self.live[:1])

    def feeds(self) -> list[Feed]:
        return [Feed(branch.state, branch.ids[branch.state.length :]) for branch in self.live]

    @abstractmethod
    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> None:
        """Take the rows that `feeds` asked for, which may be overwritten."""

    def close(self) -> None:
        for branch in self.live:
            branch.state.release()
        self.live = []
        if self.guide:
            self.guide.forget()

    def apply_rules(self, scores: np.ndarray, ids: np.ndarray) -> None:
        apply_rules(scores, ids, self.options, self.prompt_length, self.limit)
        if self.guide and len(ids) >= (start := first_free(self.options, self.prompt_length)):
            self.guide.restrict(scores, ids[start:])

    def _dead_end(self, ids: np.ndarray) -> str:
        """The finish reason of a branch for which the rules have banned every token."""
        whole = self.guide and self.guide.is_whole(ids[first_free(self.options, self.prompt_length) :])
        return "stop" if whole else "length"

    def _finish_reason(self, token: int, text: TextStream, length: int) -> str | None:
        if text.stopped and self.guide:  # the JSON lacks its end, so it is no more whole than at the length limit
            return "length"
        if text.stopped or token in self.options.eos_token_id:
            return "stop"
        late = self.options.max_time is not None and self._began + self.options.max_time <= time.monotonic()
        return "length" if length >= self.limit or late else None

    @cached_property
    def _began(self) -> float:
        """At the first token, so that waiting for a turn doesn't count against `max_time`."""
        return time.monotonic()
