"""Holds a reply to its grammar where that applies, and ends its reasoning when the budget is spent."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from mirada.decoding.call_reading import squeezed
from mirada.decoding.reply import ReplyFormat
from mirada.decoding.request import Guide, shared_length
from mirada.inputs.call_format import token_of, unspelt


class Spelt:
    """The text of the latest tokens that were asked about. The next differ only at their end, so it is spelt once."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self._texts, self._ids, self._text = texts, np.empty(0, np.int64), ""
        self.lengths = [0]  # of the text of the first so many tokens

    def of(self, written: np.ndarray) -> str:
        known = shared_length(self._ids, written)
        new = [self._texts[token] for token in written[known:].tolist()]
        self._ids, self._text = written.copy(), self._text[: self.lengths[known]] + "".join(new)
        self.lengths[known:] = accumulate(map(len, new), initial=self.lengths[known])
        return self._text


@dataclass
class ReplyGuide:
    """Like the guides inside it, it is asked by tokens alone."""

    form: ReplyFormat
    grammars: list[Guide]  # a token may come if any of them allows it
    byte_tokens: Mapping[str, int]
    budget: int | None  # of the reasoning, in tokens
    closing: list[int]  # the tokens that end the reasoning

    def __post_init__(self) -> None:
        self._spelt = Spelt(self.form.texts)

    def restrict(self, scores: np.ndarray, written: np.ndarray) -> None:
        if (token := self._closing_token(written)) is not None:
            scores[:token] = scores[token + 1 :] = -np.inf
        elif (held := self._held(written)) is not None:
            copies = [scores, *(scores.copy() for _ in self.grammars[1:])]
            for grammar, copy in zip(self.grammars, copies, strict=True):
                grammar.restrict(copy, held)
            for copy in copies[1:]:
                np.maximum(scores, copy, out=scores)

    def forced(self, written: np.ndarray) -> int | None:
        if (token := self._closing_token(written)) is not None:
            return token
        held = self._held(written) if len(self.grammars) == 1 else None
        return None if held is None else self.grammars[0].forced(held)

    def is_whole(self, written: np.ndarray) -> bool:
        return (held := self._held(written)) is not None and any(each.is_whole(held) for each in self.grammars)

    def forget(self) -> None:
        for grammar in self.grammars:
            grammar.forget()

    def _closing_token(self, written: np.ndarray) -> int | None:
        if self.budget is None or len(written) < self.budget:
            return None
        text = self._spelt.of(written)
        if self.form.locate(text).answer is not None or unspelt(text[-4:] + ".") != unspelt(text[-4:]) + ".":
            return None  # it is over, or in the middle of a character
        ids = written[-len(self.closing) :].tolist()
        begun = (count for count in range(len(self.closing)) if ids[len(ids) - count :] == self.closing[:count])
        return self.closing[max(begun)]

    def _held(self, written: np.ndarray) -> np.ndarray | None:
        """The tokens that the grammar has to follow, or None while the reply is free."""
        if not self.grammars:
            return None
        if (form := self.form).is_bound:
            return written
        places = form.locate(text := self._spelt.of(written))
        if places.calls is None:
            return None
        # What the model wrote freely after the tag, which may end inside a token, is given in the grammar's own form.
        count = bisect_left(self._spelt.lengths, places.certain)
        free = squeezed(text[places.calls : self._spelt.lengths[count]])
        free = free and "[" * squeezed(form.calls.head).startswith("[") + free.removeprefix("[")
        start = np.array([token_of(each) or self.byte_tokens.get(each, 0) for each in free], np.int64)
        return np.concatenate([start, written[count:]])
