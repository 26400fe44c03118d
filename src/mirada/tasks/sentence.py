"""A sentence as a translator reads it: on one line, with stand-ins for what must not change. And the way back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from mirada.inputs import markup
from mirada.inputs.markup import Verbatim
from mirada.inputs.unspellable import unspellable
from mirada.inputs.wrapping import UNSPACED
from mirada.tasks import stand_ins
from mirada.tasks.loaded import LoadedModel

BREAK = re.compile(r"(?<![ \t])[ \t]*+(?:\r\n?|\n)[ \t>]*+")  # with the margin of the next line
UNSPACED_BREAK = re.compile(rf"(?<=[^\W\d]-)\n|(?<=[{UNSPACED}])\n(?=[{UNSPACED}])")
PLACE_TO_BREAK = re.compile(rf" +|(?<=[{UNSPACED}])(?=[{UNSPACED}])(?=\w)")
PLAINER = dict(zip("’‘‚“”„«»–—‐‑−", '\'\'\'"""""-----', strict=True))  # if the vocabulary lacks them


class Kept(NamedTuple):
    text: str
    is_tag: bool


@dataclass
class Sentence:
    """There is one more of `runs` than of `kept`, which lie between them."""

    runs: list[str]  # of language
    kept: list[Kept]
    breaks: list[tuple[float, str]]  # each line break, and the share of the sentence that comes before it

    @classmethod
    def read(cls, model: LoadedModel, text: str, spans: list[Verbatim]) -> "Sentence":
        """`spans` are the text's markup. Words that the model can't spell are kept too."""
        edges = [0, *(edge for span in spans for edge in span[:2]), len(text)]
        between = list(zip(edges[::2], edges[1::2], strict=True))
        breaks = [(found.start() / len(text), found[0]) for span in between for found in BREAK.finditer(text, *span)]
        runs = [_plain(model, text[start:end]) for start, end in between]
        kept = [Kept(text[start:end], kind == "tag") for start, end, kind in spans]

        sentence = cls([""], [], breaks)
        lost, start = stand_ins.lost_words(model, " ".join(runs)), 0
        for run, following in zip(runs, [*kept, None], strict=True):
            at = 0
            for first, last in ((a - start, b - start) for a, b in lost if start <= a < start + len(run)):
                sentence._add(run[at:first], Kept(run[first:last], False))
                at = last
            sentence._add(run[at:], following)
            start += len(run) + 1
        return sentence

    def _add(self, run: str, kept: Kept | None) -> None:
        if kept and self.kept and not run:  # those that touch share a stand-in
            self.kept[-1] = Kept(self.kept[-1].text + kept.text, self.kept[-1].is_tag and kept.is_tag)
            return
        self.runs[-1] = run
        if kept:
            self.kept.append(kept)
            self.runs.append("")

    def __str__(self) -> str:
        return self._joined(self.runs, [each.text for each in self.kept])

    @property
    def is_worded(self) -> bool:
        """Given a number or a rule of dashes, a model makes up a sentence."""
        return any(letter.isalpha() for run in self.runs for letter in run)

    def masked(self, names: list[str]) -> str:
        apart = (
            " " * before[-1:].isalnum() + name + " " * after[:1].isalnum()
            for name, (before, after) in zip(names, pairwise(self.runs), strict=True)
        )
        return self._joined(self.runs, list(apart))

    def restored(self, translation: str, names: list[str]) -> str | None:
        """None unless each stand-in came back once, with the tags in their order, and no other did."""
        pieces = stand_ins.pattern(names).split(translation.strip())
        runs, order = pieces[::2], [names.index(name) for name in pieces[1::2]]
        tags = [number for number in order if self.kept[number].is_tag]
        if sorted(order) != list(range(len(names))) or tags != sorted(tags):
            return None
        if names and stand_ins.invents(translation, self.masked(names)):
            return None
        source = str(self)
        for at, number in enumerate(order):
            kept, before, after = self.kept[number], runs[at], runs[at + 1]
            if not kept.is_tag:
                runs[at : at + 2] = stand_ins.rejoined(before, kept.text, after, source)
            elif self._clings_forward(number):
                runs[at + 1] = after.lstrip()
            elif self.runs[number][-1:].strip():
                runs[at] = before.rstrip()
        return self.wrapped(runs, [self.kept[number].text for number in order])

    def _clings_forward(self, number: int) -> bool:
        before, after = self.runs[number : number + 2]
        return bool(after[:1].strip()) and (not before[-1:].strip() or (after[0].isalnum() and self._opens(number)))

    def _opens(self, number: int) -> bool:
        return not self.kept[number].text.startswith(("</", "]"))

    def wrapped(self, runs: list[str], kept: list[str]) -> str:
        """The translation on as many lines as the sentence had, each with about its share."""
        runs = [" ".join(run.splitlines()) if "\n" in run else run for run in runs]
        text, offset, places = self._joined(runs, kept), 0, list[tuple[int, int]]()
        for run, following in zip(runs, [*kept, ""], strict=True) if self.breaks else ():
            places += ((offset + gap.start(), offset + gap.end()) for gap in PLACE_TO_BREAK.finditer(run))
            offset += len(run) + len(following)
        return "".join(self._lines(text, places))

    def _lines(self, text: str, places: list[tuple[int, int]]) -> Iterator[str]:
        at = 0
        for number, (share, line_break) in enumerate(self.breaks):
            later = [place for place in places if place[0] > at]
            spare = max(1, len(later) - (len(self.breaks) - number - 1))  # the breaks to come need a place each
            end, start = min(later[:spare], key=lambda x: abs(x[0] - share * len(text)), default=(len(text),) * 2)
            yield text[at:end] + line_break
            at = start
        yield text[at:]

    @staticmethod
    def _joined(runs: list[str], between: list[str]) -> str:
        return "".join(run + each for run, each in zip(runs, [*between, ""], strict=True))


def _plain(model: LoadedModel, run: str) -> str:
    run = markup.with_letters(UNSPACED_BREAK.sub("", BREAK.sub("\n", run)).replace("\n", " "))
    lacking = (mark for mark in PLAINER.keys() & run if unspellable(model.tokenizer, mark))
    return run.translate({ord(mark): PLAINER[mark] for mark in lacking})
