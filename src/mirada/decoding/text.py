"""Tokens to text, as they come: whole characters only, and nothing of a stop text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

UNFINISHED = "\ufffd"  # what a tokenizer shows for part of a character
CONTEXT_TOKENS = 4

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class TextStream:
    """Immutable, so that beams can share it. Each token is decoded after the ones before it, for its leading space."""

    decode: Decode
    stops: tuple[str, ...]
    before: tuple[int, ...]  # tokens whose text is already accounted for
    pending: tuple[int, ...] = ()  # tokens that don't yet end in a whole character
    text: str = ""
    stopped: bool = False

    @classmethod
    def after(cls, prompt: Sequence[int], decode: Decode, stops: tuple[str, ...]) -> "TextStream":
        tails = (tuple(prompt[-count:]) for count in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS))
        return cls(decode, stops, next((tail for tail in tails if not decode(tail).startswith(UNFINISHED)), ()))

    def push(self, token: int) -> "TextStream":
        pending = (*self.pending, token)
        piece = self._piece(pending)
        whole = piece.rstrip(UNFINISHED)
        text = self.text + whole
        found = [at for stop in self.stops if (at := text.find(stop, max(0, len(self.text) - len(stop) + 1))) >= 0]
        if found:
            return replace(self, pending=(), text=text[: min(found)], stopped=True)
        if not piece or whole != piece:
            return replace(self, pending=pending)
        return TextStream(self.decode, self.stops, pending, (), text)

    def settled(self) -> str:
        """The text that no later token can take back."""
        text, end = self.text, len(self.text)
        for stop in self.stops:
            at = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, end)
            end = end if at < 0 else at
        return text[:end]

    def final(self) -> str:
        """The text if no more tokens come. Half a character at the very end is left out."""
        return self.text + self._piece(self.pending).rstrip(UNFINISHED) if self.pending else self.text

    def _piece(self, tokens: tuple[int, ...]) -> str:
        old, new = self.decode(self.before), self.decode(self.before + tokens)
        if new.startswith(old):
            return new[len(old) :]
        # The prompt ended in half a character, or stray bytes have spoilt a run of byte tokens.
        return new[len(old.rstrip(UNFINISHED)) :] if old.endswith(UNFINISHED) else self.decode(tokens)
