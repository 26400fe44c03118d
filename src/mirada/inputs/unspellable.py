"""The words and symbols that a vocabulary can't spell, which would be lost on the way into a model or out of it."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from mirada.errors import InputError
from mirada.inputs.tokenizer import Tokenizer
from mirada.inputs.wrapping import UNSPACED

Span = tuple[int, int]
JOINERS = "\u200d\ufe0f"  # inside an emoji


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """None if the vocabulary only lends the name to another special token, as GPT-2's does."""
    token = tokenizer.special.get("unk_token")
    return tokenizer.special_id("unk_token") if list(tokenizer.special.values()).count(token or "") == 1 else None


def unspellable(tokenizer: Tokenizer, text: str, target: bool = False) -> list[Span]:
    """`target` is for a text that a decoder should write."""
    unknown = unknown_id(tokenizer)
    changed = {each for each in set(text) if not each.isascii() and _is_changed(tokenizer, each)}

    def is_lost(part: str) -> bool:
        encode = tokenizer.encode_target if target else tokenizer.encode
        return not changed.isdisjoint(part) or (unknown is not None and unknown in encode(part))

    if not is_lost(text):
        return []
    words = _words(text)
    lost = set(filter(is_lost, {text[start:end] for start, end in words}))
    spans: list[Span] = []
    for start, end in words:
        touches = bool(spans) and spans[-1][1] == start
        if touches and (text[start:end] in lost or text[start] in JOINERS):
            spans[-1] = spans[-1][0], end
        elif text[start:end] in lost:
            spans.append((start, end))
    return spans


def check_spelling(tokenizer: Tokenizer, text: str, model: str, advice: str, target: bool = False) -> None:
    if spans := unspellable(tokenizer, text, target):
        words = list(dict.fromkeys(repr(text[start:end][:40]) for start, end in spans))
        raise InputError(f"The vocabulary of {model} can't spell {', '.join(words[:5])}; {advice}")


def with_gaps(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of what a model wrote. Where it had no token for a character, its <unk> stays in view."""
    if tokenizer.special_ids.isdisjoint(ids) or (unknown := unknown_id(tokenizer)) not in ids:
        return tokenizer.decode(ids)
    shown = [token for token in ids if token == unknown or token not in tokenizer.special_ids]
    return tokenizer.decode(shown, special_tokens=True)


def _is_changed(tokenizer: Tokenizer, character: str) -> bool:
    """Tokenizers drop some characters without a trace, and normalise 10⁶ to 106."""
    kind = unicodedata.category(character)
    if kind[0] in "ZM" or kind in ("Cc", "Cf"):
        return False
    ids = tokenizer.encode(character, special_tokens=False)
    if kind in ("No", "Sm", "So") and unicodedata.normalize("NFKC", character) != character:
        return character not in tokenizer.backend.decode(ids)
    return not ids


def _words(text: str) -> list[Span]:
    """Runs of letters and digits. A symbol is a word by itself, as is a letter of a script that has no spaces."""

    def kind(place: int) -> int:
        character = text[place]
        joins = unicodedata.category(character)[0] in "LMN" and character not in JOINERS
        return -1 if joins and not re.match(f"[{UNSPACED}]", character) else place

    runs = (list(places) for _, places in groupby(range(len(text)), kind))
    return [(run[0], run[-1] + 1) for run in runs if not text[run[0]].isspace()]
