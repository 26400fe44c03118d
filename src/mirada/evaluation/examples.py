"""What every labelled file is read into."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mirada.errors import InputError


class Span(NamedTuple):
    """An entity, as the words from `start` up to but not including `end`."""

    start: int
    end: int
    label: str


class Sentence(list[str]):
    """Words, with the text that they were cut from and where each starts in it."""

    text: str
    starts: list[int]


def as_written(words: list[str]) -> tuple[str, list[int]]:
    """The text that the model reads, and where each word starts. Bare words get a space between them."""
    if isinstance(words, Sentence):
        return words.text, words.starts
    return " ".join(words), [0, *itertools.accumulate(len(word) + 1 for word in words[:-1])]


class Quote(str):
    """An answer, with the place in its context that the file gives for it."""

    start: int | None = None


class Example(NamedTuple):
    place: str  # for messages, as in "dev.tsv, line 7"
    input: Any  # a text, a pair of texts, a picture's path, or a sentence's words
    gold: Any  # a label's cell, a score, a list of accepted answers, a translation, or a list of spans

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


@dataclass(frozen=True)
class Layout:
    """What a file's name and header don't say. Columns are given by name, or by number from 1."""

    column: str | None = None
    second_column: str | None = None
    label_column: str | None = None
    reference: str | Path | None = None  # translations, line by line beside a text file
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool = True
    tag_names: str | Sequence[str] | None = None  # of numbered tags, from 0; in one text, with commas between
    negative_column: str | None = None  # of wrong documents, beside queries and their right ones
