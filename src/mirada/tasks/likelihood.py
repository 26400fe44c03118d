"""How likely the model finds a text, or each next token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mirada.decoding import Feed
from mirada.errors import InputError
from mirada.ops.cpu import select
from mirada.runtime.state import State
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import checked_top, prompt_ids
from mirada.tasks.results import Label

SCORED_ROWS = 192  # logits held at a time
MAX_WINDOW = 8192  # attention's cost grows with the square of the window, and perplexity hardly gains past here


@contextmanager
def sequence(model: Loaded, source: np.ndarray | None = None) -> Iterator[State]:
    state = model.engine.start(source)
    try:
        yield state
    finally:
        state.release()


def next_tokens(model: Loaded, prompt: Any, top: int) -> list[Label]:
    ids, top = prompt_ids(model, prompt), checked_top(top)
    with sequence(model, ids if model.has_source else None) as state:
        (scores,) = model.engine.step([Feed(state, model.decoder_start if model.has_source else ids)])
    normaliser, tokens = select.log_sum_exp(scores), select.best(scores, min(top, len(scores))).tolist()
    return [Label(model.tokenizer.piece(token), float(np.exp(scores[token] - normaliser))) for token in tokens]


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
    with sequence(model) as state:
        for start in range(first, len(ids), SCORED_ROWS):
            targets = ids[start : start + SCORED_ROWS]
            rows = model.engine.step([Feed(state, ids[state.length : start + len(targets) - 1], len(targets))])
            total += (rows[range(len(rows)), targets] - select.log_sum_exps(rows, model.engine.threads)).sum()
    return total
