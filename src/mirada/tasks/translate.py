"""Translating, a sentence at a time, as translation models were trained. The space between sentences is kept."""

import re
from collections.abc import Mapping
from typing import Any

from mirada.errors import InputError
from mirada.inputs import languages
from mirada.tasks import rewrite
from mirada.tasks.loaded import Loaded
from mirada.tasks.results import Generation

LONGEST_SENTENCE = 128  # tokens; past this, models start to leave clauses out
THREE_LETTERS = {"en": "eng", "es": "spa", "ca": "cat", "fr": "fra", "de": "deu", "it": "ita", "pt": "por", "gl": "glg"}


def translate(model: Loaded, texts: list[Any], source: Any, target: Any, asked: Mapping[str, Any]) -> list[Generation]:
    source, target = (None if language is None else languages.code(language) for language in (source, target))
    source, prefix, defaults = instruction(model, source, target)
    most = min(LONGEST_SENTENCE, rewrite.room(model, prefix))
    spans = [_worded_sentences(model, text, most, source or "en") for text in texts]
    prompts = [prefix + text[start:end] for text, some in zip(texts, spans, strict=True) for start, end in some]
    written = iter(rewrite.write(model, prompts, asked, defaults))
    return [
        rewrite.joined([next(written) for _ in some], _gaps(text, some))
        for text, some in zip(texts, spans, strict=True)
    ]


def _worded_sentences(model: Loaded, text: Any, most: int, language: str) -> list[rewrite.Span]:
    """Given a number or a rule of dashes, a model makes up a sentence, so those stay as they are."""
    spans = (span for span, _ in rewrite.fitting_sentences(model, text, most, language))
    return [(start, end) for start, end in spans if any(map(str.isalpha, text[start:end]))]


def known_pairs(model: Loaded) -> dict[tuple[str, str], dict[str, Any]]:
    matches = (
        (re.fullmatch(r"translation_(\w+)_to_(\w+)", task), value) for task, value in model.task_settings.items()
    )
    return {(match[1], match[2]): settings for match, settings in matches if match}


def instruction(model: Loaded, source: str | None, target: str | None) -> tuple[str | None, str, dict[str, Any]]:
    """The source language as far as it is known, what goes before each sentence, and the decoding defaults."""
    if not model.has_source:
        if target is None:
            raise InputError("Say which language to translate into, with target")
        origin = f" from {languages.name(source)}" if source else ""
        request = f"Translate this{origin} into {languages.name(target)}. Reply with only the translation.\n\n"
        return source, request, {"max_new_tokens": 3 * LONGEST_SENTENCE}
    if pairs := known_pairs(model):
        fitting = [pair for pair in pairs if source in (None, pair[0]) and target in (None, pair[1])]
        if len(fitting) != 1:
            raise InputError(
                f"{model.name} translates {', '.join(map(' to '.join, pairs))}; set source and target to one"
            )
        return fitting[0][0], str(pairs[fitting[0]].get("prefix", "")), pairs[fitting[0]]
    return _marian_instruction(model, source, target)


def _marian_instruction(
    model: Loaded, source: str | None, target: str | None
) -> tuple[str | None, str, dict[str, Any]]:
    settings = model.checkpoint.settings("tokenizer_config.json")
    reads, writes = (str(settings.get(side) or "") for side in ("source_lang", "target_lang"))
    if marks := [token for token in model.tokenizer.backend.get_vocab() if re.fullmatch(r">>\w+<<", token)]:
        for mark in (f">>{target}<<", f">>{THREE_LETTERS.get(target or '')}<<"):
            if mark in marks:
                return source, mark + " ", {}
        if len(marks) > 1:
            raise InputError(f"Set target to one that {model.name} writes: {', '.join(sorted(m[2:-2] for m in marks))}")
    for wanted, known in ((source, reads), (target, writes)):
        single = len(known) == 2 or known in THREE_LETTERS.values()  # as opposed to a group, such as ROMANCE
        if wanted and single and known not in (wanted, THREE_LETTERS.get(wanted)):
            raise InputError(
                f"{model.name} translates {reads} to {writes}, not {source or reads} to {target or writes}"
            )
    return source or reads[:2] or None, "", {}


def _gaps(text: str, spans: list[rewrite.Span]) -> list[str]:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    # Sentences may touch in the source's script, and must not in the target's.
    return [gap or (" " if 0 < number < len(spans) else "") for number, gap in enumerate(gaps)]
