"""Carrying words through a model unchanged: it reads a stand-in for each, which is swapped back in what it writes."""

import itertools
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mirada.errors import InputError
from mirada.inputs.unspellable import Span, unknown_id, unspellable, with_gaps
from mirada.tasks import rewrite
from mirada.tasks.failures import attempted
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Generation

FORMS = ("X{}", "_{}_", "730{}")  # models copy these. One that a model garbles in a sentence gives way to the next
FEW_LETTERS = 3


def lost_words(model: LoadedModel, text: str) -> list[Span]:
    """Those that need a stand-in. Text in a language that the model can't spell is refused."""
    spans = unspellable(model.tokenizer, text)
    words = [text[start:end] for start, end in spans]
    # A few names may well fill a sentence, as may one borrowed word. They don't make it another language.
    common = [word for word in words if _is_latin(word) and word.islower()]
    foreign = [word for word in words if not _is_latin(word)] + common * (len(common) > 1)
    if (lost := _letters("".join(foreign))) > FEW_LETTERS and lost > _letters(text) / 3:
        raise InputError(f"The vocabulary of {model.name} can't spell much of {text.strip()[:60]!r}")
    return spans


def _is_latin(word: str) -> bool:
    return "LATIN" in unicodedata.name(word[0], "")


def _letters(text: str) -> int:
    return sum(map(str.isalpha, text))


def stand_ins(model: LoadedModel, words: list[str], text: str, form: str) -> list[str] | None:
    """One for each word, and none that the text has already. None if the model can't spell them either."""
    numbered = (name for name in map(form.format, itertools.count(1)) if name not in text)
    chosen: dict[str, None] = {}
    for word in words:
        # Without its accents, a name is still a name to the model.
        bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
        natural = form == FORMS[0] and bare.isascii() and bare.isalpha() and len(bare) > FEW_LETTERS
        chosen[bare if natural and bare not in text and bare not in chosen else next(numbered)] = None
    return None if unspellable(model.tokenizer, " ".join(chosen)) else list(chosen)


def pattern(names: list[str]) -> re.Pattern[str]:
    """Finds stand-ins in a text, as its one group."""
    ends = (re.escape(name) + ("(?![a-z])" if name[-1].isalpha() else r"(?!\d)" * name[-1].isdigit()) for name in names)
    return re.compile(f"({'|'.join(sorted(ends, key=len, reverse=True)) or '(?!)'})")


def invents(text: str, prompt: str) -> bool:
    """Whether a model has made up a stand-in, by counting on from those that it read."""
    shapes = "|".join(form.format(r"\d+") for form in FORMS if form.format(1) in prompt)
    return bool(shapes) and any(found not in prompt for found in re.findall(rf"\b(?:{shapes})\b", text))


def masked(model: LoadedModel, text: str) -> tuple[str, dict[str, str]]:
    """The text with a stand-in for each word that the model can't spell, and the word that each stands for."""
    if not (spans := lost_words(model, text)):
        return text, {}
    words = list(dict.fromkeys(text[start:end] for start, end in spans))
    names = next(filter(None, (stand_ins(model, words, text, form) for form in FORMS)), None)
    if names is None:
        raise InputError(f"The vocabulary of {model.name} can't spell {words[0][:40]!r}")
    name_of = dict(zip(words, names, strict=True))
    return swapped(text, spans, name_of), dict(zip(names, words, strict=True))


def swapped(text: str, spans: list[Span], name_of: Mapping[str, str]) -> str:
    """Each stand-in is a word by itself, or the model would take it for part of its neighbour."""
    pieces, at = [], 0
    for start, end in spans:
        before, after = (" " * neighbour.isalnum() for neighbour in (text[start - 1 : start], text[end : end + 1]))
        pieces += [text[at:start], before, name_of[text[start:end]], after]
        at = end
    return "".join(pieces) + text[at:]


def spelt(model: LoadedModel, result: Generation) -> list[Generation]:
    """A result and its alternatives, less those in which the model left a gap for what it can't spell."""
    unknown = unknown_id(model.tokenizer)
    if unknown in result.token_ids:
        shown = with_gaps(model.tokenizer, result.token_ids).split()
        word = next((word for word in shown if model.tokenizer.special["unk_token"] in word), "")
        raise InputError(f"{model.name} wrote {word[:40]!r}, as its vocabulary lacks a character; name another model")
    return [each for each in (result, *result.alternatives) if unknown not in each.token_ids]


def with_texts(results: list[Generation], texts: list[str | None]) -> Generation:
    """The first result, with the others as its alternatives. Those with no text are left out."""
    first, *others = (
        replace(result, text=text, full_text=text, alternatives=[])
        for result, text in zip(results, texts, strict=True)
        if text is not None
    )
    return replace(first, alternatives=others)


def write_freely(
    model: LoadedModel, prompts: list[str], asked: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[Generation | InputError]:
    """As `rewrite.write`, for summaries and answers, which may quote a word any number of times. Each fails alone."""
    plans = [attempted(masked, model, prompt) for prompt in prompts]
    readable = [plan[0] for plan in plans if not isinstance(plan, InputError)]
    written = iter(rewrite.write(model, readable, asked, defaults))
    return [
        plan if isinstance(plan, InputError) else attempted(_unmasked, model, next(written), prompt, *plan)
        for prompt, plan in zip(prompts, plans, strict=True)
    ]


def _unmasked(model: LoadedModel, result: Generation, prompt: str, read: str, word_of: Mapping[str, str]) -> Generation:
    if word_of and invents(result.text, read):
        raise InputError(f"{model.name} garbled a word that its vocabulary can't spell; name another model")
    results, found = spelt(model, result), pattern(list(word_of))
    return with_texts(results, [_swapped_back(found.split(each.text.strip()), word_of, prompt) for each in results])


def _swapped_back(pieces: list[str], word_of: Mapping[str, str], prompt: str) -> str:
    """`pieces` are text and stand-ins in turn. A symbol joins a neighbour that it touched in the prompt."""
    pieces[1::2] = (word_of[name] for name in pieces[1::2])
    for at in range(1, len(pieces), 2):
        pieces[at - 1], pieces[at + 1] = rejoined(pieces[at - 1], pieces[at], pieces[at + 1], prompt)
    return "".join(pieces)


def rejoined(before: str, word: str, after: str, source: str) -> tuple[str, str]:
    """The text on each side of a word, without the space that kept its stand-in apart: "±5", not "± 5"."""
    left, right = re.search(r"\w{1,20}(?= $)", before[-21:]), re.match(r" (\w+)", after)
    return (
        before[:-1] if left and left[0] + word in source and f"{left[0]} {word}" not in source else before,
        after[1:] if right and word + right[1] in source and f"{word} {right[1]}" not in source else after,
    )
