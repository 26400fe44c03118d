"""A chat model's reply in its three parts: reasoning, answer and tool calls.

The parts depend on nothing but the text so far, and only grow as it does. So the guide, a stream and the final result
all agree on where a call begins.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from mirada.decoding.call_reading import read_calls, squeezed
from mirada.decoding.text import Parts, before_partial
from mirada.inputs.call_format import (
    BLANK,
    CALL_ID,
    USUAL_CALLS,
    CallFormat,
    ReasoningFormat,
    spelt,
    token_of,
    unspelt,
)
from mirada.inputs.tools import Tool, Toolbox

LONGEST_START = 400  # characters from a tag to its first call's arguments, with any white space
# A tag that has text can also be talked about. It opens a call only after one of these, and outside a block of code.
STATEMENT_ENDS = tuple(map(spelt, "\n.!?。"))


class Places(NamedTuple):
    reasoning: slice
    answer: slice | None  # None until the reasoning is over
    calls: int | None = None  # just after their tag
    certain: int = 0  # the length of text at which it was clear that a call had begun


@dataclass(frozen=True)
class ReplyFormat:
    texts: Mapping[int, str]  # of the tokens, spelt
    stops: tuple[str, ...] = ()  # they apply to the answer alone
    schema: str | None = None
    reasoning: ReasoningFormat | None = None
    is_open: bool = False  # whether the prompt ends inside the reasoning
    is_over: bool = False  # or just after it
    calls: CallFormat = USUAL_CALLS
    toolbox: Toolbox = Toolbox()  # noqa: RUF009 (it is frozen)
    lead: str = ""  # the start of the answer, if the prompt holds it
    drops_space: bool = False  # SentencePiece puts one before a turn's first word

    @property
    def is_bound(self) -> bool:
        """Whether the grammar holds the whole reply. If not, it takes over only when a call begins."""
        return self.schema is not None or self.toolbox.required

    @cached_property
    def tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.toolbox.allowed}

    def locate(self, text: str, done: bool = False) -> Places:
        """Unless the text is `done`, an end that could be the start of a tag belongs to no part yet."""
        first, thought = _past_blanks(text, 0), slice(0, 0)
        start = first if self.is_bound else int(self.drops_space and text.startswith(" "))
        if form := self.reasoning:
            if self.is_open or text.startswith(form.opening, first):
                begin = 0 if self.is_open else first + len(form.opening)
                if (end := text.find(form.closing, begin)) < 0:
                    end = len(text) if done else len(before_partial(text, [form.closing]))
                    return Places(slice(begin, end), None)
                thought, start = slice(begin, end), _past_blanks(text, end + len(form.closing))
            elif not done and form.opening.startswith(text[first:]):
                return Places(thought, slice(start, start))
            while text.startswith(form.closing, start):  # a model may close its reasoning twice
                start = _past_blanks(text, start + len(form.closing))
            if not done and form.closing.startswith(text[start:]):
                return Places(thought, slice(start, start))
        if not self.tools:
            return Places(thought, slice(start, len(text)))
        end, calls, certain = self._first_call(text, start, done)
        if calls is not None or not done:
            end = start + len(text[start:end].rstrip(BLANK))
        return Places(thought, slice(start, end), calls, certain)

    def _first_call(self, text: str, start: int, done: bool) -> tuple[int, int | None, int]:
        """Where the answer ends for now, and if a call follows, `Places.calls` and `Places.certain`."""
        first = _past_blanks(text, start)
        end = len(text) if done else max(start, len(before_partial(text, self._tags)))
        if self._may_be_bare and self._could_start(text, first):
            if named := self._bare_start.match(text, first):
                return first, first, named.end()
            end = end if done else first
        for found in self._tag.finditer(text, start):
            if self.is_bound and found.start() > first:
                break
            if self._stands_alone(found[0], text[start : found.start()]) and self._could_start(text, found.end()):
                return found.start(), found.end(), found.end()
        return start if self.toolbox.required else end, None, 0

    def _stands_alone(self, tag: str, before: str) -> bool:
        if token_of(tag) is not None or self.is_bound:
            return True
        before = f"\n{self.lead}{before}".rstrip(" \t")
        return before.endswith(STATEMENT_ENDS) and before.count("```") % 2 == 0

    def _could_start(self, text: str, at: int) -> bool:
        """The token that ends a tag may go on with something that is no call."""
        written = squeezed(text[at : at + LONGEST_START]).removeprefix("[")
        return any(each.startswith(written) or written.startswith(each) for each in self._starts)

    @cached_property
    def _tags(self) -> list[str]:
        """Models also fall back on the usual tag, whatever their template says."""
        return sorted({self.calls.tag, *([] if self.is_bound else [USUAL_CALLS.tag])} - {""})

    @cached_property
    def _tag(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._tags)) or "(?!)")

    @cached_property
    def _head(self) -> str:
        return squeezed(self.calls.head).removeprefix("[")

    @cached_property
    def _starts(self) -> list[str]:
        return [self._head + name + squeezed(self.calls.middle.partition(CALL_ID)[0]) for name in self.tools]

    @cached_property
    def _may_be_bare(self) -> bool:
        """A reply that starts with a call's JSON, and names a tool there, is a call even without its tag."""
        is_json = self._head.startswith("{") and bool(self.calls.middle)
        return is_json and not (self.calls.tag if self.is_bound else self.lead)

    @cached_property
    def _bare_start(self) -> re.Pattern[str]:
        head = f"[{BLANK}]*".join([r"\[?", *map(re.escape, self._head)])
        return re.compile(f"{head}(?:{'|'.join(map(re.escape, self.tools))}){re.escape(self.calls.middle[0])}")

    def read(self, text: str, done: bool) -> tuple[Parts, bool]:
        """And whether a stop text has ended the answer."""
        places = self.locate(text, done)
        reasoning = unspelt(text[places.reasoning].strip(BLANK))
        answer = unspelt(text[places.answer]) if places.answer else ""
        if found := [at for stop in self.stops if (at := answer.find(stop)) >= 0]:
            return Parts(reasoning, answer[: min(found)], []), True
        if places.calls is None:
            return Parts(reasoning, answer if done else before_partial(answer, self.stops), []), False
        return Parts(reasoning, answer, read_calls(text[places.calls :], self.calls, self.tools)), False


def _past_blanks(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip(BLANK))


@dataclass(frozen=True)
class ReplyStream:
    """Takes a `TextStream`'s place where a reply can hold more than its answer."""

    form: ReplyFormat
    text: str = ""
    stopped: bool = False

    def push(self, token: int) -> "ReplyStream":
        text = self.text + self.form.texts[token]
        return replace(self, text=text, stopped=bool(self.form.stops) and self.form.read(text, False)[1])

    def parts(self, done: bool) -> Parts:
        return self.form.read(self.text, done)[0]

    def reasoning_tokens(self, written: Sequence[int]) -> int:
        lengths = [0, *accumulate(len(self.form.texts[token]) for token in written)]
        return bisect_left(lengths, self.form.locate(self.text, done=True).reasoning.stop)
