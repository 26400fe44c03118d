"""Tokens as people can read them, even those that hold only part of a character."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from mirada.inputs.tokenizer import Tokenizer
from mirada.inputs.tokenizer_sentencepiece import SPACE

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
_AS_LATIN_1 = str.maketrans(BYTE_OF)
MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}


class Spelling:
    """The bytes of text that each token of a vocabulary stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self.byte_level = "ByteLevel" in str(tokenizer.backend.decoder)

    def of_entry(self, entry: str) -> bytes:
        if self.byte_level and BYTE_OF.keys() >= set(entry):
            return entry.translate(_AS_LATIN_1).encode("latin-1")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", entry):
            return bytes.fromhex(byte[1])
        return entry.replace(SPACE, " ").encode()

    def of_ids(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        """An id in the padding of a model's vocabulary has no text, so it shows its number."""
        return [
            self.of_entry(entry) if entry and token not in self._added else (entry or f"#{token}").encode()
            for token, entry in zip(ids, self._tokenizer.tokens(ids, target=target), strict=True)
        ]

    def of_output(self, count: int) -> list[bytes]:
        """What each of a decoder's first `count` ids adds to its text, which for a special token is nothing."""
        ids = [token for token in range(count) if token not in self._tokenizer.special_ids]
        entries = self._tokenizer.tokens(ids, target=True)
        spelt = {token: self.of_entry(entry) for token, entry in zip(ids, entries, strict=True)}
        return [spelt.get(token, b"") for token in range(count)]


def readable(pieces: Iterable[bytes]) -> list[str]:
    """A text for each of consecutive tokens. "é⟨1/2⟩" is the first of two that share é, and "⟨C3⟩" a stray byte."""
    pieces = list(pieces)
    owners = [number for number, piece in enumerate(pieces) for _ in piece]
    texts, start = [""] * len(pieces), 0
    for character in b"".join(pieces).decode(errors="surrogateescape"):
        spelt = character.encode(errors="surrogateescape")
        sharing = sorted(set(owners[start : start + len(spelt)]))
        shown = f"⟨{spelt[0]:02X}⟩" if unicodedata.category(character) == "Cs" else character
        for part, owner in enumerate(sharing, 1):
            texts[owner] += f"{shown}⟨{part}/{len(sharing)}⟩" if len(sharing) > 1 else shown
        start += len(spelt)
    return texts


def visible(token: str) -> str:
    """With a mark for each character that would otherwise be blank, or be obeyed by a terminal."""
    words = re.split(r"(?<=\S) (?=\S)", token)
    return " ".join("".join(map(_marked, word, f"⟩{word}")) for word in words)


def _marked(character: str, before: str) -> str:
    """An accent or a variation selector shows only on the character before it, which may be in another token."""
    alone = unicodedata.category(character)[0] == "M" and before in "⟩ "
    if not character.isprintable() or (alone and "VARIATION SELECTOR" in unicodedata.name(character, "")):
        return MARKS.get(character) or ascii(character)[1:-1]
    return MARKS.get(character) or "◌" * alone + character
