"""From tokens to whole words, with their places in the text."""

import re
import unicodedata
from typing import NamedTuple

from mirada.inputs.tokenizer import Pieces

APOSTROPHES, LINKS = "'’", "-‐‑.&@_·"
CLITIC = re.compile(r"['’](s|ll|re|ve|d|m)\b", re.IGNORECASE)
DOTTED = re.compile(r"\.[^\W\d]\.")  # the end of U.S.


class Word(NamedTuple):
    start: int  # characters
    end: int
    first: int  # tokens
    last: int


def words_of(text: str, pieces: Pieces) -> list[Word]:
    """A token continues a word if it touches it, and neither side of the joint is punctuation."""
    words: list[Word] = []
    for token, (start, end) in enumerate(pieces.offsets):
        while start < end and text[start].isspace():
            start += 1
        while start < end and text[end - 1].isspace():
            end -= 1
        if start == end:
            continue
        if words and start < words[-1].end:  # the accents up to there have been passed already
            end = max(end, words[-1].end)
        while end < len(text) and unicodedata.category(text[end])[0] == "M":  # tokenizers may drop an accent's offset
            end += 1
        if words and _continues(text, words[-1], start, pieces.words[token] == pieces.words[words[-1].last]):
            words[-1] = Word(words[-1].start, max(end, words[-1].end), words[-1].first, token)
        else:
            words.append(Word(start, end, token, token))
    return words


def is_linked(text: str, at: int) -> bool:
    """Whether a compound such as Saint-Malo, O'Brien or U.S. goes on here. An ending such as 's is a word apart."""
    if _is_link(text, at):
        return not CLITIC.match(text, at)
    return _is_link(text, at - 1) or (at > 1 and bool(DOTTED.match(text, at - 2)))


def is_trailing(text: str, at: int) -> bool:
    """Whether this is punctuation directly after a letter or a digit."""
    return at > 0 and is_punctuation(text[at]) and _joins(text[at - 1])


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P"


def _is_link(text: str, at: int) -> bool:
    if not (0 < at < len(text) - 1 and text[at] in LINKS + APOSTROPHES):
        return False
    before, after = text[at - 1], text[at + 1]
    lacks_space = text[at] == "." and before.islower() and after.isupper()  # between two sentences
    return _joins(before) and _joins(after) and not lacks_space


def _continues(text: str, word: Word, start: int, same_for_tokenizer: bool) -> bool:
    if start != word.end:
        return start < word.end  # several byte tokens of one character
    return same_for_tokenizer and _joins(text[start - 1]) and _joins(text[start])


def _joins(character: str) -> bool:
    """Scripts with wide characters are written without spaces, so there each token is a word."""
    if character.isascii():
        return character.isalnum()
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
