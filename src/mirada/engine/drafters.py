"""The cheaper models that guess a model's next tokens: its own copy in fewer bits, or a small relative."""

from typing import Any, Protocol

import numpy as np

from mirada.decoding.request import Feed, shared_length
from mirada.decoding.speculation import MOST_GUESSES, Drafter
from mirada.engine.cache import DraftCache, SequenceCache
from mirada.engine.runner import ModelRunner
from mirada.errors import ResourceError

STEPS_BEFORE_DRAFTING, TOKENS_TO_REPAY_A_DRAFTER = 4, 48
CATCH_UP = 256  # tokens of a prompt that a relative reads before each step, so that the stream never stalls


class RelativeSource(Protocol):
    @property
    def pending(self) -> bool:
        """Whether a relative is still being looked for. The first call starts that, and none waits for it."""

    def load(self) -> ModelRunner | None: ...


class OwnCopy:
    """It writes its keys and values into the sequence's own cache, where they give way to the exact ones."""

    agreement: tuple[float, ...] = 0.93, 0.65, 0.85, 0.96, 0.99, 0.99, 0.99, 0.99

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def begin(self, cache: SequenceCache, ids: np.ndarray) -> bool:
        cache.snapshot_at = cache.length
        return True

    def logits(self, texts: list[tuple[SequenceCache, np.ndarray]]) -> np.ndarray:
        return self._runner.step([Feed(cache, ids[cache.length :]) for cache, ids in texts], draft=True)

    def end(self, cache: SequenceCache) -> None:
        cache.truncate(cache.snapshot_at or 0)


class Relative:
    """Another model with the same tokens. Its cache goes with the sequence's, and so lasts from turn to turn."""

    agreement: tuple[float, ...] = 0.7, 0.3, 0.3, 0.35, 0.45, 0.6, 0.8, 0.95

    def __init__(self, runner: ModelRunner, vocabulary: int) -> None:
        self.runner, self._vocabulary = runner, vocabulary

    def begin(self, cache: Any, ids: np.ndarray) -> bool:
        if len(ids) + MOST_GUESSES > self.runner.context:
            return False
        draft = cache.draft = cache.draft or DraftCache(ids[:0], self.runner.start())
        draft.cache.truncate(shared_length(draft.ids, ids[:-1]))
        if (behind := len(ids) - 1 - draft.cache.length) > MOST_GUESSES:
            try:
                self.runner.reserve(behind)
            except ResourceError:
                return False
            self.runner.step([self._feed(draft, ids[: draft.cache.length + min(behind, CATCH_UP)], 0)])
        draft.cache.snapshot_at = len(ids)
        return behind <= CATCH_UP

    def logits(self, texts: list[tuple[Any, np.ndarray]]) -> np.ndarray:
        """Models of one family may pad their tables with different numbers of unused rows."""
        logits = self.runner.step([self._feed(cache.draft, ids, 1) for cache, ids in texts])[:, : self._vocabulary]
        missing = self._vocabulary - logits.shape[1]
        return np.pad(logits, ((0, 0), (0, missing)), constant_values=-np.inf) if missing else logits

    def end(self, cache: SequenceCache) -> None:
        """The next round finds out which guesses were right."""

    def _feed(self, draft: DraftCache, ids: np.ndarray, logit_count: int) -> Feed:
        draft.ids = ids
        return Feed(draft.cache, np.minimum(ids[draft.cache.length :], self.runner.vocabulary - 1), logit_count)


class Drafters:
    """Making a drafter holds the text up once, so that waits until enough of it is under way."""

    def __init__(self, runner: ModelRunner) -> None:
        self.source: RelativeSource | None = None  # until it has been asked
        self.relative: Relative | None = None
        self._runner, self._steps = runner, 0

    def choose(self, runner: Any, tokens_left: int) -> Drafter | None:
        """`runner` is the model's own, perhaps under hooks."""
        if not (self.relative or self._runner.has_draft):
            self._steps += 1
            if self._steps < STEPS_BEFORE_DRAFTING or self._steps + tokens_left < TOKENS_TO_REPAY_A_DRAFTER:
                return None
            if self.source and self.source.pending:
                return None
            source, self.source, self._steps = self.source, None, 0
            if source and (small := source.load()):
                self.relative = Relative(small, self._runner.vocabulary)
            elif not self._runner.can_draft:
                return None
        return self.relative or OwnCopy(runner)

    def shrink_cache(self) -> None:
        if self.relative:
            self.relative.runner.shrink_cache()
