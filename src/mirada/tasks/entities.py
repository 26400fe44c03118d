"""Named entities: each word takes its first token's tag, and runs of tags become spans."""

import itertools
import statistics
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mirada.inputs import languages
from mirada.inputs.tokenizer import Pieces
from mirada.tasks.encoding import TEXTS_AT_ONCE, softmax, token_logits
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Entity
from mirada.tasks.words import APOSTROPHES, Word, is_linked, is_punctuation, is_trailing, words_of

SETTING, FORMAT = "mirada_entities", 1  # in config.json
WINDOW, LONGEST_SENTENCE = 64, 128  # tokens. Taggers learn from sentences, and do far worse on a page at once.
SHORTEST_WINDOW = 8


class Habits(NamedTuple):
    """What a model is used to. `train entities` records it."""

    window: int
    sentence: int  # the most of one that is read at once
    split_words: bool  # its entities may start or end inside a word, as Vic does in "Vic-based"

    @classmethod
    def of(cls, model: LoadedModel) -> "Habits":
        stored = model.checkpoint.config.section(SETTING)
        stored.only(mirada_format=FORMAT)
        window, sentence = (
            min(stored.size("window", n, least=SHORTEST_WINDOW), model.context) for n in (WINDOW, LONGEST_SENTENCE)
        )
        return cls(window, sentence, stored.flag("split_words", False))


class Tagged(NamedTuple):
    word: Word
    place: str  # in its entity: Begin, Inside, End or Last, Single or Unit
    kind: str  # none outside entities
    score: float = 1.0


def entities(model: LoadedModel, texts: list[Any]) -> list[list[Entity]]:
    tags, habits = [parse_tag(label) for label in model.labels], Habits.of(model)
    found = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        some = texts[start : start + TEXTS_AT_ONCE]
        pieces = [model.tokenizer.split(text) for text in some]
        for text, each, logits in zip(some, pieces, _logits(model, some, pieces, habits), strict=True):
            words = words_of(text, each)
            chances = softmax(logits[[word.first for word in words]])
            best = zip(words, chances.argmax(-1).tolist(), chances.max(-1).tolist(), strict=True)
            tagged = [Tagged(word, tags[tag][0], tags[tag][1], score) for word, tag, score in best]
            found.append(spans(text, tagged, habits.split_words))
    return found


def _logits(model: LoadedModel, texts: list[str], pieces: list[Pieces], habits: Habits) -> list[np.ndarray]:
    """A text longer than a window is read by windows and by sentences, and the two readings are averaged.

    Each makes up for the other: a window mixes unrelated sentences, and a sentence may have been cut in a name.
    """

    def read(parts: list[list[int]], limit: int) -> list[np.ndarray]:
        found = token_logits(model, model.heads["tokens"], [(None, ids) for ids in parts], limit)
        return [each.tokens for each in found]

    logits = read([each.ids for each in pieces], habits.window)
    for number, (text, (ids, offsets, _)) in enumerate(zip(texts, pieces, strict=True)):
        if len(ids) + model.tokenizer.overhead(pair=False) > habits.window:
            ends = [end for _, end in offsets]
            cuts = sorted({0, len(ids), *(bisect_left(ends, at + 1) for at, _ in languages.sentences(text, "en"))})
            logits[number] += np.concatenate(read([ids[a:b] for a, b in itertools.pairwise(cuts)], habits.sentence))
            logits[number] /= 2
    return logits


def parse_tag(label: str) -> tuple[str, str]:
    if label[:1] in "BIELSU" and label[1:2] in ("-", "_"):
        return label[0], label[2:]
    return "I", "" if label == "O" else label


def spans(text: str, words: list[Tagged], split_words: bool) -> list[Entity]:
    runs: list[list[Tagged]] = []
    open_kind = ""
    for each in words if split_words else _settled(text, _compounds(text, words)):
        if each.kind:
            if each.kind != open_kind or each.place in "BSU":
                runs.append([])
            runs[-1].append(each)
        open_kind = each.kind if each.place in "BI" else ""
    found = []
    for run in runs:
        start, end = run[0].word.start, run[-1].word.end
        if split_words or not all(map(is_punctuation, text[start:end])):
            found.append(Entity(text[start:end], run[0].kind, start, end, statistics.fmean(x.score for x in run)))
    return found


def _compounds(text: str, parts: list[Tagged]) -> list[Tagged]:
    """Collomb-Patton and U.S. are one word each in the data that taggers learn from, so only their first tags count."""
    words: list[Tagged] = []
    for part in parts:
        at = part.word.start
        if not (words and words[-1].word.end == at and is_linked(text, at)):
            words.append(part)
            continue
        first = words[-1]
        prefix = not first.kind and (text[first.word.start].islower() or text[at - 1] in APOSTROPHES)
        if prefix and text[at].isupper():  # as in ex-Milan and d'Espanya
            words.append(part)
            continue
        # A model that tags every part says only at the last one whether the entity ends.
        place = first.place
        if part.kind == first.kind and part.place in "EL":
            place = "S" if first.place in "BSU" else "E"
        words[-1] = first._replace(word=first.word._replace(end=part.word.end, last=part.word.last), place=place)
    return words


def _settled(text: str, words: list[Tagged]) -> Iterator[Tagged]:
    """Punctuation that trails a word may continue its entity, but starts none. An initial's full stop cuts none."""
    before = None
    for each in words:
        if before and is_trailing(text, each.word.start):
            stop = text[each.word.start] == "."
            if each.kind == before.kind and before.place in "BI" and (stop or each.place in "IEL"):
                each = each._replace(place=each.place if each.place in "EL" else "I")
            elif stop and before.word.end - before.word.start == 1:
                continue
            else:
                each = each._replace(kind="")
        yield (before := each)
