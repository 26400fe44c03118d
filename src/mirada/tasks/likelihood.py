"""How likely the model finds a text, or each next token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mirada.decoding import Feed
from mirada.decoding.search import normalisers
from mirada.errors import InputError
from mirada.ops.cpu import select
from mirada.runtime import blockwise
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import checked_top, prompt_ids
from mirada.tasks.results import Label

SCORED_ROWS = 192  # logits held at a time
MAX_WINDOW = 8192  # attention's cost grows with the square of the window, and perplexity hardly gains past here


def logits_from(model: Loaded, ids: np.ndarray, first: int, source: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Of position `first` and all later ones, at most SCORED_ROWS at a time."""
    engine = model.engine
    if blockwise.suits(engine, len(ids)):
        hidden = blockwise.hidden_states(engine, ids, first)
        for start in range(0, len(hidden), SCORED_ROWS):
            yield engine.apply(model.network.head, hidden[start : start + SCORED_ROWS])
        return
    state = engine.start(source)
    try:
        for start in range(first, len(ids), SCORED_ROWS):
            end = min(start + SCORED_ROWS, len(ids))
            yield engine.step([Feed(state, ids[state.length : end], end - start)])
    finally:
        state.release()


def next_tokens(model: Loaded, prompt: Any, top: int) -> list[Label]:
    ids, top = prompt_ids(model, prompt), checked_top(top)
    source, ids = (ids, model.decoder_start) if model.has_source else (None, ids)
    ((scores,),) = logits_from(model, ids, len(ids) - 1, source)
    normaliser, tokens = normalisers(scores[None], 1).item(), select.best(scores, min(top, len(scores))).tolist()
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
    for rows in logits_from(model, ids[:-1], first - 1):
        targets, first = ids[first : first + len(rows)], first + len(rows)
        total += (rows[range(len(rows)), targets] - normalisers(rows, model.engine.threads)).sum()
    return total
