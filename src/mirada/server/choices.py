"""The texts of a completion as they grow, in OpenAI's two forms."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mirada.decoding import Request, Sampling
from mirada.decoding.logprobs import Logprob
from mirada.inputs.pieces import Spelling

IMPOSSIBLE = -9999.0  # how OpenAI writes a log-probability of -inf


class Piece(NamedTuple):
    number: int
    text: str
    logprobs: list[Logprob]
    finish_reason: str | None


@dataclass
class Choice:
    """Reads a request from another thread than the one that steps it. A slow reader just gets longer pieces."""

    number: int
    request: Request
    result: int  # which of the request's
    echo: str = ""
    echoed: list[Logprob] = field(default_factory=list)
    _characters: int = 0  # taken so far
    _tokens: int = 0
    _begun: bool = False
    _ended: bool = False

    def take(self, done: bool) -> Piece | None:
        """What is new since the last call. Which beams win is known only when the request is `done`."""
        if self._ended or self.result >= len(self.request.results) or not (done or isinstance(self.request, Sampling)):
            return None
        sequence = self.request.results[self.result]
        reason = sequence.finish_reason  # first, because it is the last thing that a step sets
        text = (sequence.text.final() if reason else sequence.text.settled())[self._characters :]
        if not text and not reason:
            return None
        logprobs = sequence.logprobs[self._tokens :]
        self._characters, self._tokens = self._characters + len(text), self._tokens + len(logprobs)
        if self.echo:
            logprobs = [each._replace(offset=each.offset + len(self.echo)) for each in logprobs]
        if not self._begun:
            text, logprobs = self.echo + text, self.echoed + logprobs
        self._begun, self._ended = True, bool(reason)
        return Piece(self.number, text, logprobs, reason)

    @property
    def written(self) -> int:
        results = self.request.results
        return len(results[self.result].ids) - self.request.prompt_length if self.result < len(results) else 0


class CompletionForm:
    """Without a `spelling`, it gives no log-probabilities."""

    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, spelling: Spelling | None, ends: tuple[int, ...]) -> None:
        self._spelling, self._ends = spelling, ends

    def opening(self, number: int) -> list[dict[str, Any]]:
        return []

    def choice(self, piece: Piece, streamed: bool) -> dict[str, Any]:
        logprobs = self._spelling and self._logprobs(piece.logprobs)
        text = self._text(piece.text, streamed)
        return {"index": piece.number, **text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _text(self, text: str, streamed: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        def top(each: Logprob) -> dict[str, float]:
            """Two ids may be spelt alike, and then the likelier counts."""
            found: dict[str, float] = {}
            for token, value in (*each.top_logprobs, (each.token, each.logprob)):
                found.setdefault(_shown(self._spelt(token)), max(value, IMPOSSIBLE))
            return found

        return {
            "tokens": [_shown(self._spelt(each.token)) for each in logprobs],
            "token_logprobs": [max(each.logprob, IMPOSSIBLE) for each in logprobs],
            "top_logprobs": [None if math.isnan(each.logprob) else top(each) for each in logprobs],
            "text_offset": [each.offset for each in logprobs],
        }

    def _spelt(self, token: int) -> bytes:
        assert self._spelling
        return self._spelling.of_ids([token], target=True)[0]


class ChatForm(CompletionForm):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, number: int) -> list[dict[str, Any]]:
        return [
            {"index": number, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        ]

    def _text(self, text: str, streamed: bool) -> dict[str, Any]:
        if streamed:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            return {
                "token": _shown(spelt := self._spelt(token)),
                "logprob": max(value, IMPOSSIBLE),
                "bytes": list(spelt),
            }

        content = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top_logprobs]}
            for each in logprobs
            if each.token not in self._ends
        ]
        return {"content": content, "refusal": None}


def _shown(spelt: bytes) -> str:
    """Part of a character is written as OpenAI writes it."""
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
