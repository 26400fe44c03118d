"""Scoring a pair in which one passage of a long text decides: a ranker's document, or the premise of an inference.

An average over the whole text would bury that passage under the rest.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from mirada.errors import InputError
from mirada.inputs.tokenizer import checked_text
from mirada.tasks.encoding import Window, overlapping, sequence_logits, windows
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.recipe import recipe_of

PAIRS_AT_ONCE = 256
PASSAGE = 128  # tokens. These models learn from short texts, and overlook much of a full window.


def passage_logits(
    model: LoadedModel, pairs: Iterable[tuple[str, str]], truncate: bool, prompt: str | None = None
) -> Iterator[np.ndarray]:
    """[passage, label] for each pair. A pair that fits the model is one passage."""
    recipe, pairs = recipe_of(model), iter(pairs)
    if recipe.message_format:
        raise InputError(f"{model.name} reads its pairs through a chat template, which Mirada doesn't implement")
    prompt = recipe.default_prompt if prompt is None else prompt
    while some := list(itertools.islice(pairs, PAIRS_AT_ONCE)):
        ids = iter(recipe.tokenizer.encode_many([text for a, b in some for text in (prompt + checked_text(a), b)]))
        groups = [_passages(model, next(ids), next(ids), recipe.limits[None], truncate) for _ in some]
        yield from by_input(sequence_logits(model, model.heads["sequence"], groups), groups)


def by_input(rows: np.ndarray, groups: list[list[Window]]) -> list[np.ndarray]:
    return np.split(rows, np.cumsum([len(group) for group in groups[:-1]], dtype=np.int64))


def _passages(model: LoadedModel, first: list[int], second: list[int], limit: int, truncate: bool) -> list[Window]:
    """They are parts of the longer text, and overlap by half, so that no border cuts the one that matters."""
    if len(whole := windows(model, first, second, limit, truncate)) == 1:
        return whole
    longer, room = max(first, second, key=len), min(PASSAGE, limit // 2)
    parts = (longer[start : start + room] for start, _, _ in overlapping(len(longer), room))
    pairs = ((part, second) if longer is first else (first, part) for part in parts)
    return [window for pair in pairs for window in windows(model, *pair, limit, truncate)]
