"""How likely the model finds a text, or each next token."""

from typing import Any

import numpy as np

from mirada.engine.scoring import score
from mirada.errors import InputError
from mirada.kernels import select
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import checked_top, prompt_ids
from mirada.tasks.results import Label

MAX_WINDOW = 8192  # attention's cost grows with the square of the window, and perplexity hardly gains past here


def next_tokens(model: LoadedModel, prompt: Any, top: int) -> list[Label]:
    ids, top, found = prompt_ids(model, prompt), checked_top(top), list[Any]()
    source, ids = (ids, model.decoder_start) if model.has_source else (None, ids)
    score(model.scheduler, ids, len(ids) - 1, lambda _, rows, shifts: found.extend([rows[0], shifts.item()]), source)
    logits, normaliser = found
    tokens = select.best(logits, min(top, len(logits))).tolist()
    return [Label(model.tokenizer.piece(token), float(np.exp(logits[token] - normaliser))) for token in tokens]


def perplexity(model: LoadedModel, text: Any) -> float:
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


def _log_probability(model: LoadedModel, ids: np.ndarray, first: int) -> float:
    """Of ids[first:], given those before."""
    sums: list[float] = []

    def add(position: int, logits: np.ndarray, normalisers: np.ndarray) -> None:
        targets = ids[position + 1 :][: len(logits)]
        sums.append((logits[range(len(logits)), targets] - normalisers).sum())

    score(model.scheduler, ids[:-1], first - 1, add)
    return sum(sums)
