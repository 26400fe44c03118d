"""A text as several tokenizers cut it, and the merges that built its words."""

import itertools
import os
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from rich.console import Group
from rich.text import Text

from mirada.checkpoints import hub
from mirada.errors import CheckpointError, InputError, first_line
from mirada.inputs import splitters
from mirada.inputs.pieces import readable, visible
from mirada.inputs.splitters import HubSplitter, Merge, Splitter, TiktokenSplitter
from mirada.inputs.tokenizer import Tokenizer, checked_text
from mirada.storage import parse_settings
from mirada.views.view import View, as_text

DEFAULT = "openai-community/gpt2"
MOST_CHARACTERS, MOST_TOKENIZERS = 100_000, 8
MOST_WORDS, LONGEST_WORD = 200, 80  # whose merges are listed; the length is in bytes
TERMINAL_COLOURS = [f"black on {colour}" for colour in ("#f5cf80", "#aad9f4", "#80cfb9", "#f7f1a0", "#e5bcd3")]


@dataclass
class Split:
    """One tokenizer's cut."""

    splitter: Splitter = field(repr=False)
    name: str
    ids: list[int]
    tokens: list[str]
    special: list[bool] = field(repr=False)
    words: list[list[bytes]] = field(repr=False)

    @cached_property
    def merges(self) -> dict[str, list[Merge]]:
        """For each word, its pieces after each merge. Only byte-pair encoding has any."""
        return {word: list(splitters.merges(self.splitter, self._words[word])) for word in self._listed}

    @property
    def unlisted(self) -> int:
        """How many words are too long or too late to be in `merges`."""
        return len(self._words) - len(self._listed)

    @cached_property
    def _words(self) -> dict[str, list[bytes]]:
        words = self.words if self.splitter.method == "BPE" else []
        return {readable([b"".join(word)])[0]: word for word in words}

    @cached_property
    def _listed(self) -> list[str]:
        return [text for text, word in self._words.items() if sum(map(len, word)) <= LONGEST_WORD][:MOST_WORDS]

    def facts(self, merges: bool) -> dict[str, Any]:
        facts = {"name": self.name, "method": self.splitter.method, "vocabulary": self.splitter.size}
        facts |= {"ids": self.ids, "tokens": self.tokens, "special": self.special}
        if merges:
            listed = [
                {"word": word, "steps": [step._asdict() for step in steps]} for word, steps in self.merges.items()
            ]
            facts |= {"merges": listed, "unlisted": self.unlisted}
        return facts


class Tokens(View):
    tabs = ("tokens", "merges")

    def __init__(self, text: str, splits: list[Split]) -> None:
        self.text, self.splits = text, splits

    def sections(self) -> dict[str, Any]:
        return {"tokens": {"characters": len(self.text), "splits": [split.facts(merges=True) for split in self.splits]}}

    def terminal(self, width: int, merges: bool = False) -> Group:
        lines: list[Text] = []
        for split in self.splits:
            facts = f"  {len(split.ids):,} tokens · {split.splitter.method}, {split.splitter.size:,} in the vocabulary"
            lines += [Text.assemble((visible(split.name), "bold"), (facts, "dim")), *_token_lines(split, width), Text()]
            lines += _merge_lines(split) if merges else []
        return Group(*lines[:-1])

    def __str__(self) -> str:
        return as_text(self.terminal(120, self.tab == "merges"))


def tokens(text: str, *tokenizers: Any) -> Tokens:
    """Each tokenizer is a Hub name, a folder, "gpt-4", a model, or a model's tokenizer. The default is GPT-2's."""
    chosen = [one for each in tokenizers for one in (each if isinstance(each, list | tuple) else [each])] or [DEFAULT]
    if len(checked_text(text)) > MOST_CHARACTERS or len(chosen) > MOST_TOKENIZERS:
        raise InputError(
            f"At most {MOST_CHARACTERS:,} characters and {MOST_TOKENIZERS} tokenizers can be shown, "
            f"and this has {len(text):,} and {len(chosen)}"
        )
    return Tokens(text, [_split(_splitter(each), text) for each in chosen])


def _split(splitter: Splitter, text: str) -> Split:
    found = splitter.split(text)
    ids, texts = [token.id for token in found], readable(token.spelling for token in found)
    return Split(splitter, splitter.name, ids, texts, [token.special for token in found], splitters.words(found))


def _splitter(source: Any) -> Splitter:
    if isinstance(source, str | os.PathLike):
        named = isinstance(source, str) and not os.path.isdir(source)  # noqa: PTH112 (Path raises if the name is long)
        return _downloaded(str(source)) if named else _read(source)
    if isinstance(source, Tokenizer):
        return HubSplitter("tokenizer", source)
    if isinstance(getattr(source, "tokenizer", None), Tokenizer):
        return HubSplitter(source.name, source.tokenizer)
    if hasattr(source, "decode_single_token_bytes"):
        return TiktokenSplitter(source.name, source)
    raise InputError(f"A tokenizer is a name, a folder, a model or a model's tokenizer, not {repr(source)[:60]}")


@lru_cache(MOST_TOKENIZERS)
def _downloaded(name: str) -> Splitter:
    return TiktokenSplitter.named(name) if name.lower() in splitters.OPENAI_ENCODINGS else _read(name)


def _read(name: str | os.PathLike[str]) -> Splitter:
    try:
        files = hub.tokenizer_files(name)
    except OSError as error:
        raise CheckpointError(f"Can't read {str(name)[:200]}: {first_line(error)}") from None
    if not Tokenizer.available(files):
        raise CheckpointError(f"{name} has no tokenizer files")
    model_type = parse_settings(files.get("config.json", b"{}"), "config.json").get("model_type", "")
    return HubSplitter(str(name), Tokenizer(files, str(model_type)))


def _token_lines(split: Split, width: int) -> list[Text]:
    """Each token above its id, wrapped."""
    lines = [Text(), Text()]
    for text, token, colour in zip(split.tokens, split.ids, itertools.cycle(TERMINAL_COLOURS)):
        above, below = Text(visible(text), colour), Text(str(token), "dim")
        room = max(above.cell_len, below.cell_len)
        if lines[-1] and lines[-1].cell_len + room >= width:
            lines += [Text(), Text()]
        for line, cell in zip(lines[-2:], (above, below), strict=True):
            cell.align("left", room)
            line.append(cell).append(" ")
    return lines


def _merge_lines(split: Split) -> list[Text]:
    if split.splitter.method != "BPE":
        return [Text(f"{split.splitter.method} has no merges: it picks whole pieces from its vocabulary."), Text()]
    lines = []
    for steps in split.merges.values():
        for step in steps:
            label = "start" if step.at is None else "whole" if step.rank is None else f"merge {step.rank + 1:,}"
            pieces = (Text(visible(p), TERMINAL_COLOURS[0] if n == step.at else "") for n, p in enumerate(step.pieces))
            lines.append(Text.assemble((f"{label:>14}  ", "dim"), Text(" ").join(pieces)))
        lines.append(Text())
    if split.unlisted:
        lines += [Text(f"Not listed: {split.unlisted:,} words past the first {MOST_WORDS}, or too long."), Text()]
    return lines
