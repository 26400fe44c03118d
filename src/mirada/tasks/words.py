"""From tokens to whole words, with their places in the text."""

import unicodedata
from typing import NamedTuple

from mirada.inputs.tokenizer import Pieces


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
        while end < len(text) and unicodedata.category(text[end])[0] == "M":  # tokenizers may drop an accent's offset
            end += 1
        if words and _continues(text, words[-1], start, pieces.words[token] == pieces.words[words[-1].last]):
            words[-1] = Word(words[-1].start, max(end, words[-1].end), words[-1].first, token)
        else:
            words.append(Word(start, end, token, token))
    return words


def _continues(text: str, word: Word, start: int, same_for_tokenizer: bool) -> bool:
    if start != word.end:
        return start < word.end  # several byte tokens of one character
    return same_for_tokenizer and _joins(text[start - 1]) and _joins(text[start])


def _joins(character: str) -> bool:
    """Scripts with wide characters are written without spaces, so there each token is a word."""
    if character.isascii():
        return character.isalnum()
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
