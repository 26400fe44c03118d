"""Named entities: each word takes its first token's tag, and runs of tags become spans."""

from typing import Any

import numpy as np

from mirada.tasks.loaded import Loaded
from mirada.tasks.reading import TEXTS_AT_ONCE, softmax, token_logits
from mirada.tasks.results import Entity
from mirada.tasks.words import Word, words_of


def entities(model: Loaded, texts: list[Any]) -> list[list[Entity]]:
    tags = [_parse(label) for label in model.labels]
    found = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        some = texts[start : start + TEXTS_AT_ONCE]
        pieces = [model.tokenizer.split(text) for text in some]
        logits = token_logits(model, model.heads["tokens"], [(None, each.ids) for each in pieces], model.context)
        for text, each, scores in zip(some, pieces, logits, strict=True):
            words = words_of(text, each)
            found.append(_spans(text, words, softmax(scores[[word.first for word in words]]), tags))
    return found


def _parse(label: str) -> tuple[str, str]:
    """The place in the span (Begin, Inside, End or Last, Single or Unit) and the kind. No kind means no entity."""
    if label[:1] in "BIELSU" and label[1:2] in ("-", "_"):
        return label[0], label[2:]
    return "I", "" if label == "O" else label


def _spans(text: str, words: list[Word], probabilities: np.ndarray, tags: list[tuple[str, str]]) -> list[Entity]:
    runs: list[tuple[str, list[Word], list[float]]] = []
    open_kind = ""
    for word, best, score in zip(words, probabilities.argmax(-1).tolist(), probabilities.max(-1).tolist(), strict=True):
        place, kind = tags[best]
        if kind:
            if kind != open_kind or place in "BSU":
                runs.append((kind, [], []))
            runs[-1][1].append(word)
            runs[-1][2].append(score)
        open_kind = kind if place in "BI" else ""
    return [
        Entity(text[run[0].start : run[-1].end], kind, run[0].start, run[-1].end, sum(scores) / len(scores))
        for kind, run, scores in runs
    ]
