"""How likely the model finds a text, or each next token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mirada.decoding import Feed
from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.ops.cpu import select
from mirada.runtime.state import State
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import prompt_ids
from mirada.tasks.results import Label

SCORED_ROWS = 192  # logits held at a time
MAX_WINDOW = 8192  # attention's cost grows with the square of the window, and perplexity hardly gains past here


@contextmanager
def _sequence(model: Loaded) -> Iterator[State]:
    state = model.engine.start()
    try:
        yield state
    finally:
        state.release()


def logits(model: Loaded, ids: Any) -> np.ndarray:
    ids = prompt_ids(model, ids)
    vocabulary = model.engine.vocabulary
    require_memory(4 * len(ids) * vocabulary, f"An array of logits for {len(ids):,} tokens", "use a shorter text")
    result = np.empty((len(ids), vocabulary), np.float32)
    with _sequence(model) as state:
        for start in range(0, len(ids), SCORED_ROWS):
            tokens = ids[start : start + SCORED_ROWS]
            result[start : start + len(tokens)] = model.engine.step([Feed(state, tokens, len(tokens))])
    return result


def next_tokens(model: Loaded, prompt: Any, top: int) -> list[Label]:
    if not isinstance(top, int) or top < 1:
        raise InputError(f"top must be a whole number, 1 or more, not {top!r}")
    ids = prompt_ids(model, prompt)
    with _sequence(model) as state:
        (scores,) = model.engine.step([Feed(state, ids)])
    normaliser, tokens = select.log_sum_exp(scores), select.best(scores, min(top, len(scores)))
    return [Label(model.tokenizer.piece(token), float(np.exp(scores[token] - normaliser))) for token in tokens.tolist()]


def perplexity(model: Loaded, text: Any) -> float:
    """e to the mean negative log-probability of every token but the first.

    A text that is longer than the context is read in windows that overlap by half, and each token is scored once.
    """
    ids = model.checked_ids(model.tokenizer.encode(text) if isinstance(text, str) else text)
    if len(ids) < 2:
        raise InputError(f"Perplexity needs at least 2 tokens, and the text has {len(ids)}")
    window = max(2, min(model.context, MAX_WINDOW))
    total, scored = 0.0, 1
    while scored < len(ids):
        start = 0 if scored == 1 else scored - window // 2
        end = min(start + window, len(ids))
        total += _log_probability(model, ids[start:end], scored - start)
        scored = end
    return float(np.exp(-total / (len(ids) - 1)))


def _log_probability(model: Loaded, ids: np.ndarray, first: int) -> float:
    """Of ids[first:], given those before."""
    total = 0.0
    with _sequence(model) as state:
        for start in range(first, len(ids), SCORED_ROWS):
            targets = ids[start : start + SCORED_ROWS]
            rows = model.engine.step([Feed(state, ids[state.length : start + len(targets) - 1], len(targets))])
            total += sum(
                float(row[target]) - select.log_sum_exp(row) for row, target in zip(rows, targets, strict=True)
            )
    return total
