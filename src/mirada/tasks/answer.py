"""Answering a question from a text: by finding the span, or by having a generative model write it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.ops.cpu import select
from mirada.tasks import rewrite
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import checked_top
from mirada.tasks.reading import TEXTS_AT_ONCE, softmax, token_logits
from mirada.tasks.results import Answer
from mirada.tasks.words import Word, words_of

WINDOW = 384  # what SQuAD models are trained on
LONGEST_ANSWER = 30  # tokens


def answer(model: Loaded, pairs: list[tuple[Any, Any]], top: int, options: Mapping[str, Any]) -> list[list[Answer]]:
    top = checked_top(top)
    if "span" not in model.heads:
        return _written(model, pairs, top, options)
    if options:
        raise InputError(f"{model.name} finds its answers in the text, so it has no option {next(iter(options))}")
    found = []
    for start in range(0, len(pairs), TEXTS_AT_ONCE):
        questions, contexts = map(list, zip(*pairs[start : start + TEXTS_AT_ONCE], strict=True))
        limit, asked = min(model.context, WINDOW), model.tokenizer.encode_many(questions)
        for ids in asked:
            if not ids:
                raise InputError("The question is empty")
            model.check_length(len(ids), "The question", limit * 2 // 3)
        pieces = [model.tokenizer.split(context) for context in contexts]
        texts: list[Any] = [(ids, each.ids) for ids, each in zip(asked, pieces, strict=True)]
        for context, each, logits in zip(
            contexts, pieces, token_logits(model, model.heads["span"], texts, limit), strict=True
        ):
            found.append(_best_spans(context, words_of(context, each), logits, top))
    return found


def _best_spans(context: str, words: list[Word], logits: np.ndarray, top: int) -> list[Answer]:
    """A span's score is P(start) × P(end), over the whole text. Spans are widened to whole words."""
    if not words:
        return []
    word_of = np.full(len(logits), -1)
    for number, word in enumerate(words):
        word_of[word.first : word.last + 1] = number
    starts, ends = np.where(word_of >= 0, softmax(logits.T), -1)
    ends_after = np.lib.stride_tricks.sliding_window_view(np.append(ends, [-1] * LONGEST_ANSWER), LONGEST_ANSWER)[:-1]
    scores = np.where((starts[:, None] >= 0) & (ends_after >= 0), starts[:, None] * ends_after, -np.inf).ravel()
    spans: dict[tuple[int, int], float] = {}
    for place in select.best(scores, min(len(scores), 10 + 8 * top)).tolist():
        first, length = divmod(place, LONGEST_ANSWER)
        spans.setdefault((words[word_of[first]].start, words[word_of[first + length]].end), float(scores[place]))
    return [Answer(context[start:end], start, end, score) for (start, end), score in spans.items()][:top]


def _written(model: Loaded, pairs: list[tuple[Any, Any]], top: int, options: Mapping[str, Any]) -> list[list[Answer]]:
    """Each part of a long text gives an answer, scored by the geometric mean of its tokens' probabilities."""
    form = (
        "question: {0} context: {1}" if model.has_source else "{1}\n\nAnswer from the text above, in a few words: {0}"
    )
    prompts, counts = [], []
    for question, context in pairs:
        parts = rewrite.parts(model, context, rewrite.room(model, form.format(question, "")))
        prompts += [form.format(question, context[start:end]) for start, end in parts]
        counts.append(len(parts))
    written = iter(rewrite.write(model, prompts, options, {"max_new_tokens": 64}))
    found = []
    for (_, context), count in zip(pairs, counts, strict=True):
        answers = {}
        for result in (each for _ in range(count) for best in [next(written)] for each in (best, *best.alternatives)):
            text, start = result.text.strip(), context.find(result.text.strip().rstrip("."))
            text = text.rstrip(".") if start >= 0 else text
            per_token = result.score / (1 if options.get("num_beams", 1) > 1 else max(1, len(result.token_ids)))
            if text:
                place = (start, start + len(text)) if start >= 0 else (None, None)
                answers[text] = Answer(text, place[0], place[1], math.exp(per_token))
        found.append(sorted(answers.values(), key=lambda each: -each.score)[:top])
    return found
