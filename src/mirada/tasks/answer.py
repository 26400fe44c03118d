"""Answering a question from a text: by finding the span, or by having a generative model write it."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.inputs.tokenizer import checked_text
from mirada.kernels import select
from mirada.tasks import generate, rewrite, stand_ins
from mirada.tasks.encoding import TEXTS_AT_ONCE, TokenLogits, softmax, token_logits
from mirada.tasks.failures import all_or_raise, first_error
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import checked_top
from mirada.tasks.results import Answer, Generation
from mirada.tasks.words import Word, words_of

WINDOW = 384  # what SQuAD models are trained on
LONGEST_ANSWER = 30  # tokens
T5_REQUEST = "question: {0} context: {1}"
CHAT_REQUEST = "{1}\n\nAnswer from the text above, in a few words: {0}"


def answer(
    model: LoadedModel, pairs: list[tuple[Any, Any]], top: int, options: Mapping[str, Any]
) -> list[list[Answer]]:
    top = checked_top(top)
    if not all(checked_text(question).strip() for question, _ in pairs):
        raise InputError("The question is empty")
    if "span" not in model.heads:
        return _written(model, pairs, top, options)
    if options:
        raise InputError(f"{model.name} finds its answers in the text, so it has no option {next(iter(options))}")
    found = []
    for start in range(0, len(pairs), TEXTS_AT_ONCE):
        questions, contexts = map(list, zip(*pairs[start : start + TEXTS_AT_ONCE], strict=True))
        limit, asked = min(model.context, WINDOW), model.tokenizer.encode_many(questions)
        for ids in asked:
            model.check_length(len(ids), "The question", limit * 2 // 3)
        pieces = [model.tokenizer.split(context) for context in contexts]
        texts: list[Any] = [(ids, each.ids) for ids, each in zip(asked, pieces, strict=True)]
        for context, each, logits in zip(
            contexts, pieces, token_logits(model, model.heads["span"], texts, limit), strict=True
        ):
            found.append(_best_spans(context, words_of(context, each), logits, top))
    return found


def _best_spans(context: str, words: list[Word], logits: TokenLogits, top: int) -> list[Answer]:
    """A span's score is P(start) × P(end), over the whole text. Spans are widened to whole words.

    A model says that a window has no answer by pointing at its first token (Devlin et al. 2019). There is none in the
    text if every window prefers that to the best span.
    """
    if not words:
        return []
    word_of = np.full(len(logits.tokens), -1)
    for number, word in enumerate(words):
        word_of[word.first : word.last + 1] = number
    null = logits.firsts[logits.firsts.sum(-1).argmin()]
    starts, ends = np.where(word_of >= 0, softmax(np.vstack([null, logits.tokens]).T)[:, 1:], -1)
    padded = np.pad(ends, (0, LONGEST_ANSWER - 1), constant_values=-1)
    ends_after = np.lib.stride_tricks.sliding_window_view(padded, LONGEST_ANSWER)
    table = starts[:, None] * ends_after  # [first token, length], the only array of that size in a long text
    table[starts < 0] = table[ends_after < 0] = -np.inf
    scores = table.ravel()
    first, length = divmod(int(scores.argmax()), LONGEST_ANSWER)
    if null.sum() > logits.tokens[first, 0] + logits.tokens[first + length, 1]:
        return []
    spans: dict[tuple[int, int], float] = {}
    for place in select.best(scores, min(len(scores), 10 + 8 * top)).tolist():
        first, length = divmod(place, LONGEST_ANSWER)
        spans.setdefault((words[word_of[first]].start, words[word_of[first + length]].end), float(scores[place]))
    return [Answer(context[start:end], start, end, score) for (start, end), score in spans.items()][:top]


def _written(
    model: LoadedModel, pairs: list[tuple[Any, Any]], top: int, options: Mapping[str, Any]
) -> list[list[Answer]]:
    """Each part of a long text gives an answer, scored by the geometric mean of its tokens' probabilities."""
    form, defaults = T5_REQUEST if model.has_source else CHAT_REQUEST, {"max_new_tokens": 64}
    prompts, counts = [], []
    for question, context in pairs:
        parts = rewrite.parts(model, context, rewrite.room(model, form.format(question, "")))
        prompts += [form.format(question, context[start:end]) for start, end in parts]
        counts.append(len(parts))
    written = iter(stand_ins.write_freely(model, prompts, options, defaults))
    averaged = generate.resolve(model, options, defaults).num_beams > 1  # a beam's score is per token already
    found: list[Any] = []
    for (_, context), count in zip(pairs, counts, strict=True):
        some: list[Any] = list(itertools.islice(written, count))
        if error := first_error(some):
            found.append(error)
            continue
        results = (each for best in some for each in (best, *best.alternatives))
        answers: dict[str, Answer] = {}
        for each in sorted((_located(result, context, averaged) for result in results), key=lambda each: -each.score):
            answers.setdefault(each.text, each)
        found.append([each for each in answers.values() if each.text][:top])
    return all_or_raise(found)


def _located(result: Generation, context: str, averaged: bool) -> Answer:
    score = math.exp(result.score / (1 if averaged else max(1, len(result.token_ids))))
    quoted = result.text.strip().rstrip(".")
    if (start := context.find(quoted)) < 0:
        return Answer(result.text.strip(), None, None, score)
    return Answer(quoted, start, start + len(quoted), score)
