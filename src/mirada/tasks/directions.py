"""How a model is told which language to translate into. A language that it can't be told is refused."""

import re
from collections.abc import Mapping
from functools import cache
from textwrap import shorten
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from mirada.errors import InputError
from mirada.inputs import languages
from mirada.inputs.language_codes import LanguageCodes
from mirada.inputs.languages import Variety
from mirada.inputs.tokenizer import Tokenizer
from mirada.tasks.loaded import LoadedModel

CHAT_REPLY_TOKENS = 384
SCRIPTS = {"Hant": "Traditional characters", "Latn": "Latin script", "Cyrl": "Cyrillic script"}
OWN_STANDARD = ("pt", "BR")  # written differently enough that the language's general form won't do
USUAL_TAGS = {"no": "nob", "zh": "cmn"}  # opus-mt's data is under these, not under nor and zho

_tags: "WeakKeyDictionary[Tokenizer, list[str]]" = WeakKeyDictionary()


class Direction(NamedTuple):
    source: str | None  # as far as it is known
    prefix: str  # goes before each sentence
    defaults: dict[str, Any]  # for decoding
    forced: Mapping[str, int] = {}  # the decoding option that names the target, for a model with language codes


def known_pairs(model: LoadedModel) -> dict[tuple[str, str], dict[str, Any]]:
    matches = (
        (re.fullmatch(r"translation_(\w+)_to_(\w+)", task), value) for task, value in model.task_settings.items()
    )
    return {(match[1], match[2]): settings for match, settings in matches if match}


def marian_languages(model: LoadedModel) -> tuple[str, str]:
    """What a Marian tokenizer says that it reads and writes: a language, a group of them, or nothing."""
    settings = model.checkpoint.settings("tokenizer_config.json")
    return str(settings.get("source_lang") or ""), str(settings.get("target_lang") or "")


def target_tags(model: LoadedModel) -> list[str]:
    """Of a Marian model that writes several languages: "ara" for the token >>ara<<."""
    if model.tokenizer not in _tags:
        tokens = model.tokenizer.backend.get_vocab()
        _tags[model.tokenizer] = sorted(token[2:-2] for token in tokens if re.fullmatch(r">>\w+<<", token))
    return _tags[model.tokenizer]


def needs_source(model: LoadedModel) -> bool:
    """Whether it must be told each text's language. One that was fine-tuned on a pair names both in its settings."""
    return bool(codes := model.language_codes) and not (codes and codes.source and (codes.target or model.forced_code))


def language_code(model: LoadedModel, codes: LanguageCodes, language: str, side: str) -> str:
    """The model's code for a language, or for its name of one."""
    if exact := next((code for code in codes.ids if language in (code, codes.name(code))), None):
        return exact
    wanted = languages.variety(language)
    # mBART's regions say nothing: en_XX, ar_AR.
    tags = {re.sub(r"_[A-Z]{2}$", "", codes.name(code)): code for code in codes.ids}
    fitting = [tag for tag in tags if _writes(tag, wanted)]
    if side == "source" and not fitting:
        fitting = [tag for tag in tags if _is(tag, wanted.language)]
    if not fitting:
        known = " ".join(sorted(map(codes.name, codes.ids)))
        raise InputError(
            f"{model.name} has no {side} language {wanted}; it has {shorten(known, 500, placeholder=' …')}"
        )
    return tags[max(fitting, key=lambda tag: _fit(tag, wanted))]


def check_target(name: str, tags: list[str], target: str) -> None:
    """For a default model whose languages are known before it is downloaded."""
    wanted = languages.variety(target)
    if not any(_writes(tag, wanted) for tag in tags):
        advice = f"name another model, or set target to {wanted.language}"
        raise InputError(f"{name}, the default for these languages, can't be told to write {wanted}; {advice}")


def _coded_direction(model: LoadedModel, codes: LanguageCodes, source: str | None, target: str | None) -> Direction:
    reads = language_code(model, codes, source, "source") if source else codes.usual
    language, own = _language(codes.name(reads)), model.forced_code or codes.target
    if target is None and not own and language == "en":
        raise InputError("The text is in English; say which language to translate it into, with target")
    writes = own if target is None and own else language_code(model, codes, target or "en", "target")
    if model.forced_code not in (None, writes):
        raise InputError(f"{model.name} was made to write {codes.name(own or '')}, not {target}")
    return Direction(language, f"{reads} ", {}, codes.first_token(writes))


def direction(model: LoadedModel, source: str | None, target: str | None) -> Direction:
    if model.language_codes:  # all that descend from mBART-25 list English to Romanian, so their pairs say nothing
        return _coded_direction(model, model.language_codes, source, target)
    source = None if source is None else languages.code(source)
    wanted = None if target is None else languages.variety(target)
    if not model.has_source:
        return _request(source, wanted)
    if not (pairs := known_pairs(model)):
        return _marian_direction(model, source, wanted)
    fitting = [
        pair for pair in pairs if (not source or _is(pair[0], source)) and (not wanted or _writes(pair[1], wanted))
    ]
    if len(fitting) != 1:
        raise InputError(f"{model.name} translates {', '.join(map(' to '.join, pairs))}; set source and target to one")
    return Direction(_language(fitting[0][0]), str(pairs[fitting[0]].get("prefix", "")), pairs[fitting[0]])


def _request(source: str | None, wanted: Variety | None) -> Direction:
    if wanted is None:
        raise InputError("Say which language to translate into, with target")
    details = [SCRIPTS.get(wanted.script or "", wanted.script), wanted.region and f"as written in {wanted.region}"]
    into = languages.name(wanted.language) + f" ({', '.join(filter(None, details))})" * any(details)
    origin = f" from {languages.name(source)}" if source else ""
    request = f"Translate this{origin} into {into}. Reply with only the translation.\n\n"
    return Direction(source, request, {"max_new_tokens": CHAT_REPLY_TOKENS})


def _marian_direction(model: LoadedModel, source: str | None, wanted: Variety | None) -> Direction:
    (reads, writes), tags = marian_languages(model), target_tags(model)
    refusal = InputError(f"{model.name} translates {reads} to {writes}, not {source or reads} to {wanted or writes}")
    only_source = language if len(language := _language(reads) or "") == 2 else None  # not a group, such as zlw
    if source and only_source and source != only_source:
        raise refusal
    source, written = source or only_source, wanted or _parsed(writes)
    if written and (fitting := [tag for tag in tags if _writes(tag, written)]):
        return Direction(source, f">>{max(fitting, key=lambda tag: _fit(tag, written))}<< ", {})
    if (wanted is None and len(tags) <= 1) or (written and len(written.language) == 2 and _writes(writes, written)):
        return Direction(source, "", {})
    if tags:
        raise InputError(f"Set target to one that {model.name} writes: {', '.join(tags)}")
    if not writes:
        raise InputError(
            f"{model.name} doesn't say which language it writes, and can't be told to write {wanted}; "
            "leave target out, or name another model"
        )
    if wanted and not _writes(writes, wanted):
        raise refusal
    return Direction(source, "", {})


def _writes(tag: str, wanted: Variety) -> bool:
    """Whether text in the language with this tag is what was asked for."""
    offered = _parsed(tag)
    if offered is None or offered[:2] != wanted[:2]:
        return False
    if offered.region is None:
        return (wanted.language, wanted.region) != OWN_STANDARD
    return wanted.region in (None, offered.region) or wanted.script is not None


def _fit(tag: str, wanted: Variety) -> tuple[bool, ...]:
    """A vocabulary may hold several tags for one language, some of them hardly trained: mol beside ron."""
    from langcodes import Language

    first, *rest = tag.split("_")
    language = Language.get(wanted.language)
    usual = USUAL_TAGS.get(wanted.language) or (language.to_alpha3() if language.is_valid() else None)
    has_script = any(len(part) == 4 for part in rest)
    return languages.variety(tag).region == wanted.region, first in (wanted.language, usual), has_script


def _is(tag: str, language: str) -> bool:
    return _language(tag) == language


def _language(tag: str) -> str | None:
    return found.language if (found := _parsed(tag)) else None


@cache
def _parsed(tag: str) -> Variety | None:
    return Variety(tag) if tag in languages.NAMES else languages.parsed(tag)
